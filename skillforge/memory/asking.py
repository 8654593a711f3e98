"""Putting prompts to a chat model in batches, and counting the replies that were of no use."""

from collections import Counter
from collections.abc import Sequence

from skillforge.core.config import Model
from skillforge.core.protocols import ChatModel, ChatReply, ChatRequest
from skillforge.core.seeding import keyed_seed
from skillforge.llm.replies import UnusableReply, parse_reply, without_thinking

MAX_QUOTED_CHARACTERS = 2000


def clipped(text: str, limit: int = MAX_QUOTED_CHARACTERS) -> str:
    """One line of bounded length, so that a turn can neither fill a prompt nor pose as another."""
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[:limit]}..."


def numbered(lines: Sequence[str], limit: int = MAX_QUOTED_CHARACTERS) -> str:
    return "\n".join(f"{number}. {clipped(line, limit)}" for number, line in enumerate(lines, start=1))


class Asker:
    """A model that cannot be reached raises `ModelUnavailable`: an outage is never a wrong answer."""

    def __init__(self, model: ChatModel, seed: int = 0) -> None:
        self._model = model
        self._seed = seed
        self.counts: Counter[str] = Counter()
        """`<job>/asked` and `<job>/unusable`."""

    def texts(self, job: str, prompts: Sequence[str], max_tokens: int) -> list[str]:
        self.counts[f"{job}/asked"] += len(prompts)
        return [without_thinking(reply.text) for reply in self._replies(prompts, max_tokens)]

    def values(
        self, job: str, prompts: Sequence[str], kind: type[Model], max_tokens: int
    ) -> list[Model | None]:
        """A reply that does not fit `kind` is asked for once more, with the reason. Then it is None."""
        values: list[Model | None] = [None] * len(prompts)
        waiting = dict(enumerate(prompts))
        schema = kind.model_json_schema(mode="serialization")
        for _ in range(2):
            replies = self._replies(list(waiting.values()), max_tokens, schema)
            for place, reply in zip(list(waiting), replies, strict=True):
                try:
                    values[place] = parse_reply(reply, kind)
                    del waiting[place]
                except UnusableReply as error:
                    waiting[place] += f"\n\nYour last try failed: {error}. Reply with the JSON object alone."
        self.counts.update({f"{job}/asked": len(prompts), f"{job}/unusable": len(waiting)})
        return values

    def _replies(
        self, prompts: Sequence[str], max_tokens: int, schema: dict | None = None
    ) -> list[ChatReply]:
        requests = [
            ChatRequest(
                [{"role": "user", "content": prompt}],
                seed=keyed_seed("memory", self._seed, prompt),
                schema=schema,
                max_tokens=max_tokens,
            )
            for prompt in prompts
        ]
        replies = []
        for reply in self._model.chat(requests) if requests else ():
            if isinstance(reply, Exception):
                raise reply
            replies.append(reply)
        return replies
