"""`skillforge bench everything`: each command and public function, on an input and on ten times as much.

Each runs in a new process. Its floor is Python's start with the libraries that the job cannot do without,
one parse of the JSON that it reads, and the provider's latency with `AT_ONCE` requests in flight.
"""

import argparse
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx2
from pydantic import NonNegativeFloat, PositiveInt

from benchmarks import help_desk
from benchmarks.figures import Row, print_rows
from benchmarks.loopback import serving
from skillforge.core.config import Section, load_config, unknown
from skillforge.core.errors import InputError, RunStopped

AT_ONCE = 64
_ROOT = Path(__file__).resolve().parents[1]
_ROWS = "env.name=dataset env.path=rows.jsonl"
_TEACHER = "teacher.base_url={url} teacher.model=teacher"
_API = f"{_ROWS} api.base_url={{url}} api.model=player wandb.mode=disabled"
_TINY = f"{_ROWS} model.name=tiny rollout.max_reply_tokens=8 wandb.mode=disabled forge.enabled=false"
_ENCODER = "embedder=sentence-transformers/all-MiniLM-L6-v2"
_MEMORY = "--data histories.json --run memory"
_SAVE_A_TINY_MODEL = ">import skillforge.bench.random_model as r; r.save_random_model(Path('tiny'))"
_CALLS = "import skillforge as s; from benchmarks.help_desk import *; "


@dataclass(frozen=True)
class Job:
    line: str
    """A command's words or, after `>`, Python. `{n}` is `size`, or ten times that."""
    size: int
    unit: str
    after: str = ""
    """The job whose output it reads."""
    reads: str = ""
    imports: str = "json"
    chained: bool = False
    """Whether an episode's requests wait for each other."""
    asks: str = ""
    """For a server: the route that `size` clients ask for at once."""


JOBS = {
    "init": Job("init project", 0, ""),
    "check": Job("check dataset env.path=rows.jsonl", 300, "rows", reads="rows.jsonl"),
    "play": Job("play dataset env.path=rows.jsonl", 300, "rows", reads="rows.jsonl"),
    "forge": Job(f"forge {_API} {_TEACHER} forge.budget={{n}} output_dir=forged", 100, "episodes"),
    "eval": Job(f"eval {_API} --split train --tasks {{n}} --out scored", 100, "episodes"),
    "eval, long chats": Job(
        "eval env.name=benchmarks.help_desk:LongResults env.turns={n} api.base_url={url} api.model=reader",
        *(5, "turns of 100 KB"),
        chained=True,
    ),
    "ablate": Job(
        f"ablate {_API} {_TEACHER} forge.budget={{n}} --frozen --variants full --seeds 1 --out ablated",
        *(40, "episodes"),
    ),
    "audit": Job(
        "audit folder --tasks evals --agent 'sh -c \"cat .agents/skills/*/* > reply.txt\" {{prompt}}' "
        "--budget {n} --out audited",
        *(20, "runs at most"),
    ),
    "distill": Job(
        f"distill forged {_TEACHER} --trust --out new.json", 100, "episodes", "forge", "forged/**/*.jsonl"
    ),
    "report": Job("report forged --out report.html", 100, "episodes", "forge", "forged/**/*.jsonl"),
    "view": Job("view forged --port 0", 1, "clients", "forge", asks="/"),
    "compare": Job("compare scored scored", 100, "episodes", "eval", "scored/**/*.jsonl"),
    "export --out": Job("export forged --out tables", 100, "episodes", "forge", "forged/**/*.jsonl"),
    "export --skills": Job("export audited --skills proven --unproven", 20, "runs at most", "audit"),
    "skills list": Job("skills list skills.json", 50, "skills", reads="skills.json"),
    "skills export": Job("skills export skills.json folders", 50, "skills", reads="skills.json"),
    "skills import": Job("skills import skills.json --store store", 50, "skills", reads="skills.json"),
    "serve --run": Job(
        "serve --run forged --port 0 --trust", 20, "clients", "forge", asks="/v1/chat/completions"
    ),
    "learn": Job(
        "learn chats.jsonl --store learned upstream.base_url={url} upstream.model=reader", 10, "chats"
    ),
    "optimize()": Job(
        ">s.optimize(agent('{url}'), rows(3 * {n}, {seed}), grade, "
        "teacher=asking('{url}', 'teacher'), budget={n})",
        *(100, "episodes"),
        imports="openai",
    ),
    "evaluate()": Job(">s.evaluate(agent('{url}'), rows({n}), grade)", 100, "episodes", imports="openai"),
    "load_skills()": Job(
        ">k = s.load_skills('skills.json'); [k.prompt(row['question']) for row in rows({n})]",
        *(50, "skills and prompts"),
        reads="skills.json",
    ),
    "load_agent()": Job(
        ">a = s.load_agent('forged', trust=True); [a.skills(row['question']) for row in rows({n})]",
        *(50, "prompts", "forge"),
    ),
    "train": Job(
        f"train {_TINY} grpo.steps={{n}} eval.tasks=8 output_dir=trained", 2, "steps", imports="peft"
    ),
    "export --model": Job("export trained --model agent", 2, "steps", "train", imports="peft"),
    "memory evolve": Job(
        f"memory evolve {_MEMORY} {_ENCODER} budget=2 rerank_depths=[] wandb.mode=disabled",
        *(50, "turns"),
        imports="torch",
    ),
    "memory eval": Job(f"memory eval {_MEMORY}", 50, "turns", "memory evolve", imports="torch"),
    "memory ask": Job(
        f"memory ask Who? --conversation 0 {_MEMORY}", 10, "turns", "memory evolve", imports="torch"
    ),
}


