"""Embeddings kept on disk, so that a text is embedded once and a repeated run loads no model."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from skillforge.core.errors import InputError
from skillforge.core.protocols import Embedder
from skillforge.memory.atoms import digest
from skillforge.model.embedder import DEFAULT_EMBEDDER, LocalEmbedder

CHUNK = 512


def default_cache() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "skillforge" / "embeddings-v1.sqlite"


class CachedEmbedder:
    """Takes an embedder or a model's name. The cache holds hashes and vectors, and no text."""

    def __init__(self, model: Embedder | str = DEFAULT_EMBEDDER, path: Path | None = None) -> None:
        self._model = LocalEmbedder(model) if isinstance(model, str) else model
        self.name = self._model.name
        self._path = path or default_cache()

    def embed(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        keys = {text: digest(self.name, str(query), text) for text in texts}
        vectors = {}
        with self._database() as database:
            for text, key in keys.items():
                if row := database.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone():
                    vectors[text] = np.frombuffer(row[0], dtype="<f4")
            missing = [text for text in keys if text not in vectors]
            for start in range(0, len(missing), CHUNK):
                chunk = missing[start : start + CHUNK]
                vectors.update(zip(chunk, self._model.embed(chunk, query=query), strict=True))
                rows = [(keys[text], vectors[text].astype("<f4").tobytes()) for text in chunk]
                database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)
                database.commit()
        return np.array([vectors[text] for text in texts], dtype=np.float32)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as database:
                # All of it can be computed again, so it is not worth a wait for the disk on each query.
                database.execute("PRAGMA synchronous = OFF")
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB)")
                yield database
        except sqlite3.Error as error:
            raise InputError(
                f"{self._path}: the embedding cache cannot be used ({error}). "
                "Delete it, or point XDG_CACHE_HOME at another folder."
            ) from error
