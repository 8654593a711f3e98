"""The rivals of `skillforge bench forge`. Each gives what it had after each of its steps.

Their text reaches the policy as our skills do. GEPA and ACE run through their own packages, with prompts
that are short enough for a small teacher: to their defaults it replies with essays.
"""

import json
from collections.abc import Callable, Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from benchmarks.forge_player import Player, Point
from skillforge.core.errors import InputError
from skillforge.core.types import Episode, Task
from skillforge.forge.transcripts import transcribe
from skillforge.rollout.tasks import draw, fixed_sample
from skillforge.skills.skill import Skill

BATCH = 8
"""With GEPA's default of 3, a policy that seldom succeeds mostly gives it ties."""
FAILURES_SHOWN = 3
VALIDATION_SHARE = 1 / 25
"""Of the budget. Each candidate that GEPA accepts plays them all, so fewer allow more candidates."""
_TEXT = {"type": "string", "maxLength": 300}

GEPA_PROMPT = """\
The agent also reads these notes before every task:
```
<curr_param>
```
Here are tasks that it failed:

<side_info>
Write the new notes, at most 100 words, within ``` blocks. Keep what helps. Add the exact rule, formula or \
order of calls that each kind of task above needs, a line for each."""
REFLECTOR_PROMPT = """\
Diagnose the agent's failure. Reply in JSON, with a sentence each for correct_approach, which solves this \
task, and key_insight, the exact rule, formula or order of calls for all tasks of its kind. In skill_tags, \
mark the skills that it was shown.

Task: A shop paid $900 for goods and sold them for $1,200. What is its markup?
Agent: 1200 - 900
Feedback: The right answer is 33.33.
{{"correct_approach": "(1200 - 900) / 900 * 100", "key_insight": "Markup = (Price - Cost) / Cost * 100", \
"skill_tags": []}}

{skillbook_excerpt}
Task: {question}
Agent: {prediction}
Feedback: {feedback}"""
MANAGER_PROMPT = """\
Merge the insight into the agent's skillbook. Reply in JSON. ADD it if it is new, UPDATE a skill that it \
corrects, REMOVE a harmful one, or give no operations. A skill is one exact rule, formula or order of calls, \
as in {{"operations": [{{"type": "ADD", "content": "Markup = (Price - Cost) / Cost * 100"}}]}}.

Skillbook:
{skillbook}

Insight: {reflection}"""


def _package(name: str, requirement: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"The method {name} needs its package: pip install {requirement}") from None


def _training(player: Player, count: int) -> list[Task]:
    return draw(player.tasks("train"), 0, count, player.config.seed, "rivals")


def _actions(episode: Episode) -> str:
    turns = [turn for turn in episode.turns if turn.calls] or episode.turns
    return "\n".join(turn.action for turn in turns)


def _feedback(player: Player, episode: Episode) -> str:
    """With the definitions of the tools that it called, as our teacher gets them."""
    tools = transcribe(episode, player.config.forge.failure_chars).tools
    return "\n".join([episode.feedback, *(tools or ())])


def _briefed(player: Player, prompt: str) -> list[dict[str, str]]:
    environment = player.environment
    tools = [f"{t['name']}({', '.join(t['parameters']['properties'])})" for t in environment.tools]
    brief = f"You teach an agent, whose instructions are:\n{environment.instructions}"
    if tools:  # The one wording that we found a small policy to follow.
        brief += f"\nIts tools: {', '.join(tools)}\nWord a procedure as: First call X with A. Then call Y."
    return [{"role": "system", "content": brief}, {"role": "user", "content": prompt}]


def nearest(player: Player) -> list[Point]:
    """Its own successes, as examples. Tasks that it lost are tried again while that brings new ones."""
    tasks, solved, points = _training(player, len(player.tasks("train"))), list[Skill](), []
    while tasks := tasks[: player.budget - player.episodes]:
        show, lost = player.retrieval(solved), []
        for start in range(0, len(tasks), 8 * BATCH):
            for episode in player.play(tasks[start : start + 8 * BATCH], show):
                task = episode.task
                if episode.success:
                    text = f"Solve it as this task was solved.\n{task.text}\n{_actions(episode)}"
                    solved.append(Skill(f"s{len(solved)}", "Example", text, examples=(task.text,)))
                else:
                    lost.append(task)
            points.append(player.point(solved))
        tasks = lost if len(lost) < len(tasks) else []
    return points


def lookup(player: Player) -> list[Point]:
    """Retrieval by examples alone, where feedback names the answer: a skill a task, and no teacher."""
    tasks = _training(player, min(player.budget, len(player.tasks("train"))))
    skills = [
        Skill(f"s{number}", "Answer", f'Answer with exactly "{task.answers[0]}".', examples=(task.text,))
        for number, task in enumerate(tasks)
        if task.answers
    ]
    return [Point(len(tasks), 0, skills)]


