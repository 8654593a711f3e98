"""95% intervals."""

import statistics
from collections.abc import Sequence


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's interval. One value has none."""
    from scipy import stats

    if len(values) < 2:
        return None
    margin = float(stats.t.ppf(0.975, len(values) - 1)) * statistics.stdev(values) / len(values) ** 0.5
    return [statistics.fmean(values) - margin, statistics.fmean(values) + margin]


def share_interval(count: int, total: int) -> list[float]:
    """Wilson's interval, which stays inside 0 to 1."""
    from scipy import stats

    interval = stats.binomtest(count, total).proportion_ci(method="wilson")
    return [float(interval.low), float(interval.high)]
