"""Parsers of users' text run in linear time. A regex holds the GIL, so a slow one blocks the router from any thread."""

import itertools
import random
import re
import time
from contextlib import suppress

import pytest
from pydantic import ValidationError

from deployments.beliefs.events import parse_events
from deployments.beliefs.functions import parse_changed_functions
from deployments.beliefs.layout import parse_beliefs
from deployments.beliefs.narrative import extract_hashes_and_paths
from deployments.beliefs.paraphrase import has_conflict
from deployments.beliefs.relevance import History
from deployments.operations.answer.passages import split_document
from deployments.operations.answer.sentences import ends_with_complete_sentence
from deployments.schemas.verification.task import TaskDefinition, fill_template

INPUT_LENGTH = 30_000
MAX_CPU_TIME_S = 0.25  # a linear scan takes milliseconds, and a quadratic one takes seconds
REPEATED_UNITS = ["a", "A", "1", " ", ".", "-", "+", "{", '"', "a.", "a ", ". ", ".)", "+1/-1@{", "(a) & ", "(1"]
COMMIT_PREFIX = "2024-01-01 abcdef12 "
BELIEF = "Belief: Fixes are small\nCommit: abcdef12\nConfidence: high"


def validate_template(text):
    with suppress(ValidationError):
        TaskDefinition(template="{text} {" + text)


def compare_statements(text):
    for _ in range(20):  # only a prefix is compared, but once for each of many pairs
        has_conflict(text, text)


PARSERS = {
    "template": validate_template,
    "document": lambda text: split_document(0, text),
    "answer": lambda text: ends_with_complete_sentence("." + text + "a"),
    "commit_author": lambda text: parse_events(COMMIT_PREFIX + text),
    "commit_files": lambda text: extract_hashes_and_paths(f"{COMMIT_PREFIX}Ann(a+c) :: Fix | {text}"),
    "free_form_narrative": lambda text: parse_beliefs(BELIEF, text),
    "belief_line": lambda text: parse_beliefs(f"{text}\nBelief: a\nCommit: {text}\nConfidence: low{text}", ""),
    "belief_terms": lambda text: History("").extract_terms(text),
    "belief_pair": compare_statements,
    "patch": lambda text: list(parse_changed_functions(["commit a", "diff --git a b", "@@ -1 +1 @@", f"+a{text}"])),
}


def measure_cpu_time(function, *args):
    start_time = time.thread_time()
    function(*args)
    return time.thread_time() - start_time


@pytest.mark.parametrize("parser_name", PARSERS)
def test_parser_is_fast_on_repetitive_text(parser_name):
    for unit in REPEATED_UNITS:
        text = unit * (INPUT_LENGTH // len(unit))
        assert measure_cpu_time(PARSERS[parser_name], text) < MAX_CPU_TIME_S, unit


def test_label_search_is_fast_when_labels_almost_match_everywhere():
    labels = ["a " * 40 + str(index) for index in range(100)]
    task = TaskDefinition(template="{text} " + "a " * 20_000 + " ".join(labels), labels=labels)
    assert measure_cpu_time(task.format_options) < MAX_CPU_TIME_S
    assert task.format_options() == ""


def test_template_syntax_matches_backtracking_regex():
    oracle = re.compile(r'\{\{|\}\}|\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}|[{}]')
    for characters in itertools.product('{}"\n a', repeat=5):
        template = "{text}" + "".join(characters)
        matches = list(oracle.finditer(template))
        if any(match[0] in ("{", "}") for match in matches):
            with pytest.raises(ValidationError, match="braces"):
                TaskDefinition(template=template)
            continue
        values = {match[1]: f"<{match[1]}>" for match in matches if match[1]}
        assert TaskDefinition(template=template).fields == list(values)
        assert fill_template(template, values) == oracle.sub(
            lambda match: f"<{match[1]}>" if match[1] else match[0][0], template
        )


def test_label_search_matches_case_insensitive_regex():
    rng = random.Random(0)
    alphabet = "aAsSßiIıİσς_ .-"
    for _ in range(3000):
        template = "{x}" + "".join(rng.choices(alphabet, k=12))
        label = "".join(rng.choices(alphabet, k=rng.randint(1, 2)))
        is_named = re.search(rf"(?<!\w){re.escape(label)}(?!\w)", template, re.IGNORECASE)
        assert TaskDefinition(template=template).format_options([label]) == (
            "" if is_named else f"\nOPTIONS:\n- {label}"
        )


def test_file_entries_match_backtracking_regex():
    oracle = re.compile(r"([-+~>=])(.{1,1024}?)(\(\d+%\))?\+\d+/-\d+(?:@\{[^}]{0,1024}\})?(?: |$)")
    rng = random.Random(0)
    tokens = ["+", "~", "a", "→", " ", "(90%)", "+1/-2", "+1/-2 ", "@{f}", "b" * 511]
    for _ in range(1000):
        files = "".join(rng.choices(tokens, k=12))
        expected = []
        for match in oracle.finditer(files):
            expected += match[2].split("→", 1) if match[3] else [match[2]]
        assert extract_hashes_and_paths(f"{COMMIT_PREFIX}Ann(a+c) :: Fix | {files}")[1] == list(dict.fromkeys(expected))


def test_duplicate_label_is_named():
    with pytest.raises(ValidationError, match=r"duplicate label 'spam' \(case-insensitive\)"):
        TaskDefinition(labels=["ham", "Spam", "SPAM"])