class EverythingBench(Section):
    only: list[str] = list(JOBS)
    """A job's inputs are made first, by the job that it comes after."""
    scales: list[PositiveInt] = [1, 10]
    latency: NonNegativeFloat = 1.0
    seed: int = 0


def run(args: argparse.Namespace) -> list[Row]:
    bench, served = load_config(EverythingBench, None, args.settings), list[tuple[float, float]]()
    if strangers := [name for name in bench.only if name not in JOBS]:
        raise InputError(unknown("job", strangers[0], JOBS))
    wanted, rows = {*bench.only, *(JOBS[name].after for name in bench.only)}, []
    for scale in bench.scales:
        with (
            tempfile.TemporaryDirectory() as scratch,
            serving(help_desk.provider(bench.latency, served)) as url,
        ):
            help_desk.write_inputs(folder := Path(scratch), scale, bench.seed)
            if "train" in wanted:
                # Not in this process, since a child's peak memory starts from its parent's.
                _measure(_SAVE_A_TINY_MODEL, folder)
            for name, job in ((name, job) for name, job in JOBS.items() if name in wanted):
                served.clear()
                size = job.size * scale
                figures = _measure(
                    job.line.format(n=size, url=f"{url}/v1", seed=bench.seed), folder, job.asks, size
                )
                rounds = size if job.chained else math.ceil(len(served) / AT_ONCE)
                floor = (
                    _start_seconds(job.imports) + _parse_seconds(folder, job.reads) + rounds * bench.latency
                )
                rows.append(
                    {"job": name, "size": f"{size} {job.unit}", "floor": floor, **figures, **_load(served)}
                )
                print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    print_rows(rows := sorted(rows, key=lambda row: list(JOBS).index(row["job"])))
    return rows


def _measure(line: str, folder: Path, route: str = "", clients: int = 0) -> Row:
    words = ["-c", _CALLS + line[1:]] if line.startswith(">") else ["-m", "skillforge", *shlex.split(line)]
    environment = os.environ | {"PYTHONPATH": str(_ROOT), "SKILLFORGE_CACHE": str(folder / "cache")}
    started, said = time.perf_counter(), ""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [sys.executable, *words], cwd=folder, env=environment, text=True, **pipes
    ) as process:  # type: ignore[call-overload]
        for text in process.stdout:
            said += text
            if route and (address := re.search(r"http://127\.0\.0\.1:\d+", text)):
                try:
                    _ask(address[0] + route, clients)
                finally:
                    os.kill(process.pid, signal.SIGINT)
                    route = ""
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 130):
        raise RunStopped(f"{line} failed: {said[-1500:]}")
    seconds, busy = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return {"seconds": seconds, "cpu_seconds": busy, "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def _ask(url: str, clients: int) -> None:
    def one(row: dict[str, str]) -> None:
        body = {"model": "policy", "messages": [{"role": "user", "content": row["question"]}]}
        (client.post(url, json=body) if "chat" in url else client.get(url)).raise_for_status()

    limits = httpx2.Limits(max_connections=None)
    with (
        httpx2.Client(timeout=600, limits=limits, trust_env=False) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        list(pool.map(one, help_desk.rows(clients)))


def _load(served: list[tuple[float, float]]) -> Row:
    """`in_flight` is the mean over the time in which the provider had any request."""
    waited, reached = 0.0, 0.0
    for start, end in sorted(served):
        waited, reached = waited + max(end - max(start, reached), 0), max(reached, end)
    return {"requests": len(served), "in_flight": sum(end - start for start, end in served) / (waited or 1)}


@cache
def _start_seconds(module: str) -> float:
    """Of the processor, so that a busy machine does not raise the floor."""
    before = sum(os.times()[2:4])
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    return sum(os.times()[2:4]) - before


def _parse_seconds(folder: Path, pattern: str) -> float:
    started = time.process_time()
    for file in folder.glob(pattern) if pattern else ():
        for line in file.read_text().splitlines():
            with suppress(ValueError):
                json.loads(line)
    return time.process_time() - started
