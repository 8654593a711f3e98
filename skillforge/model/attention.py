"""Attention over a prefix tree, in blocks, so that no mask spans a whole batch.

A block is a run of queries together with the keys that any of them can see. All other keys are skipped.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from skillforge.model.tree import Branch

IMPLEMENTATION = "skillforge_tree"

# Costs in query-key pairs: of starting a kernel, and of gathering one key.
_CALL_COST = {"cpu": 1_500, "gpu": 400_000}
_GATHER_COST = 6
# The CPU kernel works in larger tiles from 192 queries up.
_MAX_QUERIES = {"cpu": 384, "gpu": 1024}

Memory = Callable[[int, Tensor], Tensor]
"""Takes a layer's new keys and values, [token, 2, head, dim], and returns those of all slots."""


@dataclass(frozen=True)
class _Span:
    """Queries at the last `queries` places of a path."""

    path: np.ndarray
    queries: int


class TreePass:
    """The inputs of one forward pass over the new tokens of some branches."""

    def __init__(self, branches: Sequence[Branch], memory: Memory, device: torch.device) -> None:
        branches = [branch for branch in branches if branch.tokens]
        self.tokens = torch.tensor([token for branch in branches for token in branch.tokens], device=device)
        positions = np.concatenate([np.arange(branch.start, len(branch.slots)) for branch in branches])
        self.positions = torch.from_numpy(positions).to(device)
        self._memory = memory
        self._keys: list[Tensor | int] = []
        self._visible = []
        for spans in _blocks(branches, "cpu" if device.type == "cpu" else "gpu"):
            keys, visible = _visibility(spans)
            unbroken = keys[-1] == len(keys) - 1
            self._keys.append(len(keys) if unbroken else torch.from_numpy(keys).to(device))
            self._visible.append(torch.from_numpy(visible).to(device))
        self._masks: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Tensors are [1, head, token, dim], and the result is [1, token, head, dim]."""
        # Rotary embeddings can leave queries and keys wider than the autocast type of the values.
        query, key = query.to(value.dtype), key.to(value.dtype)
        slots = self._memory(layer, torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1))
        if not self._masks:
            self._masks = [torch.where(seen, 0.0, -torch.inf).to(value.dtype) for seen in self._visible]
        # [key head, query heads that share it, token, dim]
        queries = query[0].unflatten(0, (key.shape[1], -1)).split([len(mask) for mask in self._masks], dim=2)
        outputs = [
            _attend_block(block, _gather(slots, keys), mask, scale)
            for block, keys, mask in zip(queries, self._keys, self._masks, strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2)[None]


def _gather(slots: Tensor, keys: Tensor | int) -> Tensor:
    """A number stands for that many slots from the first, which need no copy."""
    return slots[:keys] if isinstance(keys, int) else slots.index_select(0, keys)


def _attend_block(query: Tensor, seen: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    heads, sharing, tokens, dim = query.shape
    key, value = seen.permute(1, 2, 0, 3)[:, :, None].unbind()
    if tokens < 16:
        # Few queries are bound by reading the keys, so the heads that share them read them together.
        query, mask = query.reshape(heads, 1, sharing * tokens, dim), mask.repeat(sharing, 1)
    else:
        key, value = key.expand(-1, sharing, -1, -1), value.expand(-1, sharing, -1, -1)
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.reshape(heads, sharing, tokens, -1).permute(2, 0, 1, 3)


def _blocks(branches: Sequence[Branch], kind: str) -> Iterator[list[_Span]]:
    """Join neighbouring spans while that costs less than a block of their own would."""
    block: list[_Span] = []
    queries = keys = 0
    for span in _spans(branches, _MAX_QUERIES[kind]):
        if block:
            added = len(span.path) - shared_length(block[-1].path, span.path)
            joined = (queries + _GATHER_COST) * added + span.queries * (keys + added)
            alone = (span.queries + _GATHER_COST) * len(span.path) + _CALL_COST[kind]
            if joined <= alone and queries + span.queries <= _MAX_QUERIES[kind]:
                block.append(span)
                queries, keys = queries + span.queries, keys + added
                continue
            yield block
        block, queries, keys = [span], span.queries, len(span.path)
    yield block


def _spans(branches: Sequence[Branch], longest: int) -> Iterator[_Span]:
    for branch in branches:
        end = branch.start
        for part in np.array_split(np.arange(len(branch.tokens)), -(-len(branch.tokens) // longest)):
            end += len(part)
            yield _Span(branch.slots[:end], len(part))


def _visibility(spans: list[_Span]) -> tuple[np.ndarray, np.ndarray]:
    keys = np.unique(np.concatenate([span.path for span in spans]))
    rows = []
    for span in spans:
        length = len(span.path)
        depth = np.full(len(keys), length)
        depth[np.searchsorted(keys, span.path)] = np.arange(length)
        rows.append(depth[None, :] <= np.arange(length - span.queries, length)[:, None])
    return keys, np.concatenate(rows)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    tree: TreePass | None = options.pop("tree_pass", None)
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return tree.attend(module.layer_idx, query, key, value, options.get("scaling")), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
