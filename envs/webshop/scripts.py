"""Scripted shoppers: one that knows the reward, for demonstrations, and one that sees only the pages."""

import re

from skillforge.core.types import Step
from skillforge_envs.webshop.catalogue import Catalogue
from skillforge_envs.webshop.goals import Goal
from skillforge_envs.webshop.products import Product
from skillforge_envs.webshop.reward import MATCH_ABOVE, Scorer, similarity
from skillforge_envs.webshop.visit import BACK, BUY, NEXT, PREVIOUS, Visit


def solve(goal: Goal, catalogue: Catalogue, scorer: Scorer) -> list[str] | None:
    """Buy the first product on the first page that earns the full score with the options asked for."""
    search = _search(goal.instruction_text.partition(", and price lower than")[0])
    results = Visit().after(search, catalogue)
    for product in results.listed:
        clicks = [_click(label) for label in (product.asin, *_options_asked_for(goal, product), BUY)]
        visit = results
        for click in clicks:
            visit = visit.after(click, catalogue)
        if visit.page == "done" and scorer.score(goal, product, visit.chosen.values()) == 1:
            return [search, *clicks]
    return None


def _options_asked_for(goal: Goal, product: Product) -> list[str]:
    offered = [value for values in product.options.values() for value in values]
    picks = []
    for wanted in goal.option_values:
        close = (value for value in offered if similarity(value, wanted) > MATCH_ABOVE)
        if pick := wanted if wanted in offered else next(close, None):
            picks.append(pick)
    return list(dict.fromkeys(picks))


def buy_first_hit(instruction: str, step: Step) -> str:
    if step.open_actions:
        return _search(instruction)
    if _click(BUY) in step.actions:
        return _click(BUY)
    navigation = [_click(label) for label in (BACK, PREVIOUS, NEXT)]
    return next((action for action in step.actions if action not in navigation), _click(BACK))


def _search(text: str) -> str:
    # A bracket or a line break inside the query would make the action malformed.
    return "search[" + re.sub(r"[\[\]\n]", " ", text) + "]"


def _click(label: str) -> str:
    return f"click[{label.lower()}]"
