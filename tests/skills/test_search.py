import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skillforge.core.errors import InputError
from skillforge.skills.search import BM25Index, hybrid_scores, tokenize

WORDS = st.lists(st.sampled_from(["red", "shoe", "lamp", "the", "茶"]), max_size=4).map(" ".join)


def test_the_analyser_stems_and_keeps_numbers_and_names_whole():
    tokens = tokenize("The Women’s running-shoes, size S: 1,299.50 at O'Neill.")
    assert tokens == ["women", "run", "shoe", "size", "s", "1,299.50", "o'neil"]


@pytest.mark.parametrize(
    ("query", "position"),
    [("周报", 0), ("コーヒー", 1), ("회의", 2), ("किताब", 3), ("cafe\u0301", 4), ("pdf", 0)],
)
def test_any_script_can_be_searched(query, position):
    index = BM25Index(
        ["请把周报写成PDF格式", "毎朝コーヒーを飲む", "회의록을 정리", "यह किताब है", "Café menu"]
    )
    assert [hit for hit, _ in index.top(query, 5)] == [position]


def test_a_score_follows_the_formula_with_the_given_k1_and_b():
    scores = BM25Index(["red red shoe", "lamp"], k1=1.2, b=0.75).scores("red")
    assert scores == pytest.approx([math.log(2) * 2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2)), 0])


@given(st.lists(WORDS, max_size=8), WORDS | st.text(), st.integers(0, 9))
def test_top_gives_the_best_matches_and_the_earlier_of_a_tie(texts, query, k):
    index = BM25Index(texts)
    scores = index.scores(query)
    matches = [(position, score) for position, score in enumerate(scores) if score > 0]
    assert len(scores) == len(texts)
    assert index.top(query, k) == sorted(matches, key=lambda match: -match[1])[:k]


@pytest.mark.parametrize("texts", [[], ["the", ""], ["red shoe", "", "红茶 lamp"]])
def test_a_saved_index_scores_the_same(tmp_path, texts):
    index = BM25Index(iter(texts))
    index.save(tmp_path / "index")
    assert BM25Index.load(tmp_path / "index").scores("red 茶").tolist() == index.scores("red 茶").tolist()


def test_an_index_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "index.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        BM25Index.load(tmp_path)


def test_the_blend_scales_lexical_scores_to_their_best():
    assert hybrid_scores(np.array([8, 2]), np.array([0.2, 0.6]), 0.25) == pytest.approx([0.8, 0.3375])
    assert hybrid_scores(np.zeros(2), np.array([0.2, 0.6]), 0.5) == pytest.approx([0.1, 0.3])
    assert hybrid_scores(np.zeros(0), np.zeros(0), 0.5).size == 0
