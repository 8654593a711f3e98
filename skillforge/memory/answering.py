"""A model that answers from the evidence, and one that judges the answer."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel

from skillforge.memory.asking import Asker, clipped, numbered
from skillforge.memory.atoms import Atom, Question

ANSWER_TOKENS = 48
VERDICT_TOKENS = 24

_RULES = {
    "unanswerable": "The history does not hold the answer. An answer is correct only if it says so.",
    "single-session-preference": "The reference is a rubric. An answer is correct if it follows it.",
}
_USUAL_RULE = "An answer is correct if it states the same fact or date as the reference, in any wording."


class _Verdict(BaseModel):
    correct: bool


def answer_all(asker: Asker, asked: Sequence[tuple[Question, Sequence[Atom]]]) -> list[str]:
    return asker.texts("answer", [_answer_prompt(*pair) for pair in asked], ANSWER_TOKENS)


def _answer_prompt(question: Question, evidence: Sequence[Atom]) -> str:
    in_order = sorted(evidence, key=lambda atom: (atom.time or datetime.min).replace(tzinfo=None))
    today = f"Today is {question.asked:%d %B %Y}. " if question.asked else ""
    return (
        f"Turns from a long conversation:\n{numbered([atom.dated_line for atom in in_order])}\n\n"
        f"{today}Answer from these turns, in a few words. Turn words like yesterday into dates. "
        "If the turns do not hold the answer, say so.\n\n"
        f"Question: {question.text}\nShort answer:"
    )


def judge_all(asker: Asker, answered: Sequence[tuple[Question, str]]) -> list[float | None]:
    """1 or 0. None where there is no reference, or the judge gave no verdict."""
    prompts = {
        place: f"Grade an answer. {_RULES.get(question.category, _USUAL_RULE)}\n\n"
        f"Question: {question.text}\nReference: {question.answer}\nAnswer: {clipped(answer)}\n\n"
        'Reply as {"correct": true} or {"correct": false}.'
        for place, (question, answer) in enumerate(answered)
        if question.answer is not None
    }
    verdicts = asker.values("judge", list(prompts.values()), _Verdict, VERDICT_TOKENS)
    scores = {
        place: float(verdict.correct) for place, verdict in zip(prompts, verdicts, strict=True) if verdict
    }
    return [scores.get(place) for place in range(len(answered))]
