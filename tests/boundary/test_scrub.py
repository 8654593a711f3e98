import base64
import json
import random
import string
import subprocess
import sys
import uuid
from dataclasses import replace
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skillforge.core import boundary
from skillforge.core.boundary import HIDDEN, find_secret, outgoing, remember, scrub, shown_settings
from skillforge.core.config import flat_keys
from skillforge.core.types import Turn
from skillforge.evaluation.compare import Settings, differences
from skillforge.forge.transcripts import transcribe
from skillforge.records.folder import open_run
from skillforge.run.config import RunConfig
from skillforge.viewer.site import Site, to_json
from tests.support.data import ROOT
from tests.support.recorded_run import episode, logging_to

# Put together here, so that no scanner takes this file for a leak.
KEY = "Zq7w3Kp9" + "m2Xc8Rt5" + "b6Nh4Jd1"
HEX = random.Random(0).randbytes(16).hex()
secrets = st.text(string.printable.strip() + "é", min_size=10, max_size=40).filter(lambda s: len(set(s)) > 6)


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(boundary, "_remembered", frozenset())


@pytest.mark.parametrize("layers", [0, 1, 2])
@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("it is\n%s", "dapi" + HEX),
        ("it is %s", base64.b64encode(f"use dapi{HEX} here".encode()).decode()),
        ("é 我\n%s", "sk-proj-" + KEY),
        ("Incorrect API key provided: %s.", KEY),
        ("invalid token %s", KEY),
        ("api-key: %s", HEX),
        ("Ocp-Apim-Subscription-Key: %s", HEX),
        ("Authorization: Bearer %s", KEY),
        ("Cookie: sid=%s; theme=dark", "abcdefghij"),
        ("redis://:%s@cache:6379", "swordfish"),
        ("https://a.test/x?sig=%s&b=1", KEY),
        ("mysql --password %s db", "hunter22"),
        ("DB_PASS=%s", "swordfish"),
        ('{"password": "%s"}', "swordfish"),
        ("-----BEGIN OPENSSH PRIVATE" + " KEY-----\n%s\n", KEY),
    ],
)
def test_a_secret_that_the_run_does_not_know_goes_and_json_stays_json(form, secret, layers):
    text = form % secret
    for _ in range(layers):
        text = json.dumps([text])
    assert find_secret(text) and secret not in find_secret(text)
    cleaned = scrub(text)
    assert secret[-6:] not in cleaned and scrub(cleaned) == cleaned
    for _ in range(layers):
        [cleaned] = json.loads(cleaned)


@pytest.mark.parametrize(
    "text",
    [
        f"commit {HEX}{HEX[:8]}, cache key: {HEX}, id call_{KEY}, order {uuid.UUID(HEX)}",
        "To reset a password: ask for the user's id. The token is required. Sort key: created_at.",
        "Send `Authorization: Bearer $TOKEN`, api_key=os.environ['KEY'] or password=<yours>.",
        "postgres://user:${PASSWORD}@host/db, max_token: 4096, a risk-assessment-2024a1b task-a1b2c3d4e5f6.",
        "Mail ann@example.org or call (212) 555-0147 about /usr/bin/env and /api/v1/users.",
        "qpdf --password=secret123 --decrypt in.pdf out.pdf",
        "Basic understanding of it. password = form.password, and PASSWORD=YOUR_PASSWORD_HERE.",
    ],
)
def test_ordinary_text_stays(text):
    assert outgoing(text) == text


def test_the_manual_and_the_shipped_skills_stay():
    files = [
        *(ROOT / "docs").rglob("*.md"),
        *(ROOT / "envs").rglob("*.json"),
        *(ROOT / "configs").rglob("*.*"),
    ]
    assert [file.name for file in files if find_secret(file.read_bytes())] == []


@given(secrets, st.binary(max_size=5))
def test_a_known_secret_goes_in_each_spelling(secret, before):
    boundary._remembered = frozenset()
    remember({"env": {"db_pass": secret}})
    for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1], repr(secret)[1:-1]):
        assert scrub(f"a {spelling} b") == "a [secret] b"
    packed = scrub(base64.b64encode(before + secret.encode() + b"...").decode())
    assert "[secret]" in packed and len(packed) <= 24


