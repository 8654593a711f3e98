"""`skillforge bench view`: how fast a large made-up run is written and opened, and the server's memory."""

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from pydantic import PositiveInt

from skillforge.core.config import Section, load_config
from skillforge.core.errors import InputError, SkillForgeError
from skillforge.core.types import Episode, Task, Turn
from skillforge.forge import Forge, ForgeConfig
from skillforge.records.folder import RunFolder, open_run
from skillforge.records.furnace import export_runs
from skillforge.records.log import RunLog
from skillforge.records.wandb_sink import WandbConfig
from skillforge.skills.library import Library
from skillforge.skills.skill import Skill
from skillforge.viewer import write_report

GROUP_SIZE, SKILLS, HISTORY = 8, 85, 2
REPEATS, EPISODES_OPENED = 3, 10
_PAINTED = """async (selector) => {
    while (!document.querySelector(selector)) {
        if (performance.now() > 600e3) throw new Error(`${selector} never came`);
        await new Promise((done) => setTimeout(done, 10));
    }
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
}"""
_FIRST_PAGE = ("#results table", "figure[data-name=success] .scatterlayer path")


class ViewBench(Section):
    steps: PositiveInt = 200
    groups: PositiveInt = 16
    """Of 8 episodes each, in a step."""
    turns: PositiveInt = 30
    run: Path | None = None
    """Where to keep the made-up run. A run that is there already is measured as it is."""


