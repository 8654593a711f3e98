"""One writer at a time for a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from skillforge.core.errors import InputError
from skillforge.core.files import reading

LOCK = ".lock"


@contextmanager
def sole_writer(folder: Path, setting: str) -> Iterator[None]:
    """Create and lock the folder that `setting` names. The lock goes with the process, however that ends."""
    with reading(folder):
        folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder}: another process is writing to this run. Stop it, or choose another {setting}."
        ) from None
    try:
        yield
    finally:
        lock.release()
