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
        assert reply == again and reply.tool_calls == (ToolCall("go", {"a": 1}),)
        assert isinstance(failure, Exception)
        with path.open("a") as file:
            file.write('{"version": 1, "ke')
        for _ in range(2):
            assert RecordedChat(model, path).chat([first, second]) == [reply, ChatReply("two", False, 7, 3)]
    assert len(server.requests) == 3
