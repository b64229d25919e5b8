"""Validates generated JSON against a caller's schema, in bounded time and without network access."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import UnknownType, best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from deployments.engine.decode.grammar import get_schema_error
from deployments.engine.offload import raise_if_cancelled
from deployments.models.generation.json_schema.normalization import normalize_schema
from deployments.models.generation.json_schema.relaxation import is_enforceable

_TIMEOUT_S = 1.0  # of CPU time, for one value
_MAX_UNROLLED_SIZE = 200_000
_REPEAT = re.compile(r"(?<=(.))(?:\{(\d+)|\+)", re.DOTALL)
_VERBOSE_FLAG = re.compile(r"\(\?[\w-]*x")
_deadline: ContextVar[float] = ContextVar("validation_deadline")

Errors = Iterator[ValidationError]


class Violation(NamedTuple):
    summary: str  # names the keyword and quotes no output, so an error message may include it
    detail: str = ""  # quotes the output, so only the model may see it


class _UncheckableError(Exception):
    """Validation could not decide. The argument names the cause."""


class SchemaValidator:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema

    @cached_property
    def _validator(self) -> Any:
        """The jsonschema validator with a deadline. Raises `_UncheckableError` if the deadline cannot be enforced."""
        # Normalization removes `$schema`, with which jsonschema would switch back to its own keyword functions.
        schema = normalize_schema(self._schema)
        serialized = json.dumps(schema)
        if '"unevaluatedProperties":' in serialized and '"patternProperties":' in serialized:
            # jsonschema would match those patterns with `re`, which has no timeout and holds the GIL.
            raise _UncheckableError("unevaluatedProperties is not supported together with patternProperties")
        return _BoundedValidator(schema, registry=Registry())

    def find_violation(self, text: str) -> Violation | None:
        """Return why the JSON `text` violates the schema or cannot be validated, or None if it is valid.

        This blocks for up to `_TIMEOUT_S`, so call it in a thread.
        """
        raise_if_cancelled()
        _deadline.set(time.thread_time() + _TIMEOUT_S)
        try:
            error = best_match(self._validator.iter_errors(json.loads(text)))
        except _UncheckableError as cause:
            return Violation(f"cannot be validated: {cause}")
        except Unresolvable:
            return Violation("cannot be validated: a $ref is remote, dangling or dynamic")
        except (ArithmeticError, AttributeError, RecursionError, TypeError, UnknownType, ValueError) as cause:
            return Violation(f"cannot be validated: the schema or the value is malformed ({type(cause).__name__})")
        if error is None:
            return None
        location = "/".join(map(str, error.absolute_schema_path))[:200]
        return Violation(f"violates the schema at {location}", f"{error.json_path}: {error.message}"[:500])


def _get_remaining_time() -> float:
    """Return the CPU seconds left until the validation deadline. Raise `_UncheckableError` if it has passed."""
    remaining_s = _deadline.get() - time.thread_time()
    if remaining_s <= 0:
        raise _UncheckableError(f"validation took over {_TIMEOUT_S:g} s")
    return remaining_s


def _estimate_unrolled_size(pattern: str) -> float:
    """Return an upper bound on the compiled size of `pattern`. `regex` unrolls repeats, with no timeout."""
    if len(pattern) > _MAX_UNROLLED_SIZE // 10 or _VERBOSE_FLAG.search(pattern):
        return math.inf
    size = float(len(pattern))
    group_factor = 1.0
    for previous_character, count in _REPEAT.findall(pattern):
        if previous_character == ")":
            group_factor *= float(count or 1) + 1
        else:
            size += float(count or 1)
    return size * group_factor


def _compile_pattern(pattern: str) -> Any:
    """Return `pattern` compiled by `regex`, or None if it is invalid or too large.

    Unlike `re`, `regex` has a timeout and releases the GIL.
    """
    if _estimate_unrolled_size(pattern) > _MAX_UNROLLED_SIZE:
        return None
    try:
        return regex.compile(pattern, cache_pattern=False)
    except regex.error:
        return None


def _search_pattern(pattern: str, text: str) -> bool:
    """Return whether the regex `pattern` matches anywhere in `text`. Raise `_UncheckableError` on a timeout."""
    compiled = _compile_pattern(pattern)
    if compiled is None:
        return _search_with_grammar(pattern, text)
    try:
        return compiled.search(text, timeout=_get_remaining_time(), concurrent=True) is not None
    except TimeoutError:
        raise _UncheckableError(f"a pattern took over {_TIMEOUT_S:g} s") from None


def _search_with_grammar(pattern: str, text: str) -> bool:
    """Return whether `pattern` matches in `text` according to llguidance, or raise `_UncheckableError`.

    llguidance has syntax that `regex` lacks, and does not unroll repeats.
    """
    _get_remaining_time()  # raises if the deadline has passed
    if not is_enforceable("pattern", pattern):
        raise _UncheckableError("a pattern is invalid or too large")
    # This schema is satisfiable, and so compiles, only if `text` matches `pattern`.
    return get_schema_error({"const": text, "pattern": pattern}) is None


def _check_pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Errors:
    if isinstance(instance, str) and not _search_pattern(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _check_pattern_properties(validator: Any, subschemas: Any, instance: Any, schema: Any) -> Errors:
    if not isinstance(instance, dict):
        return
    for pattern, subschema in subschemas.items():
        for key, value in instance.items():
            if _search_pattern(pattern, key):
                yield from validator.descend(value, subschema, path=key, schema_path=pattern)


def _check_additional_properties(validator: Any, subschema: Any, instance: Any, schema: Any) -> Errors:
    if not isinstance(instance, dict):
        return
    patterns = schema.get("patternProperties", {})
    for key, value in instance.items():
        if key not in schema.get("properties", {}) and not any(_search_pattern(pattern, key) for pattern in patterns):
            yield from validator.descend(value, subschema, path=key)


def _check_multiple_of(validator: Any, divisor: float, instance: Any, schema: Any) -> Errors:
    """Check `multipleOf` in decimal arithmetic. In binary floating point, 0.07 is not a multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(divisor)):
        yield ValidationError(f"{instance!r} is not a multiple of {divisor}")


def _add_deadline(check: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a keyword check so that it raises after the deadline. Nested `$ref`s can take exponential time."""

    def check_before_deadline(*arguments: Any) -> Any:
        _get_remaining_time()  # raises if the deadline has passed
        return check(*arguments)

    return check_before_deadline


_KEYWORD_CHECKS = {
    **Draft202012Validator.VALIDATORS,
    "pattern": _check_pattern,
    "patternProperties": _check_pattern_properties,
    "additionalProperties": _check_additional_properties,
    "multipleOf": _check_multiple_of,
}
_BoundedValidator = validators.extend(
    Draft202012Validator, {keyword: _add_deadline(check) for keyword, check in _KEYWORD_CHECKS.items()}
)
