"""Putting the figures, the data and the script into one file."""

import base64
import hashlib
import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import jinja2
from slugify import slugify

from skillforge.core.errors import InputError
from skillforge.core.files import write_text
from skillforge.records.report.figures import Chart, learning_curves, run_charts
from skillforge.records.report.history import read_histories
from skillforge.records.statistics import library_counts, obsolescence


def write_report(paths: Iterable[Path], destination: Path) -> Path:
    """`destination` is an .html file, or a folder to put report.html in. Returns the file."""
    if destination.is_dir() or not destination.suffix:
        destination /= "report.html"
    histories = read_histories(paths)
    if destination.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{destination}: a report's name ends in .html.")
    assets = files(__package__)
    script, style, template = (
        (assets / name).read_text(encoding="utf-8") for name in ("report.js", "report.css", "report.html")
    )
    data = json.dumps([history.browser_data() for history in histories], separators=(",", ":"))
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["number"] = lambda value, form=".2f": "–" if value is None else format(value, form)
    pages.filters["source"] = lambda chart: f"data:image/svg+xml;base64,{_base64(chart.render('svg'))}"
    pages.globals.update(run_charts=run_charts, library_counts=library_counts, obsolescence=obsolescence)
    page = pages.from_string(template).render(
        runs=histories,
        curves=list(learning_curves(histories)),
        # With no `<` in it, no text can end the script element that holds the data.
        data=data.replace("<", "\\u003c"),
        style=style,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    write_text(destination, page)
    return destination


def save_figures(paths: Iterable[Path], folder: Path, kind: str = "svg") -> list[Path]:
    """With several runs, the figures about one run start with its number and name."""
    histories = read_histories(paths)
    charts: dict[str, Chart] = {chart.name: chart for chart in learning_curves(histories)}
    for number, history in enumerate(histories, start=1):
        prefix = f"{number}-{slugify(history.name, max_length=80)}-" if len(histories) > 1 else ""
        charts |= {prefix + chart.name: chart for chart in run_charts(history)}
    folder.mkdir(parents=True, exist_ok=True)
    saved = {folder / f"{name}.{kind}": chart for name, chart in charts.items()}
    for path, chart in saved.items():
        path.write_bytes(chart.render(kind))
    return list(saved)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
