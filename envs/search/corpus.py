"""The embedded retriever: BM25 over a file of passages."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from skillforge.core.errors import InputError
from skillforge.skills.search import BM25Index
from skillforge_envs._cache import Table, cached_folder
from skillforge_envs._rows import stream_rows


def passage_text(document: Mapping[str, Any]) -> str | None:
    """A passage as Search-R1 stores it: the title in quotes, and the text on the next line."""
    if isinstance(document.get("contents"), str):
        return document["contents"].strip()
    if not isinstance(document.get("text"), str):
        return None
    title = f'"{document["title"]}"\n' if document.get("title") else ""
    return title + document["text"].strip()


class Corpus:
    def __init__(self, folder: Path) -> None:
        self._passages = Table(folder)
        self._index = BM25Index.load(folder)

    def search(self, query: str, count: int) -> list[str]:
        return [self._passages[position] for position, _ in self._index.top(query, count)]


_open = cache(Corpus)


def open_corpus(path: Path) -> Corpus:
    def build(folder: Path) -> None:
        passages = Table.write(folder, _read_passages(path))
        if not len(passages):
            raise InputError(f"{path}: holds no passages.")
        BM25Index(passages).save(folder)

    return _open(cached_folder("search", (path,), build))


def _read_passages(path: Path) -> Iterator[str]:
    for where, row in stream_rows(path, ("contents", "title", "text")):
        text = passage_text(row)
        if text is None:
            raise InputError(
                f"{where}: contents: expected the text of a passage (or the fields title and text)."
            )
        yield text
