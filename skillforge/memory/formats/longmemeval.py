"""LongMemEval: each question comes with a history of its own."""

from typing import Any

from skillforge.core.config import validate
from skillforge.core.errors import InputError
from skillforge.memory.atoms import Atom, History, Question
from skillforge.memory.formats.rows import Row, Time


class _Turn(Row):
    role: str
    content: str
    has_answer: bool = False


class _Item(Row):
    question_id: str
    question: str
    answer: str | None = None
    question_type: str = ""
    question_date: Time = None
    answer_session_ids: list[str] = []
    haystack_session_ids: list[str]
    haystack_dates: list[Time]
    haystack_sessions: list[list[_Turn]]


def read(row: Any, where: str) -> History:
    item = validate(_Item, row, where)
    if not len(item.haystack_session_ids) == len(item.haystack_dates) == len(item.haystack_sessions):
        raise InputError(
            f"{where}: haystack_session_ids, haystack_dates and haystack_sessions differ in length."
        )
    atoms, marked = [], []
    sessions = zip(item.haystack_session_ids, item.haystack_dates, item.haystack_sessions, strict=True)
    # A session's id may occur twice in one history, so turns are numbered by its place.
    for number, (session, time, turns) in enumerate(sessions, start=1):
        for place, turn in enumerate(turns, start=1):
            atoms.append(Atom(f"{number}:{place}", turn.content, turn.role, session, time))
            if turn.has_answer:
                marked.append(atoms[-1].id)
    name = item.question_id
    unanswerable = name.endswith("_abs")
    evidence = () if unanswerable else tuple(marked or dict.fromkeys(item.answer_session_ids))
    category = "unanswerable" if unanswerable else item.question_type
    question = Question(item.question, name, name, item.answer, evidence, category, item.question_date)
    return History(name, tuple(atoms), (question,))