def test_only_what_may_be_a_secret_is_taken_from_settings_and_variables(monkeypatch):
    variables = {"SHOP_TOKEN": "plainwords", "GIT_AUTHOR_NAME": "Annabelle", "PGPASSWORD": "postgres"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    plain = {"mode": "customer_support", "model": "gpt-4o-mini-2024-07-18", "answer_key": "solution"}
    remember({"env": plain | {"name": "my.py:Env", "tenant": KEY, "run": ["db", "--password", "swordfish"]}})
    kept = " ".join([*plain.values(), "Annabelle postgres"])
    assert scrub(f"{kept} plainwords swordfish {KEY[:21]}...") == f"{kept} [secret] [secret] [secret]..."
    assert scrub({"password": "hunter22", "key": "colour"}) == {"password": "[secret]", "key": "colour"}


@given(st.from_regex(r"[a-z_]{1,12}", fullmatch=True).filter("name".__ne__), st.integers(0, 6))
def test_free_text_is_hidden_under_any_key(key, shape):
    word = "plainword"
    values = [word, [word], {"a": word}, [{"a": [word]}], f"x --y {word}", f"ftp://{word}@h/{word}?{word}"]
    value = [*values, f"https://u:a/{word}@h"][shape]
    sections = {"env": {"name": "my.py:Env", key: value}, "api": {"extra_body": {"x": {key: value}}}}
    assert word not in str(shown_settings(sections | {"shift": {"env": {key: value}}}))


def test_our_own_settings_and_figures_are_shown():
    defaults = RunConfig().model_dump(mode="json")
    assert shown_settings(defaults) == defaults
    env = {"name": "dataset", "path": "/srv/ann/rows.csv", "size": "4", "pin": 4821, "ids": {KEY: 1}}
    api = {"base_url": f"https://gw.test/v1/{HEX}/openai", "extra_body": {"reasoning_effort": "low"}}
    assert dict(flat_keys(shown_settings({"env": env, "api": api}))) == {
        "env.name": "dataset",
        "env.path": "rows.csv",
        "env.size": "4",
        "env.pin": HIDDEN,
        f"env.ids.{HIDDEN}": 1,
        "api.base_url": "https://gw.test/v1/…/openai",
        "api.extra_body.reasoning_effort": "low",
    }
    assert outgoing("See /srv/ann/x.py and /home/bo/y.") == "See …/x.py and …/y."


def test_hidden_settings_are_known_to_differ():
    a, b = (Settings({"env": {"same": "x", "word": end, "ids": {KEY + end: 1}}}) for end in "ab")
    assert differences([a, b]) == {"env.word": [HIDDEN, HIDDEN], f"env.ids.{HIDDEN}": [1, 1]}


def test_a_run_that_stored_its_secrets_shows_none_and_search_cannot_spell_them(tmp_path, monkeypatch):
    played = replace(episode(1), turns=(Turn(f"it is {KEY}", "go", prompt=f"and dapi{HEX}"),))
    with monkeypatch.context() as patch:
        patch.setattr(boundary._Memo, "__missing__", lambda _, text: text)
        with logging_to(tmp_path, env={"tenant": KEY}) as log:
            log.episodes([played])
    assert [each.turns for each in open_run(tmp_path).episodes()] == [played.turns]
    boundary._remembered = frozenset()
    site, query = Site([tmp_path]), {"run": tmp_path.name, "id": played.id, "ids": played.id, "limit": "9"}
    assert to_json(site.answer("episode", query)).count("[secret]") == 2
    assert [len(site.answer("search", query | {"q": q})["found"]) for q in ("it is", f"it is {KEY[:2]}")] == [
        1,
        0,
    ]


@given(st.integers(0, 200))
def test_cutting_a_transcript_leaves_no_part_of_a_secret(before):
    remember({"env": {"tenant": KEY}})
    text = f"{'a' * before} {KEY} {'b' * 200}"
    assert KEY[:3] not in transcribe(replace(episode(1), turns=(Turn(text, "go"),), feedback=text), 400).text


def test_logs_and_a_crashs_traceback_are_scrubbed(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "plainwords")
    script = """
import logging, os
from skillforge.cli import main, report
def run(args):
    logging.getLogger("other").error("logged %s", os.environ["SHOP_TOKEN"])
    raise KeyError(os.environ["SHOP_TOKEN"])
report.run = run
main.main(["report", "run"])
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "logged [secret]" in said and "KeyError: '[secret]'" in said and "plainwords" not in said
