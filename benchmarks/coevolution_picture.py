"""The picture of `skillforge bench coevolution`: success with no skills, and the library's states."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.coevolution import mean_curve, success
from benchmarks.figures import Row
from skillforge.core.errors import InputError

STATES = {"trial": "#e0b040", "active": "#9cc3e4", "stable": "#1f6fb2", "learned": "#3a9a5c"}


def draw(curves: dict[str, list[list[Row]]], path: Path) -> None:
    ours = "written" if "written" in curves and "ours" not in curves else "ours"
    lines = {ours: ("SkillForge", "#1f6fb2"), "grpo": ("Plain GRPO", "#777777")}
    if missing := {"untrained", *lines} - curves.keys():
        raise InputError(f"picture needs the method {min(missing)}.")
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, (label, colour) in lines.items():
        curve = mean_curve(curves["untrained"]) | mean_curve(curves[name])
        left.plot(list(curve), [100 * share for share in curve.values()], "o-", color=colour, label=label)
        for points in curves[name]:
            left.plot(points[-1]["episodes"], 100 * success(points[-1]["bare"]), "_", color=colour)
    aided = 100 * success(curves["untrained"][0][-1]["aided"])
    left.axhline(aided, color="black", linestyle=":", label="Untrained, reading the right skills")
    left.set(title="Success with no skills in the prompt, %")

    steps = list(zip(*curves[ours], strict=True))
    counts = {key: [fmean(p["library"][key] for p in same) for same in steps] for key in (*STATES, "retired")}
    counts["retired"] = [gone - kept for gone, kept in zip(counts["retired"], counts["learned"], strict=True)]
    shown = [key for key in counts if any(counts[key])]
    episodes, colours = [same[0]["episodes"] for same in steps], [STATES.get(k, "#cccccc") for k in shown]
    right.stackplot(episodes, *map(counts.get, shown), labels=shown, colors=colours, step="post")
    right.set(title="Skills by state")
    for axes, place in ((left, "lower right"), (right, "upper left")):
        axes.set(xlabel="Training episodes")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc=place, fontsize="small")
    figure.savefig(path, dpi=110)
