from tests.support.benchmarks import private_cache

__all__ = ["private_cache"]
