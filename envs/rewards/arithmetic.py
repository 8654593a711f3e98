"""`arithmetic`: the reply is an expression, and its value rounds to the row's answer."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Decimal

from skillforge.core.types import Reply
from skillforge_envs.rewards.grades import Example, Grade
from skillforge_envs.rewards.matching import last_number

LEAST_PLACES = 2
"""An answer is taken as rounded to its last digit, but 2.0 does not stand for 2.04."""
RELATIVE_ERROR = 1e-4
_LONGEST = 2000
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_AS_PYTHON = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "[": "(", "]": ")", "$": "", "`": ""})


def grade(reply: Reply, example: Example) -> Grade:
    answers = [float(number.figure) for number in map(last_number, example.task.answers) if number]
    if not answers:
        raise ValueError(f"the answer {example.task.answers[0]!r:.80} is no number")
    if (given := value_of(reply.action)) is None:
        return Grade(0.0, False, "The reply is no arithmetic expression.")
    right = any(rounds_to(given, answer) for answer in answers)
    return Grade(float(right), right)


def value_of(text: str) -> float | None:
    """Of the first line, up to any equals sign, so that a reply cannot offer several results."""
    line = text.translate(_AS_PYTHON).strip().partition("\n")[0].partition("=")[0][:_LONGEST]
    line = re.sub(r"([\d.]+) ?%", r"(\1/100)", re.sub(r"(?<=\d),(?=\d{3})", "", line))
    try:
        value = _evaluate(ast.parse(line.strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None
    return value if math.isfinite(value) else None


def _evaluate(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool):
            return float(number)
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left=left, op=sign, right=right):
            return _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError("not arithmetic")


def rounds_to(value: float | None, answer: float) -> bool:
    places = max(LEAST_PLACES, -int(Decimal(repr(answer)).as_tuple().exponent))
    return value is not None and abs(value - answer) <= max(
        0.51 * 10.0**-places, RELATIVE_ERROR * abs(answer)
    )
