"""The default embedder, a small BERT with mean pooling, in NumPy. Torch is slow to import, and large."""

import json
import math
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


class MeanPooledBert:
    """If `lean`, a weight is mapped only while it is used. That saves 43 MB, and takes twice as long."""

    def __init__(self, name: str, *, lean: bool) -> None:
        def file(file_name: str) -> str:
            cached = try_to_load_from_cache(name, file_name)
            return cached if isinstance(cached, str) else hf_hub_download(name, file_name)

        with open(file("config.json"), "rb") as config, open(file("sentence_bert_config.json"), "rb") as own:  # noqa: PTH123
            self._config = json.load(config) | json.load(own)
        self._tokenizer = Tokenizer.from_file(file("tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._config["max_seq_length"])
        self._path, self._lean, self._kept = file("model.safetensors"), lean, dict[str, np.ndarray]()
        # The library's own reader keeps every page that it has touched.
        size = int(np.fromfile(self._path, "<u8", count=1)[0])
        self._tensors, self._start = (
            json.loads(np.fromfile(self._path, "u1", size, offset=8).tobytes()),
            8 + size,
        )

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Vectors of length 1, each the same in any batch."""
        vectors = np.empty((len(texts), self._config["hidden_size"]), np.float32)
        for row, text in enumerate(texts):
            mean = self._states(self._tokenizer.encode(text.encode(errors="replace").decode()).ids).mean(
                axis=0
            )
            vectors[row] = mean / np.linalg.norm(mean)
        return vectors

    def _states(self, ids: list[int]) -> np.ndarray:
        # Mapped anew for each token, as the system brings in far more of the table than the row that is read.
        x = np.stack([self._weight("embeddings.word_embeddings.weight")[token].copy() for token in ids])
        x += self._weight("embeddings.token_type_embeddings.weight")[0]
        x += self._weight("embeddings.position_embeddings.weight")[: len(ids)]
        x = self._norm(x, "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = self._linear(
                self._attend(x, f"{layer}.attention.self"), f"{layer}.attention.output.dense"
            )
            x = self._norm(x + attended, f"{layer}.attention.output")
            inner = _gelu(self._linear(x, f"{layer}.intermediate.dense"))
            x = self._norm(x + self._linear(inner, f"{layer}.output.dense"), f"{layer}.output")
        return x

    def _attend(self, x: np.ndarray, name: str) -> np.ndarray:
        shape = len(x), self._config["num_attention_heads"], -1
        query, key, value = (  # Each is [heads, tokens, width].
            self._linear(x, f"{name}.{part}").reshape(shape).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1])
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (weights @ value / weights.sum(axis=-1, keepdims=True)).swapaxes(0, 1).reshape(x.shape)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._weight(f"{name}.weight").T + self._weight(f"{name}.bias")

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        x = (x - x.mean(axis=-1, keepdims=True)) / spread
        return x * self._weight(f"{name}.LayerNorm.weight") + self._weight(f"{name}.LayerNorm.bias")

    def _weight(self, name: str) -> np.ndarray:
        if name in self._kept:
            return self._kept[name]
        tensor = self._tensors[name]
        offset = self._start + tensor["data_offsets"][0]
        weight = np.asarray(np.memmap(self._path, "<f4", "r", offset, tuple(tensor["shape"])))
        if not self._lean and name.startswith("encoder."):
            self._kept[name] = weight
        return weight


def _gelu(x: np.ndarray) -> np.ndarray:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7."""
    z = np.abs(x) / math.sqrt(2)
    erf = 1 - np.polyval(np.array(_ERF, np.float32), 1 / (1 + 0.3275911 * z)) * np.exp(-z * z)
    return (x + np.abs(x) * erf) / 2
