"""Times the report of a made-up run of 200 steps of 128 episodes: writing it, and opening it in Chromium.

From the repository's root: python -m benchmarks.report
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from skillforge.records.furnace import export_runs
from skillforge.records.report import write_report
from tests.support.recorded_run import write_run

PAINTED = """async () => {
    await Promise.all([...document.images].map((image) => image.decode()));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
}"""


def seconds_to_open(report: Path) -> list[float]:
    timings = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            page = browser.new_page()
            started = time.perf_counter()
            page.goto(report.as_uri())
            page.wait_for_selector("#rows tr")
            page.evaluate(PAINTED)
            timings.append(time.perf_counter() - started)
            page.close()
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30, help="in each episode")
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as scratch:
        shape = {
            "steps": 200,
            "groups": 16,
            "size": 8,
            "every": 10,
            "seeds": 85,
            "turns": turns,
            "lift": True,
        }
        run = write_run(Path(scratch, "run"), observation="You see a mug here. " * 40, **shape)
        for name, write in (("export", export_runs), ("report", write_report)):
            started = time.process_time()
            write([run], Path(scratch, name))
            print(f"writing the {name}: {time.process_time() - started:.1f} s of CPU")
        report = Path(scratch, "report", "report.html")
        timings = seconds_to_open(report)
        print(
            f"opening {report.stat().st_size / 1e6:.1f} MB: median {statistics.median(timings):.2f} s", end=""
        )
        print(f", slowest {max(timings):.2f} s")


if __name__ == "__main__":
    main()
