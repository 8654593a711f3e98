"""`load_skills`: a library that words its own part of a prompt, with no model, server or config."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from skillforge.core.config import validate
from skillforge.core.errors import InputError
from skillforge.core.files import check_version, read_json, reading, write_json
from skillforge.core.protocols import Embedder
from skillforge.core.types import Task
from skillforge.deploy.provenance import restore_own_examples, run_of, training_tasks
from skillforge.forge import Forge
from skillforge.forge.forge import STATE_FILE, Retrieval
from skillforge.model.embedders import DEFAULT_EMBEDDER, LocalEmbedder
from skillforge.records.folder import MARKER, Run
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill, skill_lines
from skillforge.skills.sources import load_library

SETTINGS_FILE, VERSION = "prompt.json", 1
_EXPORT_SETTINGS, _EXPORTED_EMBEDDER = "skillforge.json", "embedder"


class _Settings(BaseModel):
    """Those of a config's `skills` and `rollout` that shape the text. A forge.json has the first three."""

    top_k: NonNegativeInt | None = None
    prompt_tokens: PositiveInt | None = None
    retrieval: Retrieval | None = None
    embedder: str | None = DEFAULT_EMBEDDER
    skill_text: Literal["full", "principle"] = "full"


class Skills:
    """Chooses and words skills as the forge's evaluation does. Threads may share one."""

    def __init__(self, forge: Forge, *, skill_text: str = "full", tasks: Iterable[str] = ()) -> None:
        """`tasks` are the texts that it was trained on, which `save` keeps out of what it writes."""
        self.forge, self.skill_text, self._tasks = forge, skill_text, list(tasks)
        self._run: Run | None = None
        self._lock = threading.Lock()

    @property
    def library(self) -> Library:
        return self.forge.library

    def select(self, text: str | Task, type: str = "") -> tuple[Skill, ...]:
        """The skills for a task, in the prompt's order."""
        if not isinstance(text, str | Task):
            raise InputError(f"A task is a string or a Task, and this is a {text.__class__.__name__}.")
        with self._lock:
            return self.forge.select(text if isinstance(text, Task) else Task("", text, type))

    def prompt(self, text: str | Task, type: str = "") -> str:
        """Those skills as text for a prompt. It is empty if there are none."""
        return "\n".join(skill_lines(self.select(text, type), self.skill_text)).strip()

    def training_texts(self) -> list[str]:
        return list(training_tasks(self._run)) if self._run else self._tasks

    def save(self, folder: Path | str) -> None:
        """Write a folder for `load_skills` that holds no secret and no training task's text."""
        folder = Path(folder).expanduser()
        if (folder / MARKER).exists() or (folder / _EXPORT_SETTINGS).exists() or _run_of(folder):
            raise InputError(
                f"{folder}: holds a run or an export, whose skills would be lost. Choose another."
            )
        if self._run:
            restore_own_examples(self.library, self._run)
        with self._lock:
            public = self.forge.published(self.training_texts())
        settings = {"version": VERSION, "embedder": self.forge.embedder_name, "skill_text": self.skill_text}
        with reading(folder):
            folder.mkdir(parents=True, exist_ok=True)
            public.save(folder)
            write_json(folder / SETTINGS_FILE, settings)


def load_skills(path: Path | str, *, embedder: Embedder | None = None) -> Skills:
    """Open a saved result or forge, a run, a checkpoint, an export, a skill file or SKILL.md folders.

    Nothing that they name is imported or called. The embedder that they name is loaded only once a task's
    skills do not all fit. `embedder` takes its place.
    """
    path = Path(path).expanduser()
    path = path.parent if path.name == STATE_FILE else path
    with reading(path):
        run, forged = _run_of(path), (path / STATE_FILE).is_file()
        settings = validate(_Settings, _stored_settings(path, run, forged), str(path))
    if not embedder and settings.embedder:
        embedder = LocalEmbedder(settings.embedder, without_torch=True, lean=True)
    if forged:
        forge = Forge.load(path, embedder=embedder)
    else:
        room = settings.model_dump(include={"top_k", "prompt_tokens"}, exclude_none=True)
        forge = Forge(load_library(path), embedder=embedder, retrieval=settings.retrieval, **room)
    # Left to the first task, it would make each prompt depend on the order of the calls.
    if not forge.retrieval:
        forge.retrieve_by("text")
    skills = Skills(forge, skill_text=settings.skill_text)
    skills._run = run_of(path)
    return skills


def _run_of(folder: Path) -> Run | None:
    """The run that a folder is, or is a checkpoint of."""
    folder = folder.resolve()
    folder = folder.parents[1] if folder.parent.name == "checkpoints" else folder
    return Run(folder) if (folder / MARKER).is_file() else None


def _stored_settings(path: Path, run: Run | None, forged: bool) -> dict[str, Any]:
    if run:
        return _of_config(run.read_config())
    if (file := path / _EXPORT_SETTINGS).is_file():
        own = path.resolve() / _EXPORTED_EMBEDDER
        return _of_config(_object(file).get("config")) | ({"embedder": str(own)} if own.is_dir() else {})
    if (file := path / SETTINGS_FILE).is_file() and forged:
        check_version((stored := _object(file)).get("version"), VERSION, file)
        return stored
    return {"embedder": _object(path / STATE_FILE).get("embedder")} if forged else {}


def _of_config(config: Any) -> dict[str, Any]:
    sections = [config.get(name) for name in ("skills", "rollout")] if isinstance(config, dict) else []
    return {key: value for section in sections if isinstance(section, dict) for key, value in section.items()}


def _object(file: Path) -> dict[str, Any]:
    if not isinstance(stored := read_json(file), dict):
        raise InputError(f"{file}: expected a JSON object.")
    return stored
