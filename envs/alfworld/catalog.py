"""Finding the games in the folder that `alfworld-download` fills, and describing them as tasks."""

import logging
import os
import re
from collections.abc import Collection
from functools import cache
from itertools import chain, islice, zip_longest
from pathlib import Path

from pydantic import BaseModel

from skillforge.core.config import validate
from skillforge.core.errors import InputError
from skillforge.core.files import MEGABYTE, read_json
from skillforge.core.seeding import keyed_seed
from skillforge.core.types import Task

logger = logging.getLogger(__name__)

FOLDERS = {"train": "train", "validation": "valid_seen", "test": "valid_unseen"}
SKILL_TYPES = {
    "pick_and_place_simple": "pick_and_place",
    "pick_two_obj_and_place": "pick_and_place",
    "look_at_obj_in_light": "look_at_obj_in_light",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
}
UNSEEN_GAMES = 134
GAME_FILE = "game.tw-pddl"
MAX_GAME_BYTES = 16 * MEGABYTE
HOW_TO_GET = (
    "Get the games with `pip install alfworld && alfworld-download` (in any virtual environment), "
    "and set env.data_dir or ALFWORLD_DATA to the folder that holds json_2.1.1."
)


class GameFile(BaseModel):
    pddl_domain: str
    pddl_problem: str
    grammar: str
    solvable: bool = False
    walkthrough: list[str] | None = None


def read_game(path: Path) -> GameFile:
    return validate(GameFile, read_json(path, MAX_GAME_BYTES), str(path))


def find_root(data_dir: Path | None) -> Path:
    """The folder that holds the splits."""
    base = Path(data_dir or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser().absolute()
    for root in (base / "json_2.1.1", base):
        if any((root / folder).is_dir() for folder in FOLDERS.values()):
            return root
    raise InputError(f"{base}: no ALFWorld games here. {HOW_TO_GET}")


def game_path(root: Path, task_id: str) -> Path:
    parts = task_id.split("/")
    if len(parts) != 3 or {"", ".", ".."} & set(parts) or not os.path.isfile(root / task_id / GAME_FILE):  # noqa: PTH113
        raise InputError(f"{root}: has no game {task_id!r}. An id is written valid_seen/<task>/<trial>.")
    return root / task_id / GAME_FILE


def _task_type(task_id: str) -> str:
    # The same as `task_type` in traj_data.json, a file several times the size of the game.
    return task_id.split("/")[1].partition("-")[0]


@cache
def describe(root: Path, task_id: str) -> Task | None:
    """None for a game that the benchmark leaves out."""
    path = game_path(root, task_id)
    subset = _task_type(task_id)
    if subset not in SKILL_TYPES or "movable" in task_id or "Sliced" in task_id:
        return None
    game = read_game(path)
    if not game.solvable:
        return None
    goal = re.search(r'Your task is to: ((?:[^"\\]|\\.)*?)\.*"', game.grammar)
    if not goal:
        raise InputError(f"{path}: its grammar has no sentence that begins 'Your task is to: '.")
    return Task(task_id, goal[1], type=SKILL_TYPES[subset], subset=subset)


@cache
def _game_ids(root: Path, folder: str) -> list[str]:
    ids = sorted(path.parent.relative_to(root).as_posix() for path in root.glob(f"{folder}/*/*/{GAME_FILE}"))
    if not ids:
        raise InputError(f"{root / folder}: holds no {GAME_FILE} files. {HOW_TO_GET}")
    if folder == FOLDERS["test"] and (found := sum(bool(describe(root, id)) for id in ids)) < UNSEEN_GAMES:
        logger.warning(
            "%s has %d playable games, not %d, so scores will not compare with published ones. %s",
            root / folder, found, UNSEEN_GAMES, HOW_TO_GET,
        )  # fmt: skip
    return ids


def list_tasks(root: Path, folder: str, task_types: Collection[str], limit: int | None) -> list[Task]:
    """A limited list takes the types in turn, each in a fixed random order, and reads few other games."""
    shuffled = sorted(_game_ids(root, folder), key=keyed_seed)

    def of_type(kind: str) -> "filter[Task]":
        return filter(None, (describe(root, task_id) for task_id in shuffled if _task_type(task_id) == kind))

    in_turn = chain.from_iterable(zip_longest(*(of_type(kind) for kind in SKILL_TYPES if kind in task_types)))
    return sorted(islice(filter(None, in_turn), limit), key=lambda task: task.id)
