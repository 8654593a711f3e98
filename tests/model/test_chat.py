import json
import random

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skillforge.core.errors import InputError, ModelUnavailable
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.types import ToolCall
from skillforge.llm.config import ChatConfig
from skillforge.model.chat import _with_tool_calls, open_chat
from skillforge.model.chat_writer import Writer, enforceable
from skillforge.model.embedder import LocalEmbedder
from tests.support.real_server import MODEL

SHORT = {"type": "string", "maxLength": 30}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": SHORT | {"minLength": 5},
        "kind": {"enum": ["rule", "rule of thumb", "other"]},
        "tags": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
        "flags": {"type": "array", "items": {"enum": [1, 10]}, "maxItems": 2},
        "inner": {"type": "object", "properties": {"sure": {"type": "boolean"}}},
    },
    "required": ["name", "kind", "tags", "flags", "inner"],
}


@pytest.fixture(scope="module")
def chat():
    return open_chat(ChatConfig(model=MODEL))


def asking(text, **fields):
    system = {"role": "system", "content": "You give short tips on cooking. " * 9}
    return ChatRequest([system, {"role": "user", "content": text}], **fields)


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_the_schema_holds_whatever_the_model_prefers(chat, seed):
    vocabulary, noise = chat._decoder._vocabulary, torch.Generator().manual_seed(seed)
    punctuation = ~vocabulary.inside_string * (seed % 4)
    writing = Writer(vocabulary, [1], 500, 1.0, random.Random(seed)).write(SCHEMA)
    with pytest.raises(StopIteration) as end:
        unread = next(writing)
        while unread:
            unread = writing.send(torch.randn(vocabulary.size, generator=noise) + punctuation)
    jsonschema.validate(json.loads(end.value.value.text), SCHEMA)


def test_a_reply_depends_on_its_own_seed_alone(chat):
    state = torch.get_rng_state()
    requests = [
        asking("A tip on eggs, as JSON.", seed=1, schema=SCHEMA),
        asking("Tell me a story about the longest noodle in the world.", seed=2, max_tokens=8),
        asking("Tell me a story about the longest noodle in the world.", seed=3, max_tokens=8),
    ]
    together = chat.chat(requests)
    assert together[:2] == [chat.chat([request])[0] for request in requests[:2]]
    assert together[1].text != together[2].text and together[1].cut_off
    jsonschema.validate(json.loads(together[0].text), SCHEMA)
    assert torch.equal(state, torch.get_rng_state())


def test_without_a_seed_the_reply_is_that_of_plain_greedy_decoding(chat):
    requests = [asking("Eggs?", max_tokens=6), asking("How long do I boil rice?", max_tokens=6)]
    decoder = chat._decoder
    prompt = torch.tensor([decoder._prompt(requests[0])])
    expected = decoder._model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert chat.chat(requests)[0].text == decoder._vocabulary.decode(expected.tolist())


def test_a_prompt_past_the_context_costs_only_its_own_request(chat):
    long, short = chat.chat([asking("word " * 9000), asking("Hi", max_tokens=1)])
    assert isinstance(long, ModelUnavailable) and short.completion_tokens == 1


def test_a_schema_that_cannot_be_enforced_is_left_to_the_model():
    assert enforceable({"type": "object", "properties": {"x": {"type": "number"}}}) is None


def test_tool_calls_are_read_from_the_text():
    reply = _with_tool_calls(ChatReply('Ok.<tool_call>\n{"name": "go", "arguments": {"to": 1}}</tool_call>'))
    assert (reply.text, reply.tool_calls) == ("Ok.", (ToolCall("go", {"to": 1}),))


def test_check_refuses_a_folder_that_holds_no_model(tmp_path):
    with pytest.raises(InputError, match="Cannot load the model"):
        open_chat(ChatConfig(model=str(tmp_path))).check()


def test_a_quick_embedder_gives_nearly_the_same_unit_vectors():
    texts = ["Write a short poem.", "Plan a week of dinners for two, with no fish. " * 5]
    exact, quick = LocalEmbedder().embed(texts), LocalEmbedder(quick=True).embed(texts)
    assert (quick * quick).sum(1) == pytest.approx([1, 1], abs=1e-5)
    assert (quick * exact).sum(1).min() > 0.999


def test_e5_embeds_queries_and_passages_with_its_prefixes():
    embedder = LocalEmbedder("intfloat/e5-small-v2")
    passages = embedder.embed(["Boil eggs for six minutes.", "Index your SQL tables."])
    query = embedder.embed(["cooking breakfast"], query=True)
    plain = embedder._model.encode(["query: cooking breakfast", "passage: Index your SQL tables."])
    assert [query[0] @ plain[0], passages[1] @ plain[1]] == pytest.approx([1, 1], abs=1e-5)
    assert (query @ passages.T).argmax() == 0
    assert embedder.embed([]).shape == (0, 384)
