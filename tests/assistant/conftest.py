import httpx
import pytest

from skillforge.assistant import Assistant
from tests.support.assistant import served, settings_for, tutor
from tests.support.mock_openai import mock_openai


@pytest.fixture(autouse=True)
def no_upstream_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def upstream():
    with mock_openai(tutor) as server:
        yield server


@pytest.fixture
def assistant(tmp_path, upstream):
    return Assistant(tmp_path / "store", settings_for(upstream))


@pytest.fixture
def web(assistant):
    with served(assistant) as address, httpx.Client(base_url=address, timeout=60) as client:
        yield client


@pytest.fixture
def keyed(tmp_path, upstream, monkeypatch):
    """An assistant with the users alice and bob, and its address."""
    monkeypatch.setenv("ALICE_KEY", "alice-secret")
    monkeypatch.setenv("BOB_KEY", "bob-secret")
    keys = {"alice": "ALICE_KEY", "bob": "BOB_KEY"}
    assistant = Assistant(tmp_path / "store", settings_for(upstream, keys=keys))
    with served(assistant) as address:
        yield assistant, address
