"""Using a finished run: choose a skill for a question, find the evidence, and answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from skillforge.core.config import overridden_keys
from skillforge.core.errors import InputError
from skillforge.core.protocols import Embedder
from skillforge.memory.answering import answer_all
from skillforge.memory.atoms import Atom, History, Question
from skillforge.memory.folder import MemoryRun
from skillforge.memory.program import run_program
from skillforge.memory.router import LearnedRouter, ModelRouter, Router
from skillforge.memory.skill import RetrievalSkill, read_skills
from skillforge.memory.store import Memory
from skillforge.memory.workspace import Workspace

MAX_QUESTION_CHARACTERS = 10_000


@dataclass(frozen=True)
class Result:
    skill: RetrievalSkill
    evidence: tuple[Atom, ...]
    """Best first."""
    answer: str | None = None
    """None where no model was asked."""


class Retriever:
    """The skills are read from the run's `skills` folder, so edited and added files take effect."""

    def __init__(
        self,
        run: Path | str,
        settings: Sequence[str] = (),
        embedder: Embedder | None = None,
        histories: Iterable[History] = (),
    ) -> None:
        self.folder = MemoryRun.finished(run)
        trained, config = self.folder.config(), self.folder.config(settings)
        if (embedder.name if embedder else config.embedder) != trained.embedder:
            raise InputError(
                f"{self.folder.path}: its router works only with the embedder {trained.embedder}."
            )
        for section, chat in (("model", config.model), ("teacher", config.teacher)):
            if chat:
                chat.refuse_unasked_server(section, overridden_keys(settings))
        self.skills = read_skills(self.folder.skills)
        self.workspace = Workspace(config, histories, embedder=embedder)
        self.router: Router
        if config.ablation.model_router and self.workspace.model:
            self.router = ModelRouter(self.workspace.model)
        else:
            self.router = LearnedRouter.load(self.folder.router_file, self.workspace.embedder)

    def remember(self, atoms: Iterable[Atom], memory: Memory | None = None) -> Memory:
        """Build a memory as the run did, with its embedder and relations, or extend one."""
        memory = Memory(embedder=self.workspace.embedder) if memory is None else memory
        self.workspace.extend(memory, atoms)
        return memory

    def retrieve(self, question: Question | str, memory: Memory) -> Result:
        question = checked(question)
        budget = self.workspace.config.budget
        skill = self.router.choose([question.text], self.skills)[0]
        state = run_program(skill.program, [(question, memory)], budget, self.workspace.model)[0]
        return Result(skill, tuple(memory.atoms[position] for position in state.top(budget)))

    def ask(self, question: Question | str, memory: Memory) -> Result:
        """Retrieve, and have the model answer if one is set."""
        question = checked(question)
        found = self.retrieve(question, memory)
        if self.workspace.model is None:
            return found
        answer = answer_all(self.workspace.model, [(question, found.evidence)])[0]
        return Result(found.skill, found.evidence, answer)


def checked(question: Question | str) -> Question:
    question = Question(question) if isinstance(question, str) else question
    if not 0 < len(question.text.strip()) <= MAX_QUESTION_CHARACTERS:
        raise InputError(f"A question has between 1 and {MAX_QUESTION_CHARACTERS:,} characters.")
    return question
