"""Sampling with the trainer's own weights, freely or within the admissible actions."""

import random
from collections.abc import Collection

import torch
from torch import Tensor

from skillforge.core.errors import RunStopped
from skillforge.model.constraints import ActionTrie
from skillforge.model.decoding import PlainCache, TreeCache
from skillforge.model.network import Network
from skillforge.model.samples import Request, Sample, Tokens


class Draft:
    """A completion that is being written."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.rng = random.Random(request.seed)
        self.node = request.actions or ActionTrie()
        self.unread = list(request.prompt)
        self.tokens: list[int] = []
        self.allowed: list[Tokens] = []
        self.logprobs: list[float] = []

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.unread.append(token)
        self.allowed.append(self.node.options)
        self.logprobs.append(logprob)
        self.node = self.node.after(token)

    def finish(self) -> Sample:
        allowed = tuple(self.allowed) if self.request.actions else ()
        return Sample(self.request.prompt, tuple(self.tokens), allowed, tuple(self.logprobs))


class TreeSampler:
    """Its cache outlives a call but not a change of weights, so make one for each batch of episodes."""

    def __init__(self, network: Network, budget: int, stop_tokens: Collection[int], max_tokens: int) -> None:
        self.cache = TreeCache(network, budget) if network.packed else PlainCache(network)
        self._stop_tokens, self._max_tokens = stop_tokens, max_tokens

    @torch.no_grad()
    def sample(self, requests: list[Request], temperature: float) -> list[Sample]:
        drafts = [Draft(request) for request in requests]
        self.cache.begin([request.prompt for request in requests])
        # Sorted, the sequences that share most are neighbours, and can attend together.
        writing = sorted(range(len(drafts)), key=lambda index: requests[index].prompt)
        while writing := [index for index in writing if self._has_choice(drafts[index])]:
            logits = self.cache.extend({index: drafts[index].unread for index in writing})
            for index, row in zip(writing, logits, strict=True):
                drafts[index].unread = []
                drafts[index].append(*self.draw(drafts[index], row, temperature))
        return [draft.finish() for draft in drafts]

    def _has_choice(self, draft: Draft) -> bool:
        """Write the tokens that have no alternative, and say whether the model is needed for the next."""
        while not (draft.tokens and draft.tokens[-1] in self._stop_tokens):
            options = draft.node.options
            if len(options) != 1:
                # A listed action is never cut off half way.
                return bool(options) or len(draft.tokens) < self._max_tokens
            draft.append(options[0], 0.0)
        return False

    def draw(self, draft: Draft, logits: Tensor, temperature: float) -> tuple[int, float]:
        options = draft.node.options
        logits = (logits[list(options)] if options else logits).float()
        logprobs = (logits / (temperature or 1.0)).log_softmax(-1)
        if logprobs[0].isnan():
            raise RunStopped("the model's logits are not finite. Lower the learning rate, or use fp32.")
        if temperature:
            # The draft's own generator makes the draw independent of what else is in the batch.
            mass = logprobs.exp().cumsum(-1, dtype=torch.float64)
            choice = int(torch.searchsorted(mass, mass[-1] * draft.rng.random(), right=True))
        else:
            choice = int(logprobs.argmax())
        return options[choice] if options else choice, float(logprobs[choice])
