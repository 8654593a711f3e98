from collections import Counter

import pytest
import torch

from skillforge.model.constraints import ActionTrie
from skillforge.model.sampler import TreeSampler
from skillforge.model.samples import Request
from tests.support.tiny import tiny_policy

END = 2
STEM = tuple(range(10, 70))
ACTIONS = [(7, 8, 9, END), (7, 8, END), (7, 20, 21, END), (30, END)]


def sampler_for(policy, max_tokens=12):
    return TreeSampler(policy.network, 40, {END}, max_tokens)


def requests(extra=()):
    return [
        Request(
            (*STEM[: 60 - n % 3 * 9], *extra, *[100 + n % 4] * (n % 5)),
            n,
            ActionTrie(ACTIONS) if n % 2 else None,
        )
        for n in range(16)
    ]


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_trainer_scores_tokens_as_they_were_sampled(share_prefixes, temperature):
    policy = tiny_policy(share_prefixes=share_prefixes)
    sampler = sampler_for(policy)
    # Later calls reuse and overwrite the cache, as later turns do.
    for extra in [(), (80, 81), (80, 81), (90,), ()]:
        samples = sampler.sample(requests(extra), temperature)
        sampled = torch.tensor([sample.logprobs[choice] for sample in samples for choice in sample.choices])
        torch.testing.assert_close(policy.batch(samples, temperature).logprobs(), sampled, atol=2e-5, rtol=0)


def test_greedy_sampling_equals_transformers():
    policy = tiny_policy()
    [sample] = sampler_for(policy).sample([Request(STEM, 0)], 0)
    expected = policy.model.generate(torch.tensor([STEM]), max_new_tokens=12, do_sample=False)
    assert list(sample.completion) == expected[0, len(STEM) :].tolist()


def test_a_draw_does_not_depend_on_its_batch():
    policy = tiny_policy()
    together = sampler_for(policy).sample(requests(), 1.0)
    alone = [sampler_for(policy).sample([request], 1.0)[0] for request in requests()]
    assert [sample.completion for sample in together] == [sample.completion for sample in alone]


def test_constrained_actions_come_at_the_rate_of_their_probability():
    samples = sampler_for(tiny_policy(), max_tokens=1).sample(
        [Request(STEM, seed, ActionTrie(ACTIONS)) for seed in range(2000)], 1.0
    )
    counts = Counter(sample.completion for sample in samples)
    assert set(counts) == set(ACTIONS)
    for sample in {sample.completion: sample for sample in samples}.values():
        probability = torch.tensor(sum(sample.logprobs)).exp()
        assert counts[sample.completion] / 2000 == pytest.approx(float(probability), abs=0.035)


def test_an_open_action_is_free_after_its_beginning():
    [sample] = sampler_for(tiny_policy()).sample([Request(STEM, 0, ActionTrie([], [(40, 41)]))], 1.0)
    assert sample.completion[:2] == (40, 41)
    assert sample.choices == list(range(2, len(sample.completion)))
    assert sample.allowed[2] == ()


def test_a_prefix_is_computed_once_across_a_group_and_across_turns():
    sampler = sampler_for(tiny_policy(), max_tokens=1)
    sampler.sample([Request(STEM, seed) for seed in range(8)], 1.0)
    assert sampler.cache.computed_tokens == len(STEM)
    sampler.sample([Request((*STEM[:50], 200 + seed, 5), seed) for seed in range(8)], 1.0)
    assert sampler.cache.computed_tokens == len(STEM) + 8 * 2
