"""What a checkpoint holds besides weights and skills, and its folder: written whole, verified, and pruned."""

import hashlib
import logging
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt

from skillforge.core.boundary import scrub
from skillforge.core.config import validate
from skillforge.core.environment import Environment, Harness
from skillforge.core.errors import InputError
from skillforge.core.files import check_version, read_json, write_json
from skillforge.rollout.episode import Trajectory

DECLARATION = "environment.json"
DECLARATION_VERSION = 1


class Declaration(BaseModel, frozen=True):
    instructions: str
    tools: list[dict[str, Any]]
    action_tags: list[str]
    full_history: bool
    max_turns: PositiveInt
    harness: bool = False
    """Whether the user's own agent writes the prompts, to which only the skills are added."""
    places_skills: bool = False

    @classmethod
    def of(cls, environment: Environment) -> Self:
        declared = {
            name: getattr(environment, name) for name in cls.model_fields if hasattr(environment, name)
        }
        return cls.model_validate(declared | {"harness": isinstance(environment, Harness)})

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(path := folder / DECLARATION)
        check_version(stored.get("version") if isinstance(stored, dict) else None, DECLARATION_VERSION, path)
        return validate(cls, stored, str(path))

    def save(self, folder: Path) -> None:
        write_json(
            folder / DECLARATION, scrub({"version": DECLARATION_VERSION} | self.model_dump(mode="json"))
        )

    def environment(self, **changes: Any) -> Environment:
        """One that declares the same, and can play nothing."""
        environment = Harness() if self.harness else Environment()
        vars(environment).update(dict(self), **changes)
        return environment


PROGRESS = "progress.json"
_MAX_BYTES = 2**34
"""Until the cold start is over, the file holds the tokens of all that it learns from."""

Phase = Literal["start", "pre_retirement", "collect", "cold_start", "rl"]


class Progress(BaseModel):
    """There is no random state to keep: every draw is keyed by the seed and by its place in the run."""

    frozen: bool
    threads: int
    phase: Phase = "start"
    step: int = 0
    """Batches or steps of the phase that are done."""
    validation_owed: bool = False
    """A fault stopped the run between this step and its validation."""
    checkpoints: int = 0
    successes: list[Trajectory] = []
    """What the cold start will learn from, until it has. Then the turns that distillation may review."""
    evaluations: dict[str, Any] = {}
    best_success: float = -1.0
    best_checkpoint: str | None = None
    sft_checkpoint: str | None = None
    tokens: dict[str, dict[str, int]] = {}
    """By role, and then `prompt` or `completion`."""
    episodes: int = 0
    """All that the policy has played, the held-out and the dropped among them."""
    failed: bool = True
    """Whether any training episode has."""
    dearest_cycle: int = 0
    """In the teacher's tokens."""
    tasks_drawn: int = 0
    idle_steps: int = 0
    played: dict[str, bool | float] = {}
    """A frozen policy's greedy episodes, by task and skills, so that none is played twice: True, or the score
    of a failure."""
    verdict: dict[str, Any] | None = None
    seconds: float = 0.0
    peak_memory_gb: float = 0.0
    logs: dict[str, Any] | None = None

    @property
    def checkpoint_name(self) -> str:
        """That of the next one."""
        return f"{self.checkpoints + 1:06d}-{self.phase}-{self.step}"


def read_progress(checkpoint: Path) -> Progress:
    return validate(Progress, read_json(checkpoint / PROGRESS, _MAX_BYTES), str(checkpoint / PROGRESS))


log = logging.getLogger(__name__)

VERSION = 2
"""In version 1, no checkpoint had shards, and each held a copy of the reference."""
MANIFEST = "manifest.json"
POLICY, SHARDS = "policy", "shards"
"""A checkpoint with weights has one of these folders."""
REFERENCE_MANIFEST = "reference.json"
"""In a checkpoint that needs the run's reference: that folder's manifest, as it was then."""


class Checkpoints:
    """A checkpoint's name starts with a serial number, so that names sort by age."""

    def __init__(self, run: Path) -> None:
        self.root = run / "checkpoints"
        self.partial = self.root / ".partial"
        self.reference = run / "reference"

    def all(self) -> list[Path]:
        return sorted(self.root.glob("[0-9]*"))

    def latest(self) -> Path | None:
        """The newest that is sound. Newer, damaged ones are set aside."""
        damaged: list[tuple[Path, str]] = []
        for folder in reversed(self.all()):
            if problem := damage(folder):
                damaged.append((folder, problem))
                continue
            for newer, problem in damaged:
                log.warning("%s is damaged (%s). Going back to %s.", newer, problem, folder.name)
                aside = newer.with_name(f"damaged-{newer.name}")
                shutil.rmtree(aside, ignore_errors=True)
                newer.rename(aside)
            return folder
        if damaged:
            raise InputError(
                f"{damaged[0][0]}: damaged ({damaged[0][1]}), and no older checkpoint is sound. "
                f"To start the run again, delete {self.root}."
            )
        return None

    def begin(self) -> None:
        self.discard()
        self.partial.mkdir(parents=True)

    def discard(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def commit(self, name: str) -> None:
        self._seal(self.root / name)

    def commit_reference(self) -> None:
        """An earlier one can only be left from checkpoints that are gone, or were never finished."""
        if self.reference.exists():
            shutil.rmtree(self.reference)
        self._seal(self.reference)

    def need_reference(self) -> None:
        """Make the checkpoint that is being written sound only together with the reference."""
        shutil.copyfile(self.reference / MANIFEST, self.partial / REFERENCE_MANIFEST)

    def _seal(self, target: Path) -> None:
        digests = {}
        for path in sorted(path for path in self.partial.rglob("*") if path.is_file()):
            digests[path.relative_to(self.partial).as_posix()] = _digest(path)
            _sync(path)
        write_json(self.partial / MANIFEST, {"version": VERSION, "files": digests})
        self.partial.rename(target)
        _sync(target.parent)

    def prune(self, keep: int, protected: Collection[str | None]) -> None:
        for folder in self.all()[:-keep]:
            if folder.name not in protected:
                # Renamed first, so that a kill leaves no half of a checkpoint under its name.
                folder.rename(self.partial)
                self.discard()


def damage(folder: Path) -> str | None:
    if problem := _difference(folder, folder / MANIFEST):
        return problem
    if (folder / REFERENCE_MANIFEST).exists():
        reference = Checkpoints(folder.parents[1]).reference
        if problem := _difference(reference, folder / REFERENCE_MANIFEST):
            return f"in {reference}, {problem}"
    return None


def _difference(folder: Path, listing: Path) -> str | None:
    try:
        manifest = read_json(listing)
        version, files = manifest["version"], dict(manifest["files"])
    except (InputError, LookupError, TypeError, ValueError):
        return f"{listing.name} cannot be read"
    check_version(version, VERSION, folder)
    for name, digest in files.items():
        if not (folder / name).is_file() or _digest(folder / name) != digest:
            return f"{name} is missing or has changed"
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
