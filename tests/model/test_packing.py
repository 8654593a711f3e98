import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skillforge.bench.random_model import random_model
from skillforge.model.config import ModelConfig
from skillforge.model.packing import Leaf, Trunk, pack, unique_tokens
from skillforge.model.policy import Policy
from skillforge.model.samples import Sample
from tests.support.tiny import VOCABULARY, tiny_policy


def random_tree(seed, count=14):
    """Samples that fork from each other anywhere: in a prompt, in a completion, at an end, or not at all."""
    rng = random.Random(seed)
    sequences = [[]]
    samples = []
    for _ in range(count):
        parent = rng.choice(sequences)
        stem = parent[: rng.choice([len(parent), len(parent), rng.randint(0, len(parent))])]
        tokens = stem + [
            rng.randrange(3, VOCABULARY) for _ in range(rng.choice([0, 3, 40]) + 2 * (len(stem) < 2))
        ]
        sequences.append(tokens)
        cut = len(tokens) - rng.randint(1, min(6, len(tokens) - 1))
        allowed = [
            tuple({token, *rng.sample(range(VOCABULARY), rng.choice([0, 3]))}) if rng.random() < 0.7 else ()
            for token in tokens[cut:]
        ]
        samples.append(
            Sample(tuple(tokens[:cut]), tuple(tokens[cut:]), tuple(allowed) * (rng.random() < 0.6))
        )
    return samples


def plain_logprobs(model, samples, temperature):
    """Each sample by itself, through the model's own forward pass."""
    found = []
    for sample in samples:
        logits = model(torch.tensor([sample.prompt + sample.completion])).logits[0] / temperature
        for position in sample.choices:
            row = logits[len(sample.prompt) + position - 1]
            options = list(sample.options(position) or range(VOCABULARY))
            found.append(row[sample.completion[position]] - row[options].logsumexp(0))
    return torch.stack(found)


def assert_same_gradients(policy, samples):
    expected = plain_logprobs(policy.model, samples, 0.7)
    weights = torch.linspace(-1, 1, len(expected)) / len(expected)
    gradients = torch.autograd.grad(expected @ weights, list(policy.weights.values()))
    batch = policy.batch(samples, 0.7)
    torch.testing.assert_close(batch.logprobs(), expected.detach(), atol=2e-5, rtol=0)
    with policy.learning():
        batch.backward(lambda places, logprobs, _: logprobs @ weights[places])
    assert max(gradient.abs().max() for gradient in gradients) > 1e-2
    for weight, gradient in zip(policy.weights.values(), gradients, strict=True):
        torch.testing.assert_close(weight.grad, gradient, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(("seed", "budget"), [(0, 10_000), (1, 60), (2, 30), (3, 1), (4, 100)])
def test_packed_and_plain_gradients_agree(architecture, lora_rank, seed, budget):
    policy = tiny_policy(architecture, lora_rank=lora_rank, batch_tokens=budget)
    assert policy.network.packed
    assert_same_gradients(policy, random_tree(seed))


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "lora_rank": 0},
        {"lora_layers": 1},
        {"share_prefixes": False},
    ],
)
def test_gradients_agree_under_every_option(settings):
    samples = random_tree(1)
    assert any(isinstance(piece, Trunk) for piece in pack(samples, 40))
    assert_same_gradients(tiny_policy(batch_tokens=40, **settings), samples)


def test_gradients_agree_when_logits_are_recomputed(monkeypatch):
    monkeypatch.setattr("skillforge.model.scoring._LOGITS_KEPT", 1)
    assert_same_gradients(tiny_policy(lora_rank=0), random_tree(5))


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("mistral", {"sliding_window": 8}, "whole context"),
        ("granite", {"logits_scaling": 4.0}, "logits differ"),
    ],
)
def test_a_model_that_cannot_be_packed_falls_back_and_says_so(architecture, changes, cause, caplog):
    policy = Policy(random_model("tiny", architecture, **changes), ModelConfig(lora_rank=0))
    assert not policy.network.packed
    assert cause in caplog.text
    assert_same_gradients(policy, random_tree(0))


def test_a_shared_prefix_goes_through_the_model_once():
    policy = tiny_policy(batch_tokens=50)
    prefix = tuple(range(3, 203))
    samples = [Sample((*prefix, *[300 + n] * 30), (5, 6)) for n in range(8)]
    counted = []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: counted.append(given[0].numel())
    )
    policy.batch(samples, 1.0).backward(lambda _, logprobs, __: logprobs.sum())
    assert sum(counted) == unique_tokens(samples) == 200 + 8 * 31


@given(st.integers(0, 10**6), st.integers(1, 300), st.booleans())
def test_every_sample_is_in_one_leaf_within_the_budget(seed, budget, trunks):
    samples = random_tree(seed, count=25)
    seen = []

    def visit(pieces, above):
        for piece in pieces:
            if not isinstance(piece, Leaf):
                assert trunks
                visit(piece.pieces, above + tuple(piece.tokens))
                continue
            members = [samples[index] for index in piece.samples]
            assert all(sample.context[: len(above)] == above for sample in members)
            longest = max(len(sample.context) for sample in members)
            assert unique_tokens(members) - len(above) <= max(budget, longest - len(above))
            seen.extend(piece.samples)

    visit(pack(samples, budget, trunks=trunks), ())
    assert sorted(seen) == [index for index, sample in enumerate(samples) if sample.choices]
