"""The time that `skillforge serve` adds before the first byte, with 1,000 skills and the real embedder.

From the repository's root: python -m benchmarks.proxy_latency
Each question goes to a mock upstream directly and through the proxy, in turn.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import httpx
import psutil

from skillforge.assistant.store import DEFAULT_USER, Store
from skillforge.skills.skill import Skill
from tests.support.assistant import eventually, say, serve_command, tutor
from tests.support.mock_openai import mock_openai

ACTIONS = [
    "write",
    "review",
    "translate",
    "summarise",
    "outline",
    "shorten",
    "explain",
    "grade",
    "plan",
    "illustrate",
]
THINGS = ["email", "report", "poem", "contract", "recipe", "lecture", "speech", "advert", "manual", "invoice"]
TOPICS = [
    "travel",
    "medicine",
    "football",
    "gardening",
    "finance",
    "music",
    "history",
    "cars",
    "cooking",
    "physics",
]
TASKS = [f"{a} a {b} about {c}" for a, b, c in itertools.product(ACTIONS, THINGS, TOPICS)]


def first_byte(client: httpx.Client, base_url: str, question: str) -> tuple[float, bool]:
    body = {"model": "mock", "messages": say(question), "stream": True}
    started = time.perf_counter()
    with client.stream("POST", f"{base_url}/chat/completions", json=body) as response:
        pieces = response.raise_for_status().iter_raw()
        next(pieces)
        seconds = time.perf_counter() - started
        list(pieces)
    return 1000 * seconds, bool(response.headers.get("X-SkillForge-Skills"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--store", help="keeps the skills and their vectors between runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, mock_openai(tutor) as upstream:
        store = Store(args.store or scratch)
        skills = [
            Skill(str(n), task, "Be brief and plain.", f"Asked to {task}") for n, task in enumerate(TASKS)
        ]
        store.import_skills(DEFAULT_USER, skills)
        words = f"upstream.base_url={upstream.base_url}", "upstream.model=mock"
        with serve_command(store.folder, *words) as address, httpx.Client(timeout=120) as client:
            [proxy] = psutil.Process().children()
            for sentences in (0, 10):
                added, injected, busy = [], 0, 0.0
                for number in range(args.requests):
                    padding = " It is for a colleague who is new to the subject." * sentences
                    question = f"Could you {TASKS[number * 7 % 1000]} for me by {time.time():.0f}?{padding}"
                    direct, _ = first_byte(client, upstream.base_url, question)
                    busy -= sum(proxy.cpu_times()[:2])
                    proxied, shown = first_byte(client, f"{address}/v1", question)
                    busy += sum(proxy.cpu_times()[:2])
                    added.append(proxied - direct)
                    injected += shown
                    eventually(lambda: not client.get(f"{address}/api/status").json()["waiting"])
                median, slow = statistics.median(added), statistics.quantiles(added, n=20)[-1]
                cpu = 1000 * busy / args.requests
                print(f"{len(question.split())} words, {injected} of {args.requests} given a skill:")
                print(f"  adds {median:.1f} ms at the median, and {slow:.1f} ms at the 95th percentile")
                print(f"  {cpu:.1f} ms of CPU time on average, with the start of learning")


if __name__ == "__main__":
    main()
