"""A large frozen model on a CPU without bf16: its weights are held in 16 bits, and multiplied in fp32.

A decoding step does little besides reading the weights, so FBGEMM's routine for this is several times faster.
"""

import torch
from torch import Tensor

from skillforge.model.network import Network

_LEAST_BYTES = 2**30
"""A smaller model seldom plays for long enough to win back the time that packing takes."""
_SMALLEST_STEP = 2.0**-24
"""Between fp16's numbers. A weight that was saved in 16 bits, of either kind, moves by less."""


class HalfLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)

    @property
    def weight(self) -> Tensor:
        """Slow, and only for an architecture that reads a layer's weight without calling the layer."""
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def halve_weights(network: Network) -> None:
    """The model can then only play."""
    if not (network.kernel and network.device.type == "cpu" and network.dtype == torch.float32):
        return
    large = sum(weight.nbytes for weight in network.parameters()) > _LEAST_BYTES
    if not (large and torch.backends.quantized.engine in ("x86", "fbgemm")):
        return
    # By name, so that each fp32 matrix is freed before the next is packed.
    for name in [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]:
        layer, parent = network.get_submodule(name), network.get_submodule(name.rpartition(".")[0])
        assert isinstance(layer, torch.nn.Linear)
        # An adapter reads its base layer's weight at every call.
        if layer is not network.head and not _adapted(name) and _survives(layer.weight):
            setattr(parent, name.rpartition(".")[2], HalfLinear(layer))
            del layer.weight  # The layer's own `forward` holds it in a cycle.


def _adapted(name: str) -> bool:
    return any(part == "base_layer" or part.startswith("lora_") for part in name.split("."))


def _survives(weight: Tensor) -> bool:
    return all((rows.half().float() - rows).abs().max() < _SMALLEST_STEP for rows in weight.split(32))
