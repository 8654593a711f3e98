from collections import Counter

import pytest

from skillforge.core.types import Episode, Task
from skillforge.evaluation.scores import summarise
from skillforge.run.collector import Rollouts


@pytest.mark.parametrize(
    ("scores", "interval"),
    [
        ((0.0, 1.0), [0.0945, 0.9055]),
        ((0.0, 0.0), [0, 0.6576]),
        ((1.0, 1.0), [0.3424, 1]),
        ((0.1, 0.2, 0.3), [-0.0484, 0.4484]),
        ((0.5, 0.5), None),
    ],
)
def test_a_score_interval_suits_the_scores_and_is_never_a_point(scores, interval):
    episodes = [Episode(Task(str(n), "Go."), s == 1, (), (), score=s) for n, s in enumerate(scores)]
    summary = summarise(Rollouts(episodes, [], 0, Counter(), None))
    assert summary["score_interval"] == pytest.approx(interval, abs=1e-4)
