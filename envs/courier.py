"""Courier, the demo: deliver a parcel through three choices of four options.

Each district has its own right choices. A task's type is its district, which picks the skills, but the
prompt never names it. So a policy can succeed only by reading its skills, and only if they are right.
"""

from collections.abc import Sequence

from skillforge.core.environment import Environment
from skillforge.core.types import Step, Task

CHOICES = {
    "Wrap it in": ("paper", "foam", "cloth", "straw"),
    "Travel by": ("bike", "van", "boat", "train"),
    "Leave it at the": ("door", "gate", "desk", "shed"),
}
ROUTES = {
    "harbour": ("cloth", "boat", "desk"),
    "hills": ("straw", "van", "gate"),
    "market": ("paper", "bike", "door"),
    "campus": ("foam", "train", "desk"),
    "farms": ("straw", "train", "shed"),
    "island": ("foam", "boat", "gate"),
    "suburbs": ("paper", "van", "shed"),
    "old_town": ("cloth", "bike", "door"),
}
ROUTES_AFTER_ROADWORKS = ROUTES | {"harbour": ("cloth", "van", "desk"), "market": ("paper", "train", "door")}
ITEMS = {
    "train": "lamp clock vase book radio kettle mirror guitar camera helmet teapot rug drum fan map pillow",
    "validation": "chair bowl flute scarf",
    "test": "violin globe toaster candle basket statue printer blanket",
}


class Courier(Environment):
    instructions = "You are a courier. Follow the skill."
    max_turns = len(CHOICES)

    def __init__(self, roadworks: bool = False) -> None:
        """`roadworks` changes the right way to travel in two districts."""
        self._routes = ROUTES_AFTER_ROADWORKS if roadworks else ROUTES
        self._remaining: list[tuple[str, str]] = []

    def tasks(self, split: str) -> Sequence[Task]:
        return [
            Task(f"{district}/{item}", f"Deliver the {item}.", district)
            for item in ITEMS[split].split()
            for district in ROUTES
        ]

    def reset(self, task: Task) -> Step:
        self._remaining = list(zip(CHOICES, self._routes[task.type], strict=True))
        return self._next_choice()

    def step(self, action: str) -> Step:
        verb, right = self._remaining.pop(0)
        if action.strip().rstrip(".").lower() != f"{verb} {right}".lower():
            return Step(f"The parcel came back, with a note: {verb} {right}.", done=True)
        return self._next_choice() if self._remaining else Step("Delivered.", reward=1, done=True, success=True)

    def _next_choice(self) -> Step:
        verb = self._remaining[0][0]
        return Step("", actions=tuple(f"{verb} {option}" for option in CHOICES[verb]))

    def solution(self, task: Task) -> Sequence[str]:
        return [f"{verb} {right}" for verb, right in zip(CHOICES, self._routes[task.type], strict=True)]
