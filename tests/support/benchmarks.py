"""Small data files for WebShop and Search QA, and a scriptable `/retrieve` server."""

import json
import lzma
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.data import shared


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKILLFORGE_CACHE", str(tmp_path_factory.getbasetemp() / "benchmark-cache"))
        yield


def recorded(name):
    with lzma.open(shared(name), "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def play(environment, task, actions):
    return [environment.reset(task), *map(environment.step, actions)]


def play_baseline(environment, task):
    step = environment.reset(task)
    for _ in range(environment.max_turns):
        if not step.done:
            step = environment.step(environment.baseline(task, step))
    return step


def listing(asin, name, pricing="$12.50", options=None):
    return {
        "asin": asin,
        "name": name,
        "full_description": "Made to last.",
        "small_description": ["Machine wash"],
        "pricing": pricing,
        "customization_options": {k: [{"value": v} for v in values] for k, values in (options or {}).items()},
        "category": "fashion",
        "product_category": "Clothing › Men › Shirts",
        "query": "shirts",
    }


def write_shop(folder, listings, suffix="_1000"):
    wish = {"instruction": "Find me machine wash shirts", "instruction_attributes": ["machine wash"]}
    (folder / f"items_shuffle{suffix}.json").write_text(json.dumps(listings))
    (folder / f"items_ins_v2{suffix}.json").write_text(json.dumps({row["asin"]: wish for row in listings}))
    return folder


PASSAGES = json.dumps({"result": [[{"document": {"id": "1", "contents": '"Lima"\nIn Peru.'}, "score": 1}]]})


@contextmanager
def retrieval_server():
    """Works through `server.script` (a status and body, "hang" or "drop"), and then answers properly."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = server.script.pop(0) if server.script else (200, PASSAGES)
            if reply == "hang":
                closing.wait()
            elif reply != "drop":
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(reply[1].encode())

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.script, server.requests = [], []
    server.url = f"http://127.0.0.1:{server.server_port}/retrieve"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        closing.set()
        server.shutdown()
        server.server_close()
