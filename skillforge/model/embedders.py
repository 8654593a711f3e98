"""Text embeddings: from a model in this process, from a server, and from the cache on disk."""

import json
import re
import threading
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from skillforge.core.cache import RowCache, digest, user_cache
from skillforge.core.errors import InputError, ModelUnavailable
from skillforge.core.protocols import Embedder
from skillforge.llm.config import ChatConfig

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 64
"""Hosted embedding APIs limit the texts in one request."""


class CachedEmbedder:
    """Embeds each text once. Vectors are kept in the file at `path`, or in memory if there is none.

    The key is a hash of the model's name and the text, so the cache never goes stale and holds no text.
    A server passes `cache_queries=False`, or its cache would grow with every request.
    """

    def __init__(self, embedder: Embedder, path: Path | None = None, *, cache_queries: bool = True) -> None:
        self.embedder = embedder
        self.name = embedder.name
        self._cache = RowCache(path)
        self._cache_queries = cache_queries

    def embed(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        if query and not self._cache_queries:
            return self.embedder.embed(texts, query=True)
        # Texts of like length share a batch, so that little of it is padding.
        order = np.argsort([len(text) for text in texts], kind="stable")
        vectors = self._cache.rows(
            [texts[place] for place in order],
            lambda text: digest(self.name, str(query), text),
            lambda batch: self.embedder.embed(batch, query=query),
            BATCH_SIZE,
        )
        return vectors[np.argsort(order)]


class _Embedding(BaseModel):
    embedding: list[float] | None = None
    index: int | None = None
    """Gemini leaves out an index of 0."""


class _Embeddings(BaseModel):
    data: list[_Embedding] | None = None


class ServedEmbedder:
    def __init__(self, config: ChatConfig) -> None:
        import httpx2

        self.name, self._retries = config.model, min(config.retries, 1)
        self._client = httpx2.Client(**config.http_options(config.api_key()), timeout=min(config.timeout, 20))

    def embed(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        rows = sorted(self._ask(list(texts), self._retries), key=lambda row: row.index or 0)
        widths = {len(row.embedding or ()) for row in rows}
        if len(rows) != len(texts) or len(widths) > 1 or 0 in widths:
            raise ModelUnavailable(f"the embedder {self.name} did not give one vector for each text")
        vectors = np.array([row.embedding for row in rows], np.float32)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def _ask(self, texts: list[str], retries: int) -> list[_Embedding]:
        import httpx2

        body, status = json.dumps({"model": self.name, "input": texts, "encoding_format": "float"}), None
        try:
            response = self._client.post("embeddings", content=body)
            status = None if response.is_success else response.status_code
            return _Embeddings.model_validate_json(response.raise_for_status().content).data or []
        except (httpx2.HTTPError, ValueError) as error:
            if retries and (status is None or status in (408, 409, 429) or status >= 500):
                time.sleep(0.5)
                return self._ask(texts, retries - 1)
            # Not the server's own words, which may repeat the key.
            cause = status or error.__class__.__name__
            raise ModelUnavailable(f"the embedder {self.name} at {self._client.base_url}: {cause}") from None


def open_embedder(config: ChatConfig) -> Embedder:
    return ServedEmbedder(config) if config.base_url else LocalEmbedder(config.model, quick=True)


def cached_embedder(name: str = DEFAULT_EMBEDDER) -> CachedEmbedder:
    """A local model behind the user's cache on disk. It is loaded only if a text is new."""
    return CachedEmbedder(LocalEmbedder(name), user_cache())


class LocalEmbedder:
    """Loads at its first use. A `quick` one computes in bf16 on a CPU that has instructions for it.

    `without_torch` runs the default model in NumPy, whose vectors differ from torch's in their last bits.
    There, `lean` trades speed for memory.
    """

    def __init__(
        self,
        name: str = DEFAULT_EMBEDDER,
        *,
        quick: bool = False,
        without_torch: bool = False,
        lean: bool = False,
    ) -> None:
        self.name, self._quick, self._lean = name, quick, lean
        self._in_numpy = without_torch and name == DEFAULT_EMBEDDER
        self._lock = threading.Lock()  # A fast tokenizer cannot serve two threads.

    @cached_property
    def _model(self) -> Any:
        try:
            if not self._in_numpy:
                return self._sentence_transformer()
            from skillforge.model.bert import MeanPooledBert

            return MeanPooledBert(self.name, lean=self._lean)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the embedder {self.name}: {str(error).splitlines()[0]}") from error

    def _sentence_transformer(self) -> Any:
        import torch
        import transformers
        from sentence_transformers import SentenceTransformer

        from skillforge.model.cluster import apply_threads
        from skillforge.model.devices import has_native_bf16

        apply_threads()
        transformers.logging.disable_progress_bar()
        with torch.random.fork_rng(devices=[]):
            model = SentenceTransformer(self.name, trust_remote_code=False)
        half = self._quick and model.device.type == "cpu" and has_native_bf16(model.device)
        return model.to(torch.bfloat16) if half else model

    def embed(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        with self._lock:
            model = self._model
            if self._in_numpy:
                return model.embed(texts)
            encode = model.encode_query if query else model.encode_document
            vectors = encode(
                list(texts) or [""],
                prompt=self._prefix(query),
                normalize_embeddings=True,
                show_progress_bar=False,
            )
        vectors = np.asarray(vectors, dtype=np.float32)[: len(texts)]
        # Lengths that were normalised in bf16 are off by up to 0.4%.
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if self._quick else vectors

    def _prefix(self, query: bool) -> str | None:
        """E5 was trained with prefixes that its files do not declare. None leaves them to the model."""
        if re.search(r"(^|[/_-])e5-(small|base|large)(?!.*instruct)", self.name.lower()):
            return "query: " if query else "passage: "
        return None
