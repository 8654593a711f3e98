import threading
import time

import pytest

from skillforge.core.config import validate
from skillforge.core.errors import InputError, ModelUnavailable
from skillforge.core.protocols import ChatReply, ChatRequest
from skillforge.core.types import ToolCall
from skillforge.llm.client import OpenAIChat
from skillforge.llm.config import ChatConfig
from skillforge.llm.recorded import RecordedChat
from tests.support.mock_openai import Response, completion, error, mock_openai, tool_call

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}


def client(server, **settings):
    return OpenAIChat(ChatConfig(**{"model": server.model, "base_url": server.base_url} | settings))


def asking(text="hi", **fields):
    return ChatRequest([{"role": "user", "content": text}], **fields)


def test_requests_are_in_flight_together_and_come_back_in_order():
    all_arrived = threading.Barrier(4, timeout=20)

    def echo(body):
        all_arrived.wait()
        return body["messages"][0]["content"]

    with mock_openai(echo) as server:
        replies = client(server, retries=0).chat([asking(text) for text in "abcd"])
    assert replies == [ChatReply(text, False, 7, 3) for text in "abcd"]


def test_only_what_is_configured_is_sent():
    with mock_openai() as server:
        client(server).chat([asking()])
        client(server, temperature=0, max_tokens_field="max_completion_tokens", extra_body={"x": 1}).chat(
            [asking()]
        )
    plain, tuned = server.requests
    assert plain.keys() == {"model", "messages", "max_tokens"}
    assert tuned.keys() == {"model", "messages", "max_completion_tokens", "temperature", "x"}


@pytest.mark.parametrize("fault", [error(429), error(500), Response(hang_up=True), completion("", "length")])
def test_a_passing_fault_is_retried(fault):
    with mock_openai([fault, "fine"]) as server:
        assert client(server).chat([asking()])[0].text == "fine"


@pytest.mark.parametrize(
    "fault",
    [error(500), completion("late", delay=30), Response(body=b"<html>"), Response(body={"choices": []})],
)
def test_a_lasting_fault_costs_only_its_own_request(fault):
    with mock_openai(lambda body: fault if body["messages"][0]["content"] == "bad" else "fine") as server:
        bad, good = client(server, retries=0, timeout=3).chat([asking("bad"), asking()])
    assert isinstance(bad, ModelUnavailable) and server.base_url in str(bad)
    assert good.text == "fine"


@pytest.mark.parametrize(
    "reply", [completion(None), completion("<think>hm"), completion('{"a": "', "length")]
)
def test_empty_and_cut_off_replies_get_two_more_tries_with_the_whole_limit(reply):
    with mock_openai([reply]) as server:
        [last] = client(server).chat([asking(schema=SCHEMA, max_tokens=50, seed=4)])
    assert [(sent["max_tokens"], sent["seed"]) for sent in server.requests] == [(50, 4), (4096, 5), (4096, 6)]
    assert last.completion_tokens == 9


def test_a_refused_schema_moves_into_the_prompt_for_good():
    with mock_openai(lambda body: error(400) if "response_format" in body else "{}") as server:
        model = client(server)
        assert [model.chat([asking(schema=SCHEMA)])[0].text for _ in range(2)] == ["{}", "{}"]
    assert ["response_format" in sent for sent in server.requests] == [True, False, False]
    assert '"properties"' in server.requests[-1]["messages"][-1]["content"]


def test_a_request_that_is_refused_for_another_reason_does_not_turn_schemas_off():
    with mock_openai([error(400), error(400), "{}"]) as server:
        model = client(server)
        assert isinstance(model.chat([asking(schema=SCHEMA)])[0], ModelUnavailable)
        model.chat([asking(schema=SCHEMA)])
    assert server.requests[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_tools_go_out_and_calls_come_back():
    tool = {"name": "go", "description": "", "parameters": SCHEMA}
    with mock_openai([tool_call("go", {"a": "left"})]) as server:
        [reply] = client(server).chat([asking(tools=[tool])])
    assert reply.tool_calls == (ToolCall("go", {"a": "left"}),)
    assert server.requests[0]["tools"] == [{"type": "function", "function": tool}]


def test_check_finds_a_wrong_key_or_model_and_never_repeats_the_key(monkeypatch):
    with mock_openai(key="right") as server:
        monkeypatch.setenv("TEACHER_KEY", "wrong-key")
        with pytest.raises(InputError, match="TEACHER_KEY was refused") as refusal:
            client(server, api_key_env="TEACHER_KEY").check()
        failure = client(server, api_key_env="TEACHER_KEY").chat([asking()])[0]
        assert "wrong-key" not in f"{refusal.value}{failure}"
        monkeypatch.setenv("TEACHER_KEY", "right")
        client(server, api_key_env="TEACHER_KEY").check()
        with pytest.raises(InputError, match="nearest known one is mock"):
            client(server, api_key_env="TEACHER_KEY", model="muck").check()


@pytest.mark.parametrize(
    "settings",
    [{"api_key_env": "sk-hunter2"}, {"base_url": "http://a:hunter2@localhost/v1"}, {"api_key": "hunter2"}],
)
def test_a_key_typed_into_the_config_is_refused_and_not_repeated(settings):
    with pytest.raises(InputError) as refusal:
        validate(ChatConfig, settings, "config")
    assert "hunter2" not in str(refusal.value)


def test_a_reply_is_recorded_while_another_is_still_awaited(tmp_path):
    path = tmp_path / "replies.jsonl"

    def answer(body):
        deadline = time.monotonic() + 20
        while body["messages"][0]["content"] == "slow" and not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return f"recorded: {path.exists()}"

    with mock_openai(answer) as server:
        chat = RecordedChat(OpenAIChat(ChatConfig(model=server.model, base_url=server.base_url)), path)
        replies = chat.chat([ChatRequest([{"role": "user", "content": text}]) for text in ("quick", "slow")])
    assert [reply.text for reply in replies] == ["recorded: False", "recorded: True"]
    assert len(path.read_text().splitlines()) == 2
