"""Which conversations train, which validate, and which questions of them are used."""

from collections.abc import Sequence

from skillforge.core.config import unknown
from skillforge.core.errors import InputError
from skillforge.core.seeding import keyed_rng
from skillforge.memory.atoms import History, Question
from skillforge.memory.config import SplitConfig


def split(histories: Sequence[History], config: SplitConfig) -> tuple[list[History], list[History]]:
    """Those to train on and those to validate on. The rest are held out."""
    if config.train:
        train, validation = (
            [find(histories, name) for name in dict.fromkeys(names)]
            for names in (config.train, config.validation)
        )
        return train, validation
    asked = [history for history in histories if history.questions]
    if len(asked) < 3:
        raise InputError(
            f"Evolution needs 3 conversations with questions, and the data has {len(asked)}. "
            "With 2, name them: split.train=[ID] split.validation=[ID]."
        )
    # Dealt in turn, because a file may be sorted by the type of its questions.
    return [history for place, history in enumerate(asked) if place % 5 < 2], asked[2::5]


def find(histories: Sequence[History], name: str) -> History:
    for history in histories:
        if history.id == name:
            return history
    raise InputError(unknown("conversation", name, [history.id for history in histories]))


def drawn(questions: Sequence[Question], sample: int | None, seed: int) -> list[Question]:
    """Shuffled by the seed, and cut to `sample`."""
    return sorted(questions, key=lambda question: keyed_rng("order", seed, question.id).random())[:sample]
