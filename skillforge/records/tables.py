"""The five SkillFurnace tables: their columns, and their rows for one run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from skillforge.records.folder import Run

Rows = Iterator[dict[str, Any]]
# A column's type is a `datasets` dtype, a list of one, or a list of objects with such fields.
Columns = dict[str, Any]

TEXT, INTEGER, NUMBER, FLAG = "string", "int64", "float64", "bool"
RUN_COLUMNS: Columns = {"run": TEXT, "seed": INTEGER, "environment": TEXT}
_WHEN = {"stage": TEXT, "step": INTEGER}
_RECORD = {"uses": INTEGER, "successes": INTEGER, "fitness": NUMBER}
_EFFECT = {"effect": NUMBER, "effect_low": NUMBER, "effect_high": NUMBER}
_TURN = {"observation": TEXT, "actions": [TEXT], "reply": TEXT, "action": TEXT}


@dataclass(frozen=True)
class FurnaceTable:
    row_is: str
    columns: Columns
    rows: Callable[[Run], Rows]
    """A row may hold more than the columns; the rest is left out."""


def _sft_trajectories(run: Run) -> Rows:
    for episode in run.sft_episodes():
        yield vars(episode) | {
            "episode": episode.id,
            "task": episode.task.id,
            "task_type": episode.task.type,
            "task_text": episode.task.text,
            "turns": [{name: getattr(turn, name) for name in _TURN} for turn in episode.turns],
            "reward": episode.score,
        }


def _library_snapshots(run: Run) -> Rows:
    for number, snapshot in enumerate(run.snapshots()):
        for skill in snapshot.skills:
            yield vars(skill) | vars(snapshot) | {"snapshot": number, "skill": skill.id}


def _retirement_events(run: Run) -> Rows:
    return (vars(event) | vars(event.evidence) for event in run.events() if event.kind == "retired")


def _mutations(run: Run) -> Rows:
    for event in run.events():
        if event.kind in ("mutated", "added", "mutation_failed"):
            messages = event.evidence.request or []
            yield (vars(event) | vars(event.evidence)) | {
                "child": None if event.kind == "mutation_failed" else event.skill,
                "request": [
                    {key: str(message.get(key)) for key in ("role", "content")} for message in messages
                ],
            }


def _skill_exposures(run: Run) -> Rows:
    for outcome in run.outcomes():
        if outcome.stage != "eval":
            for skill in (*outcome.skills, *outcome.withheld):
                yield vars(outcome) | {"skill": skill, "shown": skill in outcome.skills}


TABLES = {
    "sft_trajectories": FurnaceTable(
        "episode kept for the cold start",
        {"episode": TEXT, "task": TEXT, "task_type": TEXT, "task_text": TEXT, "skills": [TEXT]}
        | {"turns": [_TURN], "final_observation": TEXT, "reward": NUMBER, "success": FLAG, "origin": TEXT},
        _sft_trajectories,
    ),
    "library_snapshots": FurnaceTable(
        "skill and snapshot",
        {"snapshot": INTEGER, **_WHEN, "skill": TEXT, "name": TEXT, "principle": TEXT, "when_to_apply": TEXT}
        | {"scope": [TEXT], "state": TEXT, "generation": INTEGER, "parent": TEXT}
        | {**_RECORD, "warm": FLAG, **_EFFECT},
        _library_snapshots,
    ),
    "retirement_events": FurnaceTable(
        "retirement",
        {**_WHEN, "skill": TEXT, "name": TEXT, "reason": TEXT, "summary": TEXT, **_RECORD, **_EFFECT}
        | {"peak_fitness": NUMBER, "drop": NUMBER, "was_stable": FLAG, "delayed_obsolescence": FLAG}
        | {"failure_category": TEXT, "labelled_by": TEXT},
        _retirement_events,
    ),
    "mutations": FurnaceTable(
        "request to the teacher for a skill",
        {**_WHEN, "kind": TEXT, "parent": TEXT, "child": TEXT, "parent_text": TEXT, "child_text": TEXT}
        | {"request": [{"role": TEXT, "content": TEXT}], "reply": TEXT, "verdict": TEXT, "reason": TEXT}
        | {"teacher": TEXT, "prompt_tokens": INTEGER, "completion_tokens": INTEGER},
        _mutations,
    ),
    "skill_exposures": FurnaceTable(
        "skill and training episode",
        {**_WHEN, "episode": TEXT, "group": INTEGER, "arm": INTEGER, "task": TEXT, "task_type": TEXT}
        | {"skill": TEXT, "shown": FLAG, "success": FLAG},
        _skill_exposures,
    ),
}
