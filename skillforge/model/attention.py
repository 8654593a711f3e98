"""Giving a transformers model a prefix tree to read, in place of a rectangle of sequences.

A block is a run of queries together with the keys that any of them can see. All other keys are skipped.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from skillforge.model.devices import on_device
from skillforge.model.packing import Branch, shared_length
from skillforge.model.recurrence import Carry, Recurrence

# Costs in query-key pairs: of starting a kernel, and of gathering one key.
_CALL_COST = {"cpu": 1_500, "gpu": 400_000}
_GATHER_COST = 6
# A query also meets the later keys of its block, in vain, so blocks are no longer than speed needs.
_MAX_QUERIES = {"cpu": 128, "gpu": 1024}

_Plan = list[tuple[Tensor | int, Tensor]]
"""For each block, its keys and its mask."""

IMPLEMENTATION = "skillforge_tree"

Memory = Callable[[int, Tensor], Tensor]
"""Takes a layer's new keys and values, [token, 2, head, dim], and returns those of all slots."""


@dataclass(frozen=True)
class _Span:
    """Queries at the last `queries` places of a path."""

    path: np.ndarray
    queries: int


class BlockKernel:
    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._device = device
        self._blocks = list(_blocks(branches, "cpu" if device.type == "cpu" else "gpu"))
        self._plans: dict[tuple[int | None, int], _Plan] = {}

    def __call__(self, query: Tensor, slots: Tensor, scale: float | None, window: int | None) -> Tensor:
        # [token, key head, query heads that share it, dim]
        query = query.unflatten(1, (slots.shape[2], -1))
        if (kind := (window, query.shape[2])) not in self._plans:
            self._plans[kind] = [self._plan(spans, *kind, query.dtype) for spans in self._blocks]
        plan = self._plans[kind]
        # The heads that share keys go in as further queries, so that the keys are read once.
        merged = query.transpose(0, 1).flatten(1, 2)[None]
        if slots.device.type == "cpu" and (merged.requires_grad or slots.requires_grad):
            output = _GatherAgain.apply(merged, slots, plan, scale)
        else:
            blocks = zip(merged.split([len(mask) for _, mask in plan], dim=2), plan, strict=True)
            attend = torch.nn.functional.scaled_dot_product_attention
            output = torch.cat(
                [attend(q, *_gather(slots, keys), mask, scale=scale) for q, (keys, mask) in blocks], 2
            )
        return output[0].unflatten(1, (len(query), -1)).transpose(0, 1).flatten(1, 2)

    def _plan(
        self, spans: list[_Span], window: int | None, sharing: int, dtype: torch.dtype
    ) -> tuple[Tensor | int, Tensor]:
        keys, visible = _visibility(spans, window)
        mask = torch.where(on_device(visible.repeat(sharing, 0), self._device, torch.bool), 0.0, -torch.inf)
        return len(keys) if keys[-1] == len(keys) - 1 else on_device(keys, self._device), mask.to(dtype)


def _gather(slots: Tensor, keys: Tensor | int) -> tuple[Tensor, Tensor]:
    """Keys and values, [1, head, key, dim]. A number stands for that many slots from the first."""
    seen = slots[:keys] if isinstance(keys, int) else slots.index_select(0, keys)
    key, value = seen.permute(1, 2, 0, 3)[:, None].unbind()
    return key, value


