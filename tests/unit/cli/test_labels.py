from pathlib import Path

import pytest

from deployments.cli.calibrate.labels import LabelReader, list_distinct_labels
from deployments.common.errors import SetupError
from deployments.tables.number_formats import Formatted
from deployments.tables.rows import Row


def read_label(labels, cell):
    return LabelReader(labels).read_label(Row(Path("in.csv"), 2, {"gold": cell}), "gold")


@pytest.mark.parametrize(
    ("labels", "cell", "expected"),
    [
        (["1", "2"], "1.0", "1"),
        (["1", "2"], Formatted(2, "0.00"), "2"),
        (["1.0", "0.5"], 1.0, "1.0"),
        (["1.0", "0.5"], "5E-1", "0.5"),
        (["1.1", "1.10"], "1.10", "1.10"),
    ],
)
def test_equal_numbers_match(labels, cell, expected):
    assert read_label(labels, cell) == expected


@pytest.mark.parametrize(
    ("labels", "cell"),
    [(["1.1", "1.10"], "1.100"), (["9007199254740992", "2"], "9007199254740993"), (["10", "2"], "1_0"), (None, "1.0")],
)
def test_ambiguous_or_unequal_number_is_an_error(labels, cell):
    with pytest.raises(SetupError, match="line 2: gold is"):
        read_label(labels, cell)


def test_distinct_labels_merge_case_and_equal_numbers():
    assert list_distinct_labels(["1.0", "Other", "1", "2.50", "OTHER", "2.5"]) == ["1", "2.5", "Other"]
