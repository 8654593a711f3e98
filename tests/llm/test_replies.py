import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.types import ToolCall
from skillforge.llm.client import OpenAIChat
from skillforge.llm.config import ChatConfig
from skillforge.llm.recorded import RecordedChat
from skillforge.llm.replies import UnusableReply, parse_reply
from tests.support.chatting import asking, client
from tests.support.mock_openai import error, mock_openai, tool_call


class Note(BaseModel):
    text: str


WRAPPINGS = [
    "%s",
    "```json\n%s\n```",
    'Sure {x}: %s Or {"other": 1}.',
    '<think>{"text": "no"}</think>%s',
    "hm</think>%s",
]


@given(st.text(), st.sampled_from(WRAPPINGS))
def test_the_object_is_found_in_any_wrapping(text, wrapping):
    assert parse_reply(ChatReply(wrapping % json.dumps({"text": text})), Note).text == text


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (ChatReply(" "), "empty"),
        (ChatReply('<think>{"text": "draft"}', cut_off=True), "cut off"),
        (ChatReply('{"text": []}'), "text: Input should be"),
        (ChatReply('{"a":' * 5000), "no JSON"),
    ],
)
def test_an_unusable_reply_says_why(reply, cause):
    with pytest.raises(UnusableReply, match=cause):
        parse_reply(reply, Note)


def test_no_reply_is_paid_for_twice_even_after_a_torn_line(tmp_path):
    path = tmp_path / "replies.jsonl"
    first, second = (ChatRequest([{"role": "user", "content": "hi"}], seed=seed) for seed in (1, 2))
    with mock_openai([tool_call("go", {"a": 1}), error(500), "two"]) as server:
        model = OpenAIChat(ChatConfig(model="mock", base_url=server.base_url, retries=0, concurrency=1))
        reply, again, failure = RecordedChat(model, path).chat([first, first, second])
        assert reply == again and reply.tool_calls == (ToolCall("go", {"a": 1}, "t"),)
        assert isinstance(failure, Exception)
        with path.open("a") as file:
            file.write('{"version": 1, "ke')
        for _ in range(2):
            kept, other = RecordedChat(model, path).chat([first, second])
            assert kept == reply and kept.echo["tool_calls"] and other.text == "two"
    assert len(server.requests) == 3


def test_a_record_of_version_1_still_answers_but_not_for_another_temperature(tmp_path):
    row = {
        "version": 1,
        "key": "e69a14e2df8ddd9ca6c30aec46fde0cebf704f7b30488458f39d1d10404960ec",
        "reply": {
            "text": "old",
            "cut_off": False,
            "prompt_tokens": 7,
            "completion_tokens": 3,
            "tool_calls": [{"name": "go", "arguments": {"a": 1}}],
        },
    }
    (path := tmp_path / "replies.jsonl").write_text(json.dumps(row) + "\n")
    with mock_openai(["new"]) as server:
        old, new = RecordedChat(client(server), path).chat(
            [asking(seed=1, max_tokens=9, temperature=value) for value in (None, 0)]
        )
    assert (old, new.text) == (ChatReply("old", False, 7, 3, (ToolCall("go", {"a": 1}),)), "new")


@pytest.mark.parametrize("text", [r"a \times \frac{b}{c}", r"\(\sum x\) in C:\data", r"\beta_i"])
def test_a_backslash_that_a_model_left_unescaped_is_kept(text):
    assert parse_reply(ChatReply(f'{{"text": "{text}\\n\\tend"}}'), Note).text == f"{text}\n\tend"
    assert parse_reply(ChatReply(json.dumps({"text": text})), Note).text == text
