"""The report's figures. Each is drawn only if the runs have what it shows."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from skillforge.records.report.history import History
from skillforge.records.rows import Snapshot
from skillforge.records.statistics import measured_fitness

STATE_COLOURS = {"stable": "#2a9d78", "active": "#4c84d4", "trial": "#e9b04a", "retired": "#cf5c52"}
INK, GREY = "#222a35", "#98a2b0"
BANDWIDTH = 0.05
MAX_EFFECTS = 16
CURVES = {
    "success": "Training success",
    "validation/success": "Validation success",
    "reward": "Reward",
    "sft/loss": "Cold-start loss",
    "kl": "KL to the reference",
    "entropy": "Entropy",
    "loss": "Loss",
    "invalid_actions": "Invalid actions",
}
_PALETTE = ["#3b73c8", "#e08a2e", "#2a9d78", "#cf5c52", "#8b68c4", "#8a6a4f", "#d473b4", "#5f6b7a"]
_STYLE = {
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.parse_math": False,
    "text.usetex": False,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f4",
    "xtick.color": "#5f6b7a",
    "ytick.color": "#5f6b7a",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.4,
    "legend.columnspacing": 1.0,
    "lines.linewidth": 1.6,
    "svg.fonttype": "none",
    "svg.hashsalt": "skillforge",
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    draw: Callable[[Axes], None]
    caption: str = ""
    size: tuple[float, float] = (5.0, 3.2)

    def render(self, kind: str) -> bytes:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(figsize=self.size, layout="constrained")
            self.draw(figure.subplots())
            image = io.BytesIO()
            figure.savefig(image, format=kind, dpi=300, metadata={"Date": None})
        return image.getvalue()


def learning_curves(histories: Sequence[History]) -> Iterator[Chart]:
    for key, title in CURVES.items():
        lines = {history.name: history.series(key) for history in histories}
        if any(lines.values()):
            draw = partial(_lines, lines, title, share=key.endswith("success"))
            height = 2.5 + 0.17 * (len(lines) // 2)
            yield Chart(key.replace("/", "_"), title, draw, size=(3.7, height))


def run_charts(history: History) -> Iterator[Chart]:
    if history.series("library/created"):
        caption = "Living skills by state, with the retired below zero (the paper's Figure 3)."
        yield Chart("library", "The library over time", partial(_library, history), caption)
    if measured := [snapshot for snapshot in history.snapshots if measured_fitness(snapshot.skills)]:
        caption = "Living skills past warm-up, at up to three moments (the paper's Figure 4)."
        yield Chart("fitness", "Fitness density", partial(_density, history, measured), caption)
    retirements = [event for event in history.events if event.kind == "retired" and event.stage == "rl"]
    if retirements:
        caption = "Skills retired during RL. Delayed obsolescence is " + (
            "a once stable skill that turned harmful, or that the policy learned."
            if history.setup.credit == "lift"
            else "a fall from the upper line to below the lower."
        )
        yield Chart("obsolescence", "How retired skills fell", partial(_falls, history), caption)
    if categories := Counter(filter(None, (event.evidence.failure_category for event in retirements))):
        caption = "Failure categories of the skills retired during RL. They are model-labelled."
        yield Chart("failure_categories", "Why they failed", partial(_categories, categories), caption)
    if any(skill.effect is not None for skill in history.skills):
        caption = "The highest and lowest effects on success, with their intervals, coloured by state."
        yield Chart("effects", "What skills add", partial(_effects, history), caption)
    for name, prefix, title, unit in (
        ("task_types", "validation/success/", "Validation success by task type", "Success"),
        ("time", "time/", "Time by phase", "Seconds"),
    ):
        if lines := {key.removeprefix(prefix): history.series(key) for key in history.keys(prefix)}:
            yield Chart(name, title, partial(_lines, lines, unit, share=unit == "Success"))


def _label(text: str, limit: int = 32) -> str:
    text = "".join(character if character.isprintable() else " " for character in text).lstrip("_")
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _by_step(axes: Axes, quantity: str, legend_columns: int) -> None:
    axes.set(xlabel="Step", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if legend_columns and axes.get_legend_handles_labels()[0]:
        axes.figure.legend(loc="outside upper center", ncols=legend_columns)


def _lines(lines: dict[str, dict[int, float]], quantity: str, axes: Axes, *, share: bool) -> None:
    for place, (name, series) in enumerate(lines.items()):
        if series:
            # By place, so that a run keeps its colour in a figure that another run is missing from.
            lap, colour = divmod(place, len(_PALETTE))
            style: dict[str, Any] = {"color": _PALETTE[colour], "linestyle": ("-", "--", ":")[lap % 3]}
            marker = "o" if len(series) <= 25 else ""
            axes.plot(
                list(series), list(series.values()), marker=marker, ms=3, label=_label(name, 26), **style
            )
    if share:
        axes.set_ylim(-0.02, 1.02)
    columns = 2 if max(map(len, lines)) > 12 else 3
    _by_step(axes, quantity, columns if len(lines) > 1 or quantity not in CURVES.values() else 0)


def _library(history: History, axes: Axes) -> None:
    steps = list(history.series("library/created"))

    def count(name: str) -> list[float]:
        series = history.series(f"library/{name}")
        return [series.get(step, 0) for step in steps]

    living = ("stable", "active", "trial")
    if len(steps) == 1:
        tops = np.cumsum([count(state)[0] for state in living])
        for state, top in zip(living, tops, strict=True):
            axes.bar(steps, -count(state)[0], bottom=top, color=STATE_COLOURS[state], label=state)
        axes.bar(steps, -count("retired")[0], color=STATE_COLOURS["retired"], label="retired")
    else:
        colours = [STATE_COLOURS[state] for state in living]
        axes.stackplot(steps, *map(count, living), labels=living, colors=colours, alpha=0.9)
        retired = np.negative(count("retired"))
        axes.fill_between(steps, retired, color=STATE_COLOURS["retired"], alpha=0.9, lw=0, label="retired")
        axes.margins(x=0)
    axes.plot(steps, count("mutated"), "--", color=INK, label="mutated")
    axes.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{abs(value):.0f}"))
    _by_step(axes, "Skills", 5)


def _density(history: History, measured: Sequence[Snapshot], axes: Axes) -> None:
    grid = np.linspace(0, 1, 201)
    moments = sorted({0, (len(measured) - 1) // 2, len(measured) - 1})
    for place, colour in zip(moments, ("#e08a2e", "#3b73c8", "#2a9d78"), strict=False):
        snapshot = measured[place]
        fitness = np.array(measured_fitness(snapshot.skills))
        # Mirrored at 0 and 1, so that no mass leaks out of the range that fitness can take.
        distances = (grid[:, None] - np.concatenate([fitness, -fitness, 2 - fitness])) / BANDWIDTH
        density = np.exp(-(distances**2) / 2).sum(axis=1) / (len(fitness) * BANDWIDTH * np.sqrt(2 * np.pi))
        when = f"step {snapshot.step}" if snapshot.step else "before RL"
        axes.plot(grid, density, color=colour, label=f"{when} (n = {len(fitness)})")
        axes.fill_between(grid, density, color=colour, alpha=0.15, lw=0)
    for name, value in (("retire", history.setup.retire_below), ("stable", history.setup.stable_from)):
        axes.axvline(value, color=GREY, linestyle="--", lw=1)
        axes.text(value + 0.01, 0.97, name, transform=axes.get_xaxis_transform(), va="top", size=8.5)
    axes.set(xlim=(0, 1), ylim=(0, axes.get_ylim()[1] * 1.08), xlabel="Fitness", ylabel="Density")
    axes.figure.legend(loc="outside upper center", ncols=3)


def _falls(history: History, axes: Axes) -> None:
    labelled = set()
    for event in history.events:
        if event.kind != "retired" or event.stage != "rl":
            continue
        track = {
            step: row.fitness for step, row in history.tracks[event.skill] if row.warm and step <= event.step
        }
        delayed = event.evidence.delayed_obsolescence
        label = "delayed obsolescence" if delayed else "other retirements"
        axes.plot(
            list(track),
            list(track.values()),
            color=STATE_COLOURS["retired"] if delayed else GREY,
            lw=1.6 if delayed else 1,
            zorder=2 + delayed,
            marker="x",
            ms=5,
            markevery=[-1] if track else None,
            label=None if label in labelled else label,
        )
        labelled.add(label)
    for value in (history.setup.retire_below, history.setup.stable_from):
        axes.axhline(value, color=INK, linestyle="--", lw=0.8)
    axes.set_ylim(-0.02, 1.02)
    _by_step(axes, "Fitness", 2)


def _categories(categories: Counter[str], axes: Axes) -> None:
    names, counts = zip(*categories.most_common(12), strict=True)
    bars = axes.barh(range(len(names)), counts, height=0.6, color=STATE_COLOURS["retired"])
    axes.bar_label(bars, [f"{count / categories.total():.0%}" for count in counts], padding=4)
    axes.set_yticks(range(len(names)), [_label(name.replace("_", " ")) for name in names])
    axes.set(xlabel="Retirements", xlim=(0, counts[0] * 1.15), ylim=(max(len(names), 5) - 0.5, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _effects(history: History, axes: Axes) -> None:
    ranked = sorted(((s.effect, s) for s in history.skills if s.effect is not None), key=lambda pair: pair[0])
    if len(ranked) > MAX_EFFECTS:
        ranked = ranked[: MAX_EFFECTS // 2] + ranked[-MAX_EFFECTS // 2 :]
    for place, (effect, skill) in enumerate(ranked):
        ends = np.array([skill.effect_low, skill.effect_high], dtype=float)
        axes.plot(ends, [place, place], color=STATE_COLOURS[skill.state], lw=1.2)
        axes.plot(effect, place, "o", color=STATE_COLOURS[skill.state], ms=4)
    axes.axvline(0, color=INK, lw=0.8)
    axes.set_yticks(
        range(len(ranked)),
        [f"{_label(skill.name, 24)} [{_label(skill.id, 14)}]" for _, skill in ranked],
        size=8,
    )
    axes.set_xlabel("Effect on success")
