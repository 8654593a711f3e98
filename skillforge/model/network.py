"""A causal language model that can read a prefix tree, and the check that it does so correctly."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from skillforge.model.attention import IMPLEMENTATION, TreePass
from skillforge.model.tree import PrefixTree

log = logging.getLogger(__name__)


class Network(torch.nn.Module):
    """Every pass goes through `forward`, so that FSDP can gather the output layer around it."""

    def __init__(self, model: Any, *, share_prefixes: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        obstacle = self._try_packing() if share_prefixes else None
        self.packed = share_prefixes and not obstacle
        if obstacle:
            log.warning(
                "This model cannot share prefixes (%s). Each turn is computed by itself, which is slower.",
                obstacle,
            )

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(self, work: Callable[[], Any]) -> Any:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return work()

    def hidden(self, tree: TreePass) -> Tensor:
        """The last hidden state of each new token."""
        return self.model.get_decoder()(
            input_ids=tree.tokens[None],
            position_ids=tree.positions[None],
            # Any 4-D mask stops transformers from building a dense one.
            attention_mask=torch.empty(0, 0, 0, 0, device=self.device),
            use_cache=False,
            tree_pass=tree,
        ).last_hidden_state[0]

    @property
    def head(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    def _try_packing(self) -> str | None:
        config = self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        if kinds - {"full_attention"} or (not kinds and getattr(config, "sliding_window", None)):
            return "some of its layers do not attend to the whole context"
        original = self.model.config._attn_implementation
        sequences = [[5, 6, 7, 8, 9], [5, 6, 10, 11]]
        tree = PrefixTree()
        branches = [tree.insert(tokens) for tokens in sequences]
        with torch.no_grad():
            plain = self(lambda: self.model(torch.tensor(sequences[1:], device=self.device)).logits[0, -1])
            try:
                self.model.set_attn_implementation(IMPLEMENTATION)
                forked = TreePass(branches, lambda layer, fresh: fresh, self.device)
                packed = self(lambda: self.hidden(forked)[-1] @ self.head.T)
                tolerance = 1e-4 if self.dtype == torch.float32 else 0.05
                if (packed - plain).float().norm() <= tolerance * plain.float().norm():
                    return None
                obstacle = "its logits differ when sequences are packed"
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                obstacle = f"a packed pass fails with {type(error).__name__}"
        self.model.set_attn_implementation(original)
        return obstacle
