"""Reads labels from a file's cells. Letter case is ignored, and equal numbers match."""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from deployments.cascade.calibration.pipeline.remarks import format_names
from deployments.schemas.verification.messages import Decision
from deployments.tables.rows import Row

# 1 and 0 are excluded, since published CERTA records use 0 for YES.
YES_NO_WORDS = {"yes": "YES", "y": "YES", "true": "YES", "no": "NO", "n": "NO", "false": "NO"}
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?")


class LabelReader:
    def __init__(self, labels: list[str] | None) -> None:
        self._labels = labels
        self._labels_by_text = {label.casefold(): label for label in labels} if labels else YES_NO_WORDS
        # Labels with equal values, such as the versions 1.1 and 1.10, match only by their text.
        keys = {label: _get_label_key(label) for label in labels or []}
        key_counts = Counter(keys.values())
        self._labels_by_key = {key: label for label, key in keys.items() if key_counts[key] == 1}

    def read_label(self, row: Row, column: str) -> Decision:
        """Return the label that the cell names. Raise if it is blank or matches no label."""
        text = row.get_text(column).strip()
        label = self._labels_by_text.get(text.casefold()) or self._labels_by_key.get(_get_label_key(text))
        if label:
            return label
        hint = f"the labels are {format_names(self._labels)}" if self._labels else "write YES or NO, or give --labels"
        raise row.create_error(f"{column} is {text[:40]!r}; {hint}")

    def read_optional_label(self, row: Row, column: str | None) -> Decision | None:
        """Return the cell's label, or None if `column` is None or the cell is blank. Raise if it matches no label."""
        if not column or row.get(column) is None:
            return None
        return self.read_label(row, column)


def list_distinct_labels(texts: Iterable[str]) -> list[str]:
    """Return one spelling of each label in `texts`, sorted: the first of its shortest, so `1` rather than `1.0`."""
    labels: dict[str | Decimal, str] = {}
    for text in texts:
        key = _get_label_key(text)
        labels[key] = min(labels.get(key, text), text, key=len)
    return sorted(labels.values())


def _get_label_key(text: str) -> str | Decimal:
    text = text.casefold()
    return Decimal(text) if _NUMBER.fullmatch(text) else text
