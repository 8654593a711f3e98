"""Log-probabilities of sampled tokens, and their gradients, with each shared prefix computed once."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from skillforge.model.attention import TreePass
from skillforge.model.network import Network
from skillforge.model.packing import Leaf, Trunk, pack
from skillforge.model.samples import Sample, Tokens
from skillforge.model.tree import PrefixTree

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the places of some choices in the batch, their log-probabilities and entropies. Returns their sum."""

_LOGITS_AT_ONCE = 2**23
_LOGITS_KEPT = 2**27


class Batch:
    """Samples, and the passes that score them. Results hold the `choices` of all samples, in order."""

    def __init__(
        self,
        network: Network,
        samples: Sequence[Sample],
        temperature: float,
        budget: int,
        *,
        trunks: bool = True,
    ) -> None:
        self._network, self._samples, self._temperature = network, samples, temperature
        self._offsets = [0, *accumulate(len(sample.choices) for sample in samples)]
        self.pieces: list[Leaf | Trunk] = (
            pack(samples, budget, trunks=trunks)
            if network.packed
            else [Leaf([index]) for index, sample in enumerate(samples) if sample.choices]
        )

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        result = torch.zeros(self._offsets[-1], device=self._network.device)
        self._walk(self.pieces, {}, lambda places, logprobs, _: result.index_copy_(0, places, logprobs))
        return result

    def backward(self, loss: Loss) -> None:
        """Add the gradient of the whole batch's loss to the weights' gradients."""
        self._walk(self.pieces, {}, lambda *scores: loss(*scores).backward())

    def _walk(
        self, pieces: list[Leaf | Trunk], above: dict[int, Tensor], visit: Callable[..., object]
    ) -> None:
        """`above` holds each layer's keys and values for the trunks above these pieces."""
        for piece in pieces:
            if isinstance(piece, Leaf):
                visit(*self._score(piece, above))
                continue
            computed = self._trunk(piece, above)
            # The pieces below pile their gradients on these stand-ins, so the trunk goes backward once.
            stand_ins = {
                layer: kv.detach().requires_grad_(kv.requires_grad) for layer, kv in computed.items()
            }
            self._walk(piece.pieces, stand_ins, visit)
            reached = {layer: kv.grad for layer, kv in stand_ins.items() if kv.grad is not None}
            if reached:
                torch.autograd.backward([computed[layer] for layer in reached], list(reached.values()))

    def _trunk(self, trunk: Trunk, above: dict[int, Tensor]) -> dict[int, Tensor]:
        computed: dict[int, Tensor] = {}

        def remember(layer: int, fresh: Tensor) -> Tensor:
            slots = _below(above, layer, fresh)
            # Activation checkpointing calls this again, and the first result is the one in the graph.
            computed.setdefault(layer, slots)
            return slots

        branch = PrefixTree(reserved=_depth(above)).insert(trunk.tokens)
        self._network(lambda: self._network.hidden(TreePass([branch], remember, self._network.device)))
        return dict(computed)

    def _score(self, leaf: Leaf, above: dict[int, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        network, samples = self._network, [self._samples[index] for index in leaf.samples]
        places = [p for index in leaf.samples for p in range(self._offsets[index], self._offsets[index + 1])]
        targets = [sample.completion[choice] for sample in samples for choice in sample.choices]
        options = [sample.options(choice) for sample in samples for choice in sample.choices]

        def work() -> tuple[Tensor, Tensor]:
            if network.packed:
                return self._read(self._hidden(samples, above), network.head, targets, options)
            [sample] = samples
            tokens = torch.tensor([sample.context], device=network.device)
            logits = network.model(tokens, use_cache=False, logits_to_keep=sample.choices[-1] + 1).logits[0]
            return self._read(logits[-sample.choices[-1] - 1 :][sample.choices], None, targets, options)

        logprobs, entropies = network(work)
        return torch.tensor(places, device=network.device), logprobs, entropies

    def _hidden(self, samples: list[Sample], above: dict[int, Tensor]) -> Tensor:
        """The hidden state before each choice."""
        depth = _depth(above)
        tree = PrefixTree(reserved=depth)
        branches = [tree.insert(sample.context[depth:]) for sample in samples]
        tree_pass = TreePass(branches, lambda layer, fresh: _below(above, layer, fresh), self._network.device)
        rows = [
            int(branch.slots[len(sample.prompt) + choice - 1]) - depth
            for sample, branch in zip(samples, branches, strict=True)
            for choice in sample.choices
        ]
        return _rows(self._network.hidden(tree_pass), rows)

    def _read(
        self, states: Tensor, head: Tensor | None, targets: list[int], options: list[Tokens]
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies from hidden states or, with no `head`, from logits."""
        free = [row for row, allowed in enumerate(options) if not allowed]
        bound = [row for row, allowed in enumerate(options) if allowed]
        vocabulary = states.shape[1] if head is None else len(head)
        wanted = torch.tensor(targets, device=states.device)
        parts = []
        size = max(_LOGITS_AT_ONCE // vocabulary, 128)
        for rows in (free[first : first + size] for first in range(0, len(free), size)):
            arguments = (_rows(states, rows), head, wanted[rows], 0.0)
            if len(free) * vocabulary > _LOGITS_KEPT and states.requires_grad:
                parts.append(checkpoint(self._distribution, *arguments, use_reentrant=False))
            else:
                parts.append(self._distribution(*arguments))
        if bound:
            # Only the columns of admissible tokens are computed.
            columns = sorted({token for row in bound for token in options[row]})
            place = {token: column for column, token in enumerate(columns)}
            barred = torch.full((len(bound), len(columns)), -torch.inf)
            for line, row in enumerate(bound):
                barred[line, [place[token] for token in options[row]]] = 0.0
            wanted = torch.tensor([place[targets[row]] for row in bound], device=states.device)
            picked = _rows(states, bound)
            picked, head = (picked[:, columns], None) if head is None else (picked, _rows(head, columns))
            parts.append(self._distribution(picked, head, wanted, barred.to(states.device)))
        order = torch.tensor(free + bound, device=states.device).argsort()
        logprobs, entropies = (torch.cat(values)[order] for values in zip(*parts, strict=True))
        return logprobs, entropies

    def _distribution(
        self, states: Tensor, head: Tensor | None, wanted: Tensor, barred: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        logits = (states if head is None else states @ head.T).float()
        if self._temperature != 1:
            logits = logits / self._temperature
        logprobs = (logits + barred if isinstance(barred, Tensor) else logits).log_softmax(-1)
        with torch.no_grad():
            entropies = -logprobs.exp().mul_(logprobs).nansum(-1)
        return logprobs.gather(1, wanted[:, None])[:, 0], entropies


def _rows(matrix: Tensor, rows: list[int]) -> Tensor:
    # Plain indexing sums the gradients of repeated rows in an order that varies between runs.
    return matrix.index_select(0, torch.tensor(rows, device=matrix.device))


def _depth(above: dict[int, Tensor]) -> int:
    return len(next(iter(above.values()))) if above else 0


def _below(above: dict[int, Tensor], layer: int, fresh: Tensor) -> Tensor:
    return torch.cat([above[layer], fresh]) if above else fresh
