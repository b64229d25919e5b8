"""Splits documents into windows, and preselects windows by lexical overlap so that the reranker scores few."""

import re
from collections import Counter
from typing import NamedTuple

from deployments.operations.answer.sentences import split_windows

WINDOW_CHARACTERS = 600  # in a longer window, a reranker misses a single relevant sentence
_MAX_QUERY_CHARACTERS = 4 * WINDOW_CHARACTERS
_STEM_LENGTH = 6
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # each CJK character counts as a word


class Window(NamedTuple):
    document_index: int
    text: str
    stems: frozenset[str]


def split_document(document_index: int, text: str) -> list[Window]:
    return [Window(document_index, part, extract_stems(part)) for part in split_windows(text, WINDOW_CHARACTERS)]


def extract_stems(text: str) -> frozenset[str]:
    """Return the set of the first `_STEM_LENGTH` characters of each word, in lowercase."""
    return frozenset(word[:_STEM_LENGTH] for word in _WORD.findall(text.lower()))


def select_similar_windows(query: str, windows: list[Window], max_count: int) -> list[Window]:
    """Return the `max_count` windows that share the most stems with `query`, weighted by inverse frequency."""
    if len(windows) <= max_count:
        return windows
    query_stems = extract_stems(query[:_MAX_QUERY_CHARACTERS])
    window_counts = Counter(stem for window in windows for stem in query_stems & window.stems)

    def score_overlap(window: Window) -> float:
        return sum(1 / window_counts[stem] for stem in query_stems & window.stems)

    return sorted(windows, key=score_overlap, reverse=True)[:max_count]
