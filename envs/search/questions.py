"""Reading question files: FlashRAG's JSON lines, and the Parquet layouts of Search-R1 and SkillRL."""

import ast
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from skillforge.core.errors import InputError
from skillforge.core.types import Task
from skillforge_envs._rows import stream_rows

# Where each value may stand in a row. The first that is present counts.
_QUESTION = ("question", "env_kwargs.question")
_DATASET = ("data_source", "dataset", "env_kwargs.data_source")
_ANSWERS = (
    "golden_answers",
    "reward_model.ground_truth.target",
    "env_kwargs.ground_truth.target",
    "env_kwargs.ground_truth",
    "answers",
    "answer",
)
_FIELDS = {place.partition(".")[0] for place in ("id", *_QUESTION, *_DATASET, *_ANSWERS)}

_SINGLE_HOP = {"nq": "direct_retrieval", "triviaqa": "direct_retrieval", "popqa": "entity_attribute_lookup"}
_COMPARING = (
    "both",
    "are the",
    "which of",
    "same",
    "common",
    "more",
    "less",
    "older",
    "younger",
    "taller",
    "shorter",
)

log = logging.getLogger("skillforge.envs")


def read_questions(path: Path, default_dataset: str = "") -> Iterator[Task]:
    """A task's id is the row's own, which may be empty or repeated."""
    count = 0
    for where, row in stream_rows(path, _FIELDS):
        question = _find(row, _QUESTION)
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"{where}: question: expected the text of a question.")
        answers = _answers(_find(row, _ANSWERS), where)
        if not answers:
            log.warning("%s: left out, since its list of answers is empty.", where)
            continue
        count += 1
        question = " ".join(question.split())
        dataset = str(_find(row, _DATASET) or default_dataset).strip().lower()
        yield Task(str(row.get("id", "")).strip(), question, query_type(dataset, question), dataset, answers)
    if not count:
        raise InputError(f"{path}: holds no questions.")


def query_type(dataset: str, question: str) -> str:
    """The rule that sorted SkillRL's published skill bank. It matches parts of words too."""
    if dataset in _SINGLE_HOP:
        return _SINGLE_HOP[dataset]
    return "comparison" if any(cue in question.lower() for cue in _COMPARING) else "multi_hop_reasoning"


def _find(row: dict[str, Any], places: tuple[str, ...]) -> Any:
    for place in places:
        value: Any = row
        for key in place.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _answers(value: Any, where: str) -> tuple[str, ...]:
    if isinstance(value, str) and value.startswith(("['", '["')):
        # A list that has been through a spreadsheet comes back as its printed form.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    answers = value if isinstance(value, list) else [value]
    if not all(isinstance(answer, str | int | float) and not isinstance(answer, bool) for answer in answers):
        raise InputError(f"{where}: golden_answers: expected an answer or a list of answers, as text.")
    # A table library stores the year 1969 as 1969.0, which exact match would read as 19690.
    texts = (str(a).removesuffix(".0") if isinstance(a, float) else str(a).strip() for a in answers)
    return tuple(text for text in texts if text)
