"""vLLM needs a GPU, so these check our side against TRL's real signatures. `skillforge bench gpu` runs it."""

import importlib.util
import math
from unittest.mock import create_autospec

import pytest
from trl.generation import vllm_generation

from skillforge.bench.random_model import small_tokenizer
from skillforge.core.errors import InputError
from skillforge.model import vllm
from skillforge.model.chat_format import ChatFormat
from skillforge.model.config import VllmConfig
from skillforge.model.samples import Request


@pytest.fixture
def engine(monkeypatch):
    kind = create_autospec(vllm_generation.VLLMGeneration)
    monkeypatch.setattr(vllm_generation, "VLLMGeneration", kind)
    kind.return_value.generate.return_value = [[3, 4]], [[5, 2]], [[[-0.5], [None]]], None, None
    return kind.return_value


def sampler(mode):
    return vllm.VllmSampler(None, None, ChatFormat(small_tokenizer()), VllmConfig(mode=mode), (64, 8))


def test_weights_are_synced_before_sampling_and_tokens_come_back_as_drawn(engine):
    colocated = sampler("colocate")
    with colocated.synced(0.6):
        engine.sync_weights.assert_called_once()
        [sample] = colocated.sample([Request((3, 4), 0)], 0.6)
    assert (sample.prompt, sample.completion, sample.logprobs[0]) == ((3, 4), (5, 2), -0.5)
    assert math.isnan(sample.logprobs[1]) and engine.temperature == 0.6


def test_a_process_with_no_episodes_left_keeps_joining_the_server(engine, monkeypatch):
    others_sampling = iter([True, True, False])
    monkeypatch.setattr(vllm, "gather_object", lambda own: [*own, next(others_sampling)])
    with sampler("server").synced(0.6):
        pass
    assert engine.generate.call_count == 2


def test_without_vllm_the_message_says_what_to_do():
    if importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is installed")
    with pytest.raises(InputError, match="vllm.mode=off"):
        vllm.check_installed(VllmConfig(mode="colocate"))
