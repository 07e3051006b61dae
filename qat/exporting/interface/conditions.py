"""Conditions on the input sizes under which a file computes what its model does. They are stored in the file.

An expression is plain JSON: a number, the name of a size, or a list of an operation and its operands.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Expression = Any
#: By name: the function, and how it is written. Those with a sign take two operands or more.
_OPERATIONS: dict[str, tuple[Callable[..., Any], str | None]] = {
    "add": (operator.add, "+"),
    "mul": (operator.mul, "*"),
    "floordiv": (operator.floordiv, "//"),
    "mod": (operator.mod, "%"),
    "truediv": (operator.truediv, "/"),
    "eq": (operator.eq, "=="),
    "ne": (operator.ne, "!="),
    "lt": (operator.lt, "<"),
    "le": (operator.le, "<="),
    "gt": (operator.gt, ">"),
    "ge": (operator.ge, ">="),
    "and": (operator.and_, "and"),
    "or": (operator.or_, "or"),
    "min": (min, None),
    "max": (max, None),
    "ceil": (math.ceil, None),
    "floor": (math.floor, None),
    "trunc": (math.trunc, None),
    "round": (round, None),
    "sqrt": (math.sqrt, None),
}
FUNCTIONS = {name: function for name, (function, _) in _OPERATIONS.items()}
_ON_FRACTIONS = {"truediv", "ceil", "floor", "trunc", "round", "sqrt"}


def evaluate(
    expression: Expression,
    sizes: Mapping[str, Any],
    functions: Mapping[str, Callable[..., Any]] = FUNCTIONS,
    number: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """The expression's value. With other `functions`, a format builds the same expression out of its own ops."""
    if not isinstance(expression, list):
        return sizes[expression] if isinstance(expression, str) else number(expression)
    function, operands = functions[expression[0]], [evaluate(each, sizes, functions, number) for each in expression[1:]]
    return function(*operands) if len(operands) == 1 else functools.reduce(function, operands)


def holds(condition: Expression, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except (ArithmeticError, ValueError):  # Such as a division by a size that has shrunk to 0.
        return False


def _parts(expression: Expression) -> Iterator[Expression]:
    yield expression
    for operand in expression[1:] if isinstance(expression, list) else ():
        yield from _parts(operand)


def names_in(expression: Expression) -> set[str]:
    return {part for part in _parts(expression) if isinstance(part, str)}


def numbers_in(expression: Expression) -> set[float]:
    return {part for part in _parts(expression) if isinstance(part, int | float)}


def is_on_integers(expression: Expression) -> bool:
    """Whether a file's own ops can compute it exactly."""
    return not any(
        isinstance(part, float) or (isinstance(part, list) and part[0] in _ON_FRACTIONS) for part in _parts(expression)
    )


def text(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if (sign := _OPERATIONS[name][1]) is None:
        return f"{name}({', '.join(map(text, operands))})"
    joined = f" {sign} ".join(text(operand, nested=True) for operand in operands)
    return f"({joined})" if nested else joined
