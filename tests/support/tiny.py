"""Small random models. They have the real architectures, and a tokenizer that needs no download."""

from functools import cache
from importlib.resources import files

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from skillforge.model.config import ModelConfig
from skillforge.model.loading import make_trainable
from skillforge.model.policy import Policy
from tests.support.data import ROOT

VOCABULARY = 600


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(ROOT / "LICENSE"), str(ROOT / "envs" / "courier.py")], trainer)
    return tokenizer


def tiny_tokenizer(chat_template=None):
    return PreTrainedTokenizerFast(
        tokenizer_object=_trained_tokenizer(),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template or template("qwen2_5"),
    )


def tiny_model(architecture="qwen2", seed=0, **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes | changes)).eval()


def nudge(model, seed=1):
    """A new adapter is zero, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.03 * torch.randn(weight.shape, generator=generator)


def tiny_policy(architecture="qwen2", **settings):
    config = ModelConfig(**{"lora_rank": 4} | settings)
    model = make_trainable(tiny_model(architecture), config, 0)
    nudge(model)
    return Policy(model, config)


def save_tiny(folder, **changes):
    tiny_model(**changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