def run(args: argparse.Namespace) -> dict[str, float]:
    bench = load_config(ViewBench, None, args.settings)
    try:
        from playwright.sync_api import sync_playwright
    except ModuleNotFoundError:
        raise InputError("playwright is missing. Run: pip install playwright") from None
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-headless-shell")):
        raise InputError("This benchmark needs the program chromium on the PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        path = bench.run or Path(scratch, "run")
        figures = {} if path.exists() else write_made_up_run(path, bench)
        figures["episodes_mb"] = sum(file.stat().st_size for file in path.glob("episodes/*")) / 1e6
        for name, write in (("export", export_runs), ("report", write_report)):
            started = time.process_time()
            write([path], Path(scratch, name))
            figures[f"{name}_cpu_s"] = time.process_time() - started
        report = Path(scratch, "report", "report.html")
        figures["report_mb"] = report.stat().st_size / 1e6
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            opened = [_open(browser, report.as_uri(), *_FIRST_PAGE) for _ in range(REPEATS)]
            figures["report_page_s"], figures["report_chart_s"] = map(
                statistics.median, zip(*opened, strict=True)
            )
            figures |= _measure_server(browser, path)
    for name, value in figures.items():
        print(f"{name:<24}{value:>10.2f}")
    return figures


def _measure_server(browser: Any, path: Path) -> dict[str, float]:
    """Each first page is asked of a new server, the moment that it prints its address."""
    ids = [outcome.episode for outcome in open_run(path).outcomes()]
    command = [sys.executable, "-m", "skillforge", "view", str(path), "--port", "0"]
    starts, firsts, figures = [], [], {}
    for repeat in range(1, REPEATS + 1):
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                said = server.stdout.readline().split() if server.stdout else []
                if not said:
                    raise SkillForgeError("`skillforge view` did not start.")
                address = said[-1]
                starts.append(time.perf_counter() - started)
                firsts.append(_open(browser, address, *_FIRST_PAGE))
                if repeat == 1:
                    early = _open(browser, f"{address}#/episodes?q=absent-words", ".empty")[0]
                if repeat < REPEATS:
                    continue
                sample = random.Random(0).sample(ids, min(EPISODES_OPENED, len(ids)))
                opened = [_open(browser, f"{address}#/episode?id={id}", ".turn")[0] for id in sample]
                figures = {
                    "episode_s": statistics.median(opened),
                    "slowest_episode_s": max(opened),
                    "episode_list_s": _open(browser, f"{address}#/episodes", "tbody .task")[0],
                }
                # Until the server falls idle, it is making its filters.
                process = psutil.Process(server.pid)
                while process.cpu_percent(1) > 2:
                    pass
                figures |= {"server_ready_cpu_s": sum(process.cpu_times()[:2])}
                figures |= _searches(browser, address, path) | {"server_mb": process.memory_info().rss / 1e6}
            finally:
                server.terminate()
    pages, charts = zip(*firsts, strict=True)
    first = {"first_page_s": statistics.median(pages), "first_chart_s": statistics.median(charts)}
    first["search_at_start_s"] = early
    return {"server_start_s": statistics.median(starts)} | first | figures


def _searches(browser: Any, address: str, path: Path) -> dict[str, float]:
    """In a list that is open, from the phrase to the painted answer. Only the last finds anything."""
    run = open_run(path)
    task = run.episode(deque(run.outcomes(), maxlen=1)[0]).task.text.split()
    phrases = {"word": "zebra", "words": " ".join(task[::-3]), "last_task": " ".join(task[:4])}
    page, figures = browser.new_page(), {}
    page.goto(f"{address}#/episodes")
    page.evaluate(_PAINTED, "tbody .task")
    for name, phrase in phrases.items():
        started = time.perf_counter()
        page.evaluate("(q) => change({ q })", phrase)
        page.evaluate(_PAINTED, "main:not([aria-busy]) #found")
        figures[f"search_{name}_s"] = time.perf_counter() - started
    page.close()
    return figures


def _open(browser: Any, address: str, *selectors: str) -> list[float]:
    """The seconds until each is painted, in a new tab with an empty cache."""
    page, seconds = browser.new_page(), []
    started = time.perf_counter()
    page.goto(address, wait_until="commit")
    for selector in selectors:
        page.evaluate(_PAINTED, selector)
        seconds.append(time.perf_counter() - started)
    page.close()
    return seconds


def write_made_up_run(path: Path, bench: ViewBench) -> dict[str, float]:
    """The real forge and log, on random text of about ALFWorld's lengths."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucm", k=rng.randint(2, 9))) for _ in range(400)]

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length))

    library = Library(Skill(f"s{number}", text(3), text(30)) for number in range(SKILLS))
    worth = {skill.id: rng.gauss(0, 0.08) for skill in library}
    forge = Forge(library, ForgeConfig(), top_k=6)
    instructions, seen, thoughts = text(150), *([text(n) for _ in range(2000)] for n in (100, 40))

    def play(episode: Episode) -> Episode:
        shown = [f"- {library[id].name}: {library[id].principle}" for id in episode.skills]
        opening = "\n".join([instructions, *shown, f"Task: {episode.task.text}"])
        success = rng.random() < 0.3 + 0.5 * episode.step / bench.steps + sum(
            map(worth.__getitem__, episode.skills)
        )
        turns: list[Turn] = []
        for _ in range(bench.turns):
            observation, thought, action = rng.choice(seen), rng.choice(thoughts), text(3)
            history = "".join(f"\nObservation: {t.observation}\nAction: {t.action}" for t in turns[-HISTORY:])
            reply = f"<think>{thought}</think><action>{action}</action>"
            prompt = f"{opening}{history}\nObservation: {observation}"
            turns.append(
                Turn(observation, action, reply, reasoning=thought, prompt=prompt, advantage=success - 0.5)
            )
        return replace(episode, success=success, score=float(success), turns=tuple(turns))

    seconds, prompt_chars = 0.0, 0
    with RunFolder.claim(path, resume=False) as folder:
        settings = {"forge": forge.config.model_dump(mode="json"), "grpo": {"steps": bench.steps}}
        folder.write_config({"env": {"name": "made-up"}} | settings)
        with RunLog(folder, WandbConfig(mode="disabled")) as log:
            log.events(forge.seeded())
            log.snapshot("pre_retirement", 0, forge.snapshot())
            for step in range(1, bench.steps + 1):
                episodes = []
                for group in range(bench.groups):
                    task = Task(f"task-{step}-{group}", text(12), f"type {group % 6}")
                    for index, given in enumerate(forge.assign(task, GROUP_SIZE, step=step, group=group)):
                        planned = Episode(task, False, given.ids, step=step, group=group, index=index)
                        episodes.append(play(replace(planned, arm=given.arm, withheld=given.withheld)))
                prompt_chars += sum(len(str(t.prompt)) for episode in episodes for t in episode.turns)
                started = time.process_time()
                log.episodes(episodes)
                seconds += time.process_time() - started
                forge.record(episodes)
                success = statistics.fmean(episode.success for episode in episodes)
                noise = {key: rng.random() for key in ("loss", "kl", "entropy", "grad_norm", "time/step")}
                log.metrics("rl", step, {"success": success, "reward": success} | noise)
                if forge.due(step):
                    log.events(forge.cycle(step))
                    log.snapshot("rl", step, forge.snapshot())
        folder.finish({})
    return {"write_step_cpu_s": seconds / bench.steps, "prompts_mb": prompt_chars / 1e6}
