import numpy as np
import pytest
import torch

from skillforge.bench.random_model import save_random_model
from skillforge.model.config import ModelConfig
from skillforge.model.devices import CPU
from skillforge.model.half_weights import HalfLinear, halve_weights
from skillforge.model.policy_model import PolicyModel
from skillforge.model.tree import grow_tree
from tests.support.tiny import ARCHITECTURES, ON_TREES, tiny_model

pytestmark = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs x86"
)


def frozen(folder):
    return PolicyModel.load(ModelConfig(name=str(folder), precision="fp32"), CPU, seed=None).network


def states(network):
    tree = grow_tree([np.arange(5, 30), np.array([5, 6, 7, 40])])
    with torch.no_grad():
        return network.hidden(network.tree_pass(tree, lambda layer, fresh: fresh))


def halved(network):
    return {name: module for name, module in network.named_modules() if isinstance(module, HalfLinear)}


@pytest.mark.parametrize("architecture", ON_TREES)
def test_a_model_saved_in_bf16_computes_the_same_with_fewer_weights_in_fp32(architecture, tmp_path):
    save_random_model(
        tmp_path, architecture=architecture, dtype=torch.bfloat16, **ARCHITECTURES[architecture]
    )
    network = frozen(tmp_path)
    before, weights = states(network), {name: w.clone() for name, w in network.named_parameters()}
    halve_weights(network, least_bytes=0)
    torch.testing.assert_close(states(network), before, atol=1e-4, rtol=1e-4)
    assert len(halved(network)) >= 3 * 2
    for name, layer in halved(network).items():
        assert f"{name}.weight" not in dict(network.named_parameters())
        torch.testing.assert_close(layer.weight, weights[f"{name}.weight"], atol=2**-24, rtol=0)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, {"least_bytes": 0}), (torch.bfloat16, {})])
def test_a_model_that_would_be_rounded_or_is_small_is_left_alone(dtype, limit, tmp_path):
    network = frozen(save_random_model(tmp_path, dtype=dtype))
    halve_weights(network, **limit)
    assert not halved(network)


def test_a_weight_too_large_for_fp16_stays_in_fp32(tmp_path):
    network = frozen(save_random_model(tmp_path, dtype=torch.bfloat16))
    network.get_submodule("model.model.layers.0.mlp.up_proj").weight[0, 0] = 2.0**17
    halve_weights(network, least_bytes=0)
    assert "model.model.layers.0.mlp.up_proj" not in halved(network)
    assert "model.model.layers.1.mlp.up_proj" in halved(network)


def test_an_adapter_still_acts():
    model = tiny_model().bfloat16().float().requires_grad_(False)
    network = PolicyModel(model, ModelConfig(precision="fp32")).network
    before = states(network)
    halve_weights(network, least_bytes=0)
    torch.testing.assert_close(states(network), before, atol=1e-4, rtol=1e-4)