class _GatherAgain(torch.autograd.Function):
    """torch's CPU attention for all blocks. Their keys are gathered again for the backward pass, not kept."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, slots: Tensor, plan: _Plan, scale: float | None) -> Tensor:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        ctx.plan, ctx.scale, ctx.sizes = plan, scale, [len(mask) for _, mask in plan]
        blocks = zip(query.split(ctx.sizes, dim=2), plan, strict=True)
        results = [
            attend(q, *_gather(slots, keys), attn_mask=mask, scale=scale) for q, (keys, mask) in blocks
        ]
        outputs, ctx.log_sums = zip(*results, strict=True)
        ctx.save_for_backward(query, slots, output := torch.cat(outputs, dim=2))
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor, None, None]:
        back = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        query, slots, output = ctx.saved_tensors
        query_slopes, slot_slopes = [], torch.zeros_like(slots)
        parts = (whole.split(ctx.sizes, dim=2) for whole in (slope, query, output))
        for (keys, mask), log_sum, own, q, out in zip(ctx.plan, ctx.log_sums, *parts, strict=True):
            query_slope, *seen = back(
                own, q, *_gather(slots, keys), out, log_sum, 0.0, False, attn_mask=mask, scale=ctx.scale
            )
            query_slopes.append(query_slope)
            seen_slopes = torch.stack([part[0].transpose(0, 1) for part in seen], dim=1)
            if isinstance(keys, int):
                slot_slopes[:keys] += seen_slopes
            else:
                slot_slopes.index_add_(0, keys, seen_slopes)
        return torch.cat(query_slopes, dim=2), slot_slopes, None, None


def _blocks(branches: Sequence[Branch], kind: str) -> Iterator[list[_Span]]:
    """A span joins its neighbours while that lowers the mean of what each costs beyond its own pairs."""
    block: list[_Span] = []
    queries = keys = waste = 0
    for span in _spans(branches, _MAX_QUERIES[kind]):
        alone = _GATHER_COST * len(span.path) + _CALL_COST[kind]
        if block:
            added = len(span.path) - shared_length(block[-1].path, span.path)
            joined = (queries + _GATHER_COST) * added + span.queries * (keys + added - len(span.path))
            if joined <= min(alone, waste / len(block)) and queries + span.queries <= _MAX_QUERIES[kind]:
                block.append(span)
                queries, keys, waste = queries + span.queries, keys + added, waste + joined
                continue
            yield block
        block, queries, keys, waste = [span], span.queries, len(span.path), alone
    yield block


def _spans(branches: Sequence[Branch], longest: int) -> Iterator[_Span]:
    for branch in branches:
        end, left = branch.start, len(branch.tokens)
        for parts in range(-(-left // longest), 0, -1):
            size = left // parts
            end, left = end + size, left - size
            yield _Span(branch.slots[:end], size)


def _visibility(spans: list[_Span], window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The slots that any query sees, and which query sees which."""
    firsts = [max(len(span.path) - span.queries - window + 1, 0) if window else 0 for span in spans]
    keys = np.unique(np.concatenate([span.path[first:] for span, first in zip(spans, firsts, strict=True)]))
    rows = []
    for span, first in zip(spans, firsts, strict=True):
        length = len(span.path)
        depth = np.full(len(keys), length)
        depth[np.searchsorted(keys, span.path[first:])] = np.arange(first, length)
        distance = np.arange(length - span.queries, length)[:, None] - depth
        rows.append((distance >= 0) & (distance < (window or length)))
    return keys, np.concatenate(rows)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    scale: float | None,
    window: int | None,
    keys_used: Tensor | None = None,
) -> Tensor:
    """Causal attention within each of several sequences, whose last query is aligned with their last key.

    Tensors are [token, head, dim]. The starts are int32, and end with the total. With `keys_used`, a
    sequence has only that many keys from its start.
    """
    # The public `varlen_attn` wraps this call, but takes `seqused_k` only in releases after our floor.
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, query_starts, key_starts, most_queries, most_keys, 0.0, most_queries > 1, False),
        scale=scale,
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
        seqused_k=keys_used,
    )[0]


class FlashKernel:
    """Each branch is a sequence: its new tokens are the queries, and its whole path the keys."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._keys = on_device(np.concatenate([branch.slots for branch in branches]), device)
        queries, keys = [len(b.tokens) for b in branches], [len(b.slots) for b in branches]
        self._query_starts = on_device(np.cumsum([0, *queries]), device, torch.int32)
        self._key_starts = on_device(np.cumsum([0, *keys]), device, torch.int32)
        self._longest = max(queries), max(keys)

    def __call__(self, query: Tensor, slots: Tensor, scale: float | None, window: int | None) -> Tensor:
        key, value = (_Gather.apply(part, self._keys) for part in slots.unbind(1))
        starts = self._query_starts, self._key_starts
        return flash_attention(query, key, value, *starts, *self._longest, scale, window)


class _Gather(torch.autograd.Function):
    """`index_select`, with its gradient summed in fp32.

    A shared key gets one term from each branch. On a GPU, torch would add them one by one in bf16, where a
    sum stops growing at 256 equal terms.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, states.shape
        return states.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        sums = slope.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, slope.float())
        return sums.to(slope.dtype), None


class Layout(Protocol):
    """The tokens of one forward pass, in a single row, and what each of them may see."""

    tokens: Tensor
    positions: Tensor

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """All tensors are [token, head, dim]. A query sees at most `window` keys, its own among them."""


Kernel = BlockKernel | FlashKernel
"""Attention over the branches of one pass. It is planned once, and called for each layer."""


class TreePass:
    """The layout of a pass over the new tokens of some branches."""

    def __init__(
        self,
        branches: Sequence[Branch],
        memory: Memory,
        carry: Carry,
        kernel: type[Kernel],
        device: torch.device,
    ) -> None:
        branches = [branch for branch in branches if len(branch.tokens)]
        self.tokens = on_device(np.concatenate([branch.tokens for branch in branches]), device)
        positions = np.concatenate([np.arange(branch.start, len(branch.slots)) for branch in branches])
        self.positions = on_device(positions, device)
        self._memory, self._kernel = memory, kernel(branches, device)
        self._branches, self._carry = branches, carry

    @cached_property
    def recurrence(self) -> Recurrence:
        return Recurrence(self._branches, self._carry, self.tokens.device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        return self._kernel(query, self._memory(layer, torch.stack([key, value], dim=1)), scale, window)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    layout: Layout | None = options.pop("layout", None)
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("s_aux") is not None:
        raise NotImplementedError("attention sinks")
    # Rotary embeddings can leave queries and keys wider than the autocast type of the values.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    scale, window = options.get("scaling"), options.get("sliding_window")
    return layout.attend(module.layer_idx, query, key, value, scale, window)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
