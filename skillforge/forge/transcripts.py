"""Episodes, and the agent's instructions and tools, as the teacher reads them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from skillforge.core.boundary import scrub
from skillforge.core.protocols import text_of
from skillforge.core.types import Episode
from skillforge.llm.replies import json_objects
from skillforge.skills.retrieval import as_example
from skillforge.skills.skill import Skill, skill_lines

_MIN_LINE_CHARS = 80


@dataclass(frozen=True)
class Transcript:
    text: str
    answers: tuple[str, ...] = ()
    """What a skill written from it may not contain."""
    choices: tuple[str, ...] = ()
    task: str = ""
    feedback: str = ""
    skills: tuple[str, ...] = field(default=(), compare=False)
    id: str = field(default="", compare=False)
    """The task's, as is `type`."""
    type: str = field(default="", compare=False)
    score: float = field(default=0.0, compare=False)
    one_reply: bool = field(default=False, compare=False)
    earlier: str = field(default="", compare=False)
    """What became of the draft that was written from it, if one was."""
    drafts: int = field(default=0, compare=False)
    """How many have changed the way in which it fails."""
    misread: bool = field(default=False, compare=False)
    """Whether the teacher solved it, or an alike one, wrongly."""
    tools: tuple[str, ...] | None = field(default=None, compare=False)
    """The definitions of those that it called. None if the agent has none."""


def transcribe(episode: Episode, max_chars: int) -> Transcript:
    """Long lines are cut first. Then turns go from the middle: the start and the end say the most."""
    lines = [f"Task: {episode.task.text}"]
    for turn in episode.turns:
        seen = turn.observation
        if len(lines) == 1 and f"{seen}\n".startswith(f"{episode.task.text}\n"):
            seen = seen.removeprefix(episode.task.text).strip()
        lines += [f"Observation: {seen}"] if seen else []
        lines.append(f"Action: {turn.action or turn.reply}")
    if episode.final_observation:
        lines.append(f"Observation: {episode.final_observation}")
    # Scrubbed before anything is cut, since half of a secret can no longer be found.
    *lines, feedback = (" ".join(line.split()) for line in scrub([*lines, episode.feedback]))
    ending = "The episode succeeded." if episode.success else "The episode failed."
    feedback = _cut(feedback, max_chars // 3)
    if feedback:
        ending = f"{ending}\nFeedback: {feedback}"
    room = max_chars - len(ending) - 1

    width = room
    while width > _MIN_LINE_CHARS and sum(min(len(line), width) + 1 for line in lines) > room:
        width = max(_MIN_LINE_CHARS, width * 4 // 5)
    # The task is what the rest is judged by, so it may stay longer.
    lines = [_cut(lines[0], max(width, room // 3)), *(_cut(line, width) for line in lines[1:])]
    text = "\n".join(lines)
    if len(text) > room:
        gap = "\n[...]\n"
        half = (room - len(gap)) // 2
        text = text[:half].rsplit("\n", 1)[0] + gap + text[-half:].split("\n", 1)[-1]
    task = episode.task
    choices = {choice.casefold() for choice in task.choices}
    answers = tuple(answer for answer in task.answers if answer.casefold() not in choices)
    told = f"{text}\n{ending}", answers, task.choices, as_example(scrub(task.text)), feedback, episode.skills
    tools = _called_tools(episode, max_chars // 3)
    one_reply = len(episode.turns) == 1 and not episode.turns[0].calls and tools is None
    return Transcript(*told, task.id, task.type, episode.score, one_reply, tools=tools)


def _called_tools(episode: Episode, width: int) -> tuple[str, ...] | None:
    """A failure is often an argument that was misread, which only the tool's definition shows."""

    def definition(tool: dict[str, Any]) -> str:
        said = {tool["name"]: tool} | _arguments(tool)
        notes = {name: each.get("description") for name, each in said.items() if isinstance(each, dict)}
        return " ".join(scrub(" ".join(f"{name}: {note}" for name, note in notes.items() if note)).split())

    if not (tools := _tools(episode)):
        return None
    called = {call.name for turn in episode.turns for call in turn.calls}
    return tuple(_cut(text, width) for tool in tools if tool["name"] in called and (text := definition(tool)))


def _arguments(tool: dict[str, Any]) -> dict[str, Any]:
    arguments = tool["parameters"].get("properties") if isinstance(tool["parameters"], dict) else None
    return arguments if isinstance(arguments, dict) else {}


def briefing(episode: Episode, skills: Sequence[Skill], max_chars: int) -> str:
    """The agent's instructions and tools, from its first prompt, without the `skills` that it had."""
    prompt = str(episode.turns[0].prompt) if episode.turns else ""
    if messages := _messages(episode):
        told = "\n".join(text_of(each) for each in messages if each.get("role") in ("system", "developer"))
    else:  # As a template rendered it, where a token such as <|im_end|> ends the system message.
        told = re.split(r"<\|(?:im_end|end_of_text|eot_id|end)\|>|<end_of_turn>|\nTask: ", prompt)[0]
        told = re.sub(r"<\|[^|]*\|>(system)?|<tools>\n.*?</tools>", " ", told, flags=re.DOTALL)
    for style in ("full", "principle"):
        told = told.replace("\n".join(skill_lines(skills, style)).strip(), "")
    calls = (f"{tool['name']}({', '.join(_arguments(tool))})" for tool in _tools(episode))
    lines = [" ".join(scrub(text).split()) for text in (told, ", ".join(calls))]
    return _cut(lines[0], max_chars) + (f"\nIts tools: {_cut(lines[1], 2 * max_chars)}" if lines[1] else "")


def _messages(episode: Episode) -> list[dict[str, Any]]:
    with suppress(ValueError, IndexError):
        if isinstance(sent := json.loads(str(episode.turns[0].prompt)), list):
            return [each for each in sent if isinstance(each, dict)]
    return []


def _tools(episode: Episode) -> list[dict[str, Any]]:
    """An API gets them as a list, and a chat template writes each as JSON."""
    if messages := _messages(episode):
        listed = [tool for each in messages if each.get("role") == "tools" for tool in each["content"]]
    else:
        listed = list(json_objects(str(episode.turns[0].prompt))) if episode.turns else []
    tools = (tool.get("function", tool) for tool in listed)
    return [tool for tool in tools if isinstance(tool, dict) and {"name", "parameters"} <= tool.keys()]


def join(transcripts: list[Transcript]) -> str:
    return "\n\n".join(transcript.text for transcript in transcripts)


def _cut(line: str, width: int) -> str:
    return line if len(line) <= width else line[: width - 3] + "..."
