"""Reading and extending a chat's messages, in any of the shapes that the chat API allows."""

from collections.abc import Sequence
from typing import Any

from skillforge.core.chats import text_of
from skillforge.core.protocols import Message
from skillforge.skills.skill import Skill

MAX_INJECTED_CHARS = 20_000
PREAMBLE = (
    "The user has standing preferences. Follow those that apply, unless this conversation says otherwise. "
    "Do not mention them."
)


def user_turns(messages: Sequence[Message]) -> list[str]:
    return [text for message in messages if message.get("role") == "user" and (text := text_of(message))]


def clip(text: str, limit: int) -> str:
    """An instruction stands before or after pasted material, so the middle goes."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"


def inject(messages: Sequence[Message], skills: Sequence[Skill]) -> list[Message]:
    """Add the skills to the system message, since some chat templates allow only one."""
    if not skills:
        return list(messages)
    context = "\n\n".join([PREAMBLE, *map(_render, skills)])
    if not messages or messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": context}, *messages]
    content: Any = messages[0].get("content") or ""
    if isinstance(content, list):
        content = [*content, {"type": "text", "text": context}]
    else:
        content = f"{content}\n\n{context}"
    return [{**messages[0], "content": content}, *messages[1:]]


def _render(skill: Skill) -> str:
    when = f"When: {skill.when_to_apply}\n" if skill.when_to_apply else ""
    return f"## {skill.name}\n{when}{skill.principle}"[:MAX_INJECTED_CHARS]
