"""`skillforge bench decode`: the engine's tokens a second, beside Ollama's."""

import argparse
import asyncio
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

import httpx2
import psutil
from pydantic import PositiveInt

from skillforge.bench.gpu import free_port
from skillforge.core.config import Section, load_config
from skillforge.core.errors import InputError, RunStopped
from skillforge.core.process import tune_allocator
from skillforge.core.seeding import keyed_rng
from skillforge.engine.local import LocalPolicyEngine
from skillforge.engine.protocol import TokenRequest, generate_all
from skillforge.model.cluster import Cluster
from skillforge.model.config import ModelConfig
from skillforge.model.policy_model import PolicyModel

Rates = tuple[float, float]
"""Tokens for each second of the clock, and of the processor."""


class DecodeBench(Section):
    model: str = ModelConfig().name
    gguf: Path | None = None
    """The same model at the same precision, for Ollama. Without it, the engine is timed alone."""
    precision: Literal["fp32", "bf16"] = "fp32"
    batches: list[PositiveInt] = [8, 64]
    prompt_tokens: PositiveInt = 512
    """One prompt, which all rows share."""
    reply_tokens: PositiveInt = 64
    repeats: PositiveInt = 3
    threads: PositiveInt | None = None


def run(args: argparse.Namespace) -> dict[str, Any]:
    bench, cluster = load_config(DecodeBench, None, args.settings), Cluster()
    if bench.gguf and not (bench.gguf.is_file() and shutil.which("ollama")):
        raise InputError(f"gguf={bench.gguf} needs that file, and ollama on the PATH.")
    threads, longest = cluster.use_threads(bench.threads), bench.prompt_tokens + bench.reply_tokens + 1
    tune_allocator()
    policy = PolicyModel.load(
        ModelConfig(name=bench.model, precision=bench.precision), cluster.device, seed=None
    )
    engine = LocalPolicyEngine(
        policy, rows=max(bench.batches), longest=longest, capacity=None, exact=True, apart=False
    )
    prompt = tuple(
        keyed_rng("decode").choices(range(policy.network.config.vocab_size), k=bench.prompt_tokens)
    )
    results = {}
    for rows in bench.batches:
        with _ollama(bench, bench.gguf, rows, threads) if bench.gguf else nullcontext() as rival:
            contenders = {
                "skillforge": partial(_our_rates, engine, prompt, rows, bench.reply_tokens),
                "ollama": rival,
            }
            runs = [
                {name: rates() for name, rates in contenders.items() if rates} for _ in range(bench.repeats)
            ]
        results[str(rows)] = row = {
            name + suffix: median(run[name][n] for run in runs)
            for name in runs[0]
            for n, suffix in enumerate(("", "_by_cpu_time"))
        }
        print(f"batch {rows:<5}" + "".join(f"  {key} {value:.2f}" for key, value in row.items()))
    return results


def _timed(decode: Callable[[], int], processes: list[psutil.Process]) -> Rates:
    def now() -> tuple[float, float]:
        return time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes)

    before, tokens, after = now(), decode(), now()
    return tokens / (after[0] - before[0]), tokens / max(after[1] - before[1], 0.01)


def _our_rates(source: LocalPolicyEngine, prompt: tuple[int, ...], rows: int, tokens: int) -> Rates:
    engine = source.synced()
    asyncio.run(engine.generate(TokenRequest(prompt, 0, 1)))
    # Each row starts with a token of its own, so that no two share a step.
    requests = [TokenRequest((*prompt, row), row, tokens) for row in range(rows)]
    return _timed(lambda: tokens * len(asyncio.run(generate_all(engine, requests))), [psutil.Process()])


@contextmanager
def _ollama(bench: DecodeBench, gguf: Path, rows: int, threads: int) -> Iterator[Callable[[], Rates]]:
    """A server of our own, with a slot for each row. Every slot has read the prompt before it is timed."""
    program, host = shutil.which("ollama") or "", f"127.0.0.1:{free_port()}"
    options = {"num_thread": threads, "num_ctx": bench.prompt_tokens + bench.reply_tokens + 8}
    # A reply that ended early would leave a smaller batch, and a list of numbers seldom does.
    prompt = " 1" * (bench.prompt_tokens // 2)

    def ask(tokens: int, row: int) -> int:
        own = options | {"num_predict": tokens, "seed": row, "repeat_penalty": 1}
        body = {"model": "timed", "prompt": prompt, "raw": True, "stream": False, "options": own}
        return client.post("/api/generate", json=body).raise_for_status().json().get("eval_count", 0)

    def decode(tokens: int) -> int:
        if not all(counts := list(pool.map(partial(ask, tokens), range(rows)))):
            raise RunStopped(f"Ollama broke off a reply. {gguf} may overflow in its precision.")
        return sum(counts)

    with (
        tempfile.TemporaryDirectory() as home,
        httpx2.Client(base_url=f"http://{host}", timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(rows) as pool,
    ):
        settings = {
            "HOME": home,
            "OLLAMA_HOST": host,
            "OLLAMA_NUM_PARALLEL": str(rows),
            "OLLAMA_NO_CLOUD": "1",
        }
        (recipe := Path(home, "Modelfile")).write_text(f"FROM {gguf.resolve()}")
        server = psutil.Popen(
            [program, "serve"], env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            while not _is_up(client):
                if server.poll() is not None:
                    raise RunStopped("`ollama serve` did not start.")
                time.sleep(0.2)
            subprocess.run(
                [program, "create", "timed", "-f", recipe], env=settings, check=True, capture_output=True
            )
            decode(4)
            yield lambda: _timed(partial(decode, bench.reply_tokens), [server, *server.children()])
        finally:
            for process in (*server.children(), server):
                process.kill()


def _is_up(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/").is_success
    return False