def gepa(player: Player) -> list[Point]:
    """It evolves one text, which is shown with every task."""
    package, points = _package("gepa", "gepa"), []
    validation = fixed_sample(player.tasks("validation"), max(BATCH, int(VALIDATION_SHARE * player.budget)))

    def notes(candidate: dict[str, str]) -> tuple[Skill, ...]:
        return (Skill("notes", "Notes", candidate["notes"], tags=("always",)),) if candidate["notes"] else ()

    def evaluate(batch: list[Task], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        episodes = player.play(batch, lambda _: notes(candidate))
        scores = [float(episode.success) for episode in episodes]
        return package.EvaluationBatch(episodes, scores, episodes if capture_traces else None)

    def failures(candidate: dict[str, str], played: Any, components: list[str]) -> Any:
        lost = [episode for episode in played.trajectories if not episode.success][:FAILURES_SHOWN]
        told = [{"Task": e.task.text, "Agent": _actions(e), "Feedback": _feedback(player, e)} for e in lost]
        return {"notes": told}

    def stops(state: Any) -> bool:
        """It is asked before each proposal."""
        scores = state.program_full_scores_val_set
        points.append(player.point(notes(state.program_candidates[scores.index(max(scores))])))
        return not player.can_ask or player.episodes + 2 * BATCH + len(validation) > player.budget

    package.optimize(
        {"notes": ""},
        player.tasks("train"),
        validation,
        SimpleNamespace(evaluate=evaluate, make_reflective_dataset=failures, propose_new_texts=None),
        reflection_lm=lambda prompt: player.ask([_briefed(player, prompt)], 250)[0],
        reflection_prompt_template=GEPA_PROMPT,
        reflection_minibatch_size=BATCH,
        stop_callbacks=stops,
        seed=player.config.seed,
        logger=SimpleNamespace(log=lambda message: None),
    )
    return points


def ace(player: Player) -> list[Point]:
    """Its playbook gets our retrieval. Only failures go to the teacher, and successes count as helpful.

    As in the package's own asynchronous mode, reflections are made side by side, and merged one by one.
    """
    package, points = _package("ace", "--no-deps ace-framework==0.7.1"), []

    class Skillbook(package.Skillbook):  # type: ignore[name-defined]
        def as_prompt(self) -> str:
            """With no counters, so that the start of the teacher's prompt stays cached."""
            return "\n".join(
                f"[{each.id}] {each.content}{' (harmful)' * (each.harmful > each.helpful)}"
                for each in self.skills()
            )

    def skills() -> list[Skill]:
        return [Skill(each.id, each.section, each.content) for each in book.skills() if each.content.strip()]

    def ask(prompts: list[str], **fields: Any) -> Iterator[dict[str, Any]]:
        for reply in player.ask([_briefed(player, each) for each in prompts], 300, _object(**fields)):
            try:
                yield json.loads(reply)
            except json.JSONDecodeError:
                yield {}

    def known_id() -> dict[str, Any]:
        return {"enum": [each.id for each in book.skills()] or ["none"]}

    def reflections(lost: list[Episode]) -> Iterator[Any]:
        reflect = package.Reflector(_client(lambda prompt, _: prompt), REFLECTOR_PROMPT).reflect
        prompts = [
            reflect(
                question=each.task.text,
                agent_output=package.AgentOutput(
                    reasoning="", final_answer=_actions(each), skill_ids=each.skills
                ),
                skillbook=book,
                feedback=_feedback(player, each),
            )
            for each in lost
        ]
        tags = _list(_object(id=known_id(), tag={"enum": ["helpful", "harmful", "neutral"]}))
        for said in ask(prompts, correct_approach=_TEXT, key_insight=_TEXT, skill_tags=tags):
            yield from [package.ReflectorOutput(reasoning="", **said)] if said else []

    def merged(prompt: str, form: Any) -> Any:
        kinds = [
            _object(type={"const": "ADD"}, content=_TEXT),
            _object(type={"const": "UPDATE"}, skill_id=known_id(), content=_TEXT),
            _object(type={"const": "REMOVE"}, skill_id=known_id()),
        ]
        # The reflection's other fields would only cost tokens.
        start, _, reflection = prompt.rpartition("\nInsight: {")
        prompt = f"{start}\nInsight: {json.loads('{' + reflection)['key_insight']}"
        (said,) = ask([prompt], operations=_list({"anyOf": kinds}))
        operations = [{"section": "s"} | each for each in said.get("operations", ())]
        return form(update={"reasoning": "", "operations": operations})

    book, manager = Skillbook(), package.SkillManager(_client(merged), MANAGER_PROMPT)
    tasks = _training(player, player.budget)
    while player.can_ask and (batch := tasks[player.episodes :][: 2 * BATCH]):
        episodes = player.play(batch, player.retrieval(skills()))
        for shown in (skill for episode in episodes if episode.success for skill in episode.skills):
            book.tag_skill(shown, "helpful")
        for reflection in reflections([episode for episode in episodes if not episode.success]):
            for tag in reflection.skill_tags:
                book.tag_skill(tag.id, tag.tag)
            said = manager.update_skills(
                reflection=reflection, skillbook=book, question_context="", progress=""
            )
            book.apply_update(said.update)
        points.append(player.point(skills()))
    return points


def _client(answer: Callable[[str, Any], Any]) -> Any:
    return SimpleNamespace(complete_structured=answer)


def _object(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": 2}
