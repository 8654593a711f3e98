"""Memory retrieval that evolves: small search programs, and a router that picks one for each question."""

from skillforge.memory.atoms import Atom, History, Question
from skillforge.memory.config import MemoryConfig
from skillforge.memory.evaluation import evaluate
from skillforge.memory.formats import EXAMPLE, read_histories
from skillforge.memory.retriever import Result, Retriever
from skillforge.memory.run import evolve
from skillforge.memory.store import Memory

__all__ = [
    "EXAMPLE",
    "Atom",
    "History",
    "Memory",
    "MemoryConfig",
    "Question",
    "Result",
    "Retriever",
    "evaluate",
    "evolve",
    "read_histories",
]
