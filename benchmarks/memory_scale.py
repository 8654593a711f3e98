"""How building and searching a memory grow with its size, in CPU time.

python benchmarks/memory_scale.py DATA RUN [--sizes 10000 30000 100000]

The data's turns are repeated, a year later each time, until there are enough. Each distinct text is
embedded once beforehand, and that cost, which is the same for every atom, is reported apart.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

from skillforge.memory import Atom, Memory, Retriever, read_histories
from skillforge.memory.embeddings import CachedEmbedder
from skillforge.memory.folder import MemoryRun
from skillforge.model.embedder import LocalEmbedder

QUESTIONS = 60


class EmbeddedBeforehand:
    """Looks up the turns and the skills. A question is embedded when it is first asked, as in use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.model = LocalEmbedder(name)
        self._cached = CachedEmbedder(self.model)
        self._known: dict[str, np.ndarray] = {}

    def forget(self, texts: Sequence[str]) -> None:
        for text in texts:
            self._known.pop(text, None)

    def embed(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        if missing := list({text for text in texts if text not in self._known}):
            embedder = self.model if query else self._cached
            self._known.update(zip(missing, embedder.embed(missing, query=query), strict=True))
        return np.array([self._known[text] for text in texts])


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def repeated(atoms: Sequence[tuple[str, Atom]], size: int) -> list[Atom]:
    copies = (
        replace(
            atom,
            id=f"{copy}/{history}/{atom.id}",
            session=f"{copy}/{history}/{atom.session}",
            time=atom.time and atom.time + timedelta(365 * copy),
        )
        for copy in count()
        for history, atom in atoms
    )
    return list(islice(copies, size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, help="a finished run, whose router and skills do the searching")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    args = parser.parse_args()
    histories = read_histories(args.data)
    turns = [(history.id, atom) for history in histories for atom in history.atoms]
    questions = list({question.text: None for history in histories for question in history.questions})
    questions = questions[:: max(len(questions) // QUESTIONS, 1)][:QUESTIONS]
    embedder = EmbeddedBeforehand(MemoryRun.finished(args.run).config().embedder)
    retriever = Retriever(args.run, embedder=embedder)
    lines = [atom.line for _, atom in turns]
    embedder.embed(lines)
    retriever.retrieve("Is the model loaded?", Memory(repeated(turns, 10), embedder))
    sample = lines[:256]
    print(f"embedding: {1000 * seconds(lambda: embedder.model.embed(sample)) / len(sample):.1f} ms an atom")

    print("atoms  build s  µs an atom  add one ms  question ms: median  95th percentile")
    for size in args.sizes:
        *atoms, last = repeated(turns, size + 1)
        memory = Memory(embedder=embedder)
        build = seconds(partial(memory.add, atoms))
        add = seconds(partial(memory.add, [last]))
        embedder.forget(questions)
        asked = [1000 * seconds(partial(retriever.retrieve, question, memory)) for question in questions]
        median, slow = np.percentile(asked, (50, 95))
        print(f"{size:>6}{build:8.2f}{1e6 * build / size:12.0f}{1000 * add:12.1f}{median:21.1f}{slow:17.1f}")


if __name__ == "__main__":
    main()
