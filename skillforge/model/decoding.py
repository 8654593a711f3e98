"""Key-value caches that give the next token's logits for many growing sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skillforge.model.attention import TreePass
from skillforge.model.network import Network
from skillforge.model.tree import Branch, PrefixTree


class TreeCache:
    """Holds each distinct prefix once: across a group, across its actions, and from one turn to the next."""

    def __init__(self, network: Network, budget: int) -> None:
        self._network, self._budget = network, budget
        self._tree = PrefixTree()
        self._layers: dict[int, Tensor] = {}
        self._paths: dict[int, np.ndarray] = {}
        self.computed_tokens = 0

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        """Start new sequences, and forget all that they do not begin with."""
        self._tree.keep_only(prompts)
        self._paths = {}

    def extend(self, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        """Append tokens to sequences. Returns a row of logits for each, in the order given."""
        branches, computed = [], set()
        for sequence, more in tokens.items():
            branch = self._tree.insert(more, self._paths.get(sequence))
            self._paths[sequence] = branch.slots
            if not branch.tokens and branch.slots[-1] not in computed:
                # Its keys are cached, but its hidden state is not.
                branch = Branch(branch.slots, more[-1:])
            computed.update(branch.slots[branch.start :].tolist())
            branches += [branch] if branch.tokens else []
        ends = [int(self._paths[sequence][-1]) for sequence in tokens]
        distinct = {slot: row for row, slot in enumerate(dict.fromkeys(ends))}
        logits = self._network(lambda: self._logits(branches, list(distinct)))
        return logits if len(distinct) == len(ends) else logits[[distinct[slot] for slot in ends]]

    def _logits(self, branches: list[Branch], wanted: list[int]) -> Tensor:
        states: dict[int, Tensor] = {}
        size, part, wanted_slots = 0, [], set(wanted)
        for index, branch in enumerate(branches):
            part.append(branch)
            size += len(branch.tokens)
            if size >= self._budget or index == len(branches) - 1:
                slots = np.concatenate([branch.slots[branch.start :] for branch in part])
                hidden = self._compute(part, slots)
                states |= {
                    s: hidden[row].clone() for row, s in enumerate(slots.tolist()) if s in wanted_slots
                }
                size, part = 0, []
        return torch.stack([states[slot] for slot in wanted]) @ self._network.head.T

    def _compute(self, branches: list[Branch], slots: np.ndarray) -> Tensor:
        places = torch.from_numpy(slots).to(self._network.device)
        self.computed_tokens += len(slots)

        def store(layer: int, fresh: Tensor) -> Tensor:
            held = self._layers.get(layer, fresh[:0])
            if len(held) < self._tree.capacity:
                self._layers[layer] = fresh.new_empty(self._tree.capacity * 3 // 2, *fresh.shape[1:])
                self._layers[layer][: len(held)] = held
            return self._layers[layer].index_copy_(0, places, fresh)

        return self._network.hidden(TreePass(branches, store, self._network.device))


class PlainCache:
    """For models that cannot read a tree: every sequence has the model's own cache."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._caches: dict[int, Any] = {}
        self.computed_tokens = 0

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        self._caches = {}

    def extend(self, tokens: Mapping[int, Sequence[int]]) -> Tensor:
        return self._network(lambda: torch.stack([self._extend(*item) for item in tokens.items()]))

    def _extend(self, sequence: int, more: Sequence[int]) -> Tensor:
        tokens = torch.tensor([more], device=self._network.device)
        output = self._network.model(
            tokens, cache=self._caches.get(sequence), use_cache=True, logits_to_keep=1
        )
        self._caches[sequence] = output.cache
        self.computed_tokens += len(more)
        return output.logits[0, -1]
