"""Sentences about the rows, for a calibration's summary and report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from deployments.cascade.stats.miss_rate import Shortfall
from deployments.common.errors import (
    ContextLengthError,
    NoLabelError,
    PromptRefusedError,
    RequestTooLargeError,
    UnencodableTextError,
)

_MAX_LISTED_ITEMS = 10
_ERROR_DESCRIPTIONS = {
    ContextLengthError.code: "too long",
    RequestTooLargeError.code: "too large for the service",
    UnencodableTextError.code: "not encodable by the tokenizer",
    PromptRefusedError.code: "refused by the provider",
    NoLabelError.code: "the reply is not a label",
}


def format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_ITEMS
    return ", ".join(names[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_lines(lines: Iterable[int]) -> str:
    return format_names([str(line) for line in sorted(lines)])


def format_levels(alphas: Iterable[float]) -> str:
    return " or ".join(f"{alpha:g}" for alpha in alphas)


def describe_duplicates(duplicate_lines: list[int]) -> list[str]:
    if not duplicate_lines:
        return []
    return [
        f"{len(duplicate_lines):,} rows are duplicates or near-duplicates of another row, and were not used: "
        f"line {format_lines(duplicate_lines)}. The bounds are over distinct texts."
    ]


def describe_reference_errors(error_codes: Mapping[int, str]) -> list[str]:
    """Return at most one remark on the rows that the reference model did not label. `error_codes` is by line."""
    if not error_codes:
        return []
    return [
        f"The reference gave no label on {len(error_codes):,} rows, which count as disagreements where a stand-in "
        f"serves them: {_format_errors(error_codes)}."
    ]


def describe_excluded_rows(error_codes: Mapping[int, str]) -> list[str]:
    if not error_codes:
        return []
    return [f"Excluded {len(error_codes):,} rows that a stand-in cannot read: {_format_errors(error_codes)}."]


def describe_unused_labels(labels: list[str], reference_decisions: Iterable[str | None]) -> list[str]:
    used_labels = set(reference_decisions)
    unused_labels = [label for label in labels if label not in used_labels]
    if not unused_labels:
        return []
    return [f"The reference never answered these labels, so they always escalate: {format_names(unused_labels)}."]


def describe_shortfalls(shortfalls: list[Shortfall]) -> list[str]:
    return [
        f"A bound on the miss rate of {shortfall.label} needs at least {shortfall.min_row_count} test rows with that "
        f"label, and this file would give about {shortfall.row_count}."
        for shortfall in shortfalls
    ]


def _format_errors(error_codes: Mapping[int, str]) -> str:
    lines_by_code = defaultdict(list)
    for line, code in error_codes.items():
        lines_by_code[code].append(line)
    return "; ".join(
        f"line {format_lines(lines)} ({_ERROR_DESCRIPTIONS.get(code, code)})"
        for code, lines in sorted(lines_by_code.items())
    )
