"""A scripted player that sees only the goal and the admissible actions."""

import re
from collections.abc import Sequence


def tour_the_room(goal: str, actions: Sequence[str]) -> str:
    """Visit places in alphabetical order, take the object, and bring it to its place or to the lamp.

    It never cleans, heats or cools.
    """
    words = re.findall(r"[a-z]+", goal)
    target, named = words[-1], set(words[:-1])
    moves = [action.split() for action in actions]

    def first(verb: str, things: set[str] | None = None) -> list[str]:
        return next((move for move in moves if move[0] == verb and (not things or move[1] in things)), [])

    places = sorted(" ".join(move[2:]) for move in moves if move[0] == "go")
    here = [" ".join(move[1:]) for move in moves if move[0] == "examine" and move[1] not in named]
    onward = [place for place in places if place > max(here, default="")] + places
    if first("examine", named):  # An object can be examined only while it is held.
        finish = [
            m for m in moves if (m[0] in ("move", "put") and m[-2] == target) or m[:2] == ["use", target]
        ]
        onward = [place for place in places if place.split()[0] == target] + onward
    else:
        finish = [move for move in moves if move[0] == "take" and move[1] in named and move[-2] != target]
    return " ".join(finish[0] if finish else first("open")) or f"go to {onward[0]}"
