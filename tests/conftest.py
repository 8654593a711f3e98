import os
import tempfile

from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
_cache = tempfile.TemporaryDirectory()
os.environ["SKILLFORGE_CACHE"] = _cache.name
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
