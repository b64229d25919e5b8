"""Exact grammar terminals for numbers from 2**53 up, which llguidance rounds to float64."""

import math
from typing import Any

_MIN_INEXACT = 2**53
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
BOUND_KEYWORDS = (*_LOWER_BOUNDS, *_UPPER_BOUNDS)
_NATURAL_NUMBER = "/0|[1-9][0-9]*/"


def has_large_number(value: Any) -> bool:
    """Return whether `value` contains, at any depth, a number whose magnitude is at least 2**53."""
    if isinstance(value, dict):
        return any(map(has_large_number, value.values()))
    if isinstance(value, list):
        return any(map(has_large_number, value))
    return isinstance(value, int | float) and abs(value) >= _MIN_INEXACT


def is_rounded_integer(value: Any) -> bool:
    """Return whether `value` may be an integer outside the 64-bit range, which the HTTP layer parses as a float."""
    return isinstance(value, float) and abs(value) >= 2**63


def get_integer_bounds(schema: dict[str, Any]) -> tuple[int | None, int | None]:
    """Return the smallest and the largest integer within the bounds of `schema`; None is unbounded."""
    lower_bounds = []
    upper_bounds = []
    for keyword in schema.keys() & BOUND_KEYWORDS:
        bound = schema[keyword]
        if not isinstance(bound, int | float):
            raise ValueError(f"{keyword} must be a number")
        is_exclusive = keyword.startswith("exclusive")
        if is_rounded_integer(bound):
            bound = math.nextafter(bound, math.inf if keyword in _LOWER_BOUNDS else -math.inf)
        if keyword in _LOWER_BOUNDS:
            lower_bounds.append(math.floor(bound) + 1 if is_exclusive else math.ceil(bound))
        else:
            upper_bounds.append(math.ceil(bound) - 1 if is_exclusive else math.floor(bound))
    return max(lower_bounds, default=None), min(upper_bounds, default=None)


def build_integer_terminal(minimum: int | None, maximum: int | None) -> str:
    """Return a Lark terminal expression for the integers from `minimum` to `maximum`, inclusive."""
    if minimum is not None and maximum is not None and minimum > maximum:
        raise ValueError("no integer is between minimum and maximum")
    alternatives = []
    if maximum is None or maximum >= 0:
        alternatives.append(_build_range(max(minimum or 0, 0), maximum))
    if minimum is None or minimum < 0:
        min_magnitude = max(-(maximum or 0), 1)
        max_magnitude = None if minimum is None else -minimum
        alternatives.append(f'"-" {_build_range(min_magnitude, max_magnitude)}')
    return " | ".join(alternatives)


def _build_range(minimum: int, maximum: int | None) -> str:
    """Return a Lark terminal expression for the non-negative integers from `minimum` to `maximum`, inclusive."""
    expression = _NATURAL_NUMBER if maximum is None else f"{_NATURAL_NUMBER} & {_build_upper_bound(maximum)}"
    if minimum > 0:
        expression += f" & ~{_build_upper_bound(minimum - 1)}"
    return f"({expression})"


def _build_upper_bound(maximum: int) -> str:
    """Return a regex for the digit strings that are shorter than `maximum`, or as long and not greater."""
    digits = str(maximum)
    alternatives = [digits, f"[0-9]{{0,{len(digits) - 1}}}"]
    for index, digit in enumerate(digits):
        if digit != "0":
            alternatives.append(f"{digits[:index]}[0-{int(digit) - 1}][0-9]{{{len(digits) - index - 1}}}")
    return f"/{'|'.join(alternatives)}/"
