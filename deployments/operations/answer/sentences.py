"""Splits text into sentences, and into overlapping windows of sentences."""

import re

_SENTENCE_BOUNDARY = re.compile(r"(?<![.!?])[.!?]++[\"')\]”’]*+\s+|[。！？]+|\n\s*")
_LIST_NUMBER_OR_ABBREVIATION = re.compile(
    r"(?:^\s*\d+|\b(?:Dr|Mrs?|Ms|Prof|St|Fig|No|vs|approx|al|e\.g|i\.e|U\.S|[A-Z]))$"
)
_LOOKBEHIND_CHARACTERS = 12
_FINAL_PUNCTUATION = re.compile(r"(?:(?<!\d)\.|[!?。！？])[\"')\]”’]*\s*$")  # "2." may be a truncated "2.5"


def split_sentences(text: str) -> list[str]:
    """Return the sentences of `text`. Each non-whitespace character is in exactly one of them."""
    sentences = []
    start = 0
    for boundary in _SENTENCE_BOUNDARY.finditer(text):
        if _is_sentence_end(text, boundary, start):
            sentences.append(text[start : boundary.end()])
            start = boundary.end()
    sentences.append(text[start:])
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def ends_with_complete_sentence(text: str) -> bool:
    return _FINAL_PUNCTUATION.search(text) is not None


def split_windows(text: str, max_length: int) -> list[str]:
    """Return windows of at most `max_length` characters.

    Adjacent windows overlap by one sentence, so that a fact that spans two sentences is in one window.
    """
    if len(text) <= max_length:
        return [text]
    windows: list[list[str]] = [[]]
    window_length = 0
    for segment in _split_segments(text, max_length // 2 - 1):
        if window_length + len(segment) > max_length:
            overlap = windows[-1][-1]
            windows.append([overlap])
            window_length = len(overlap) + 1
        windows[-1].append(segment)
        window_length += len(segment) + 1
    return [" ".join(window) for window in windows]


def _is_sentence_end(text: str, boundary: re.Match[str], sentence_start: int) -> bool:
    """Return False for a period that precedes a lowercase letter, or follows an abbreviation or a list number."""
    if "\n" in boundary[0] or not boundary[0].startswith("."):
        return True
    next_character = text[boundary.end() : boundary.end() + 1]
    preceding_text = text[max(sentence_start, boundary.start() - _LOOKBEHIND_CHARACTERS) : boundary.start()]
    return not (next_character.islower() or _LIST_NUMBER_OR_ABBREVIATION.search(preceding_text))


def _split_segments(text: str, max_length: int) -> list[str]:
    """Return the sentences of `text`, with those over `max_length` split at whitespace, or within a longer word."""
    pattern = re.compile(rf"\S.{{0,{max_length - 1}}}(?!\S)|\S{{{max_length}}}")
    return [segment.rstrip() for sentence in split_sentences(text) for segment in pattern.findall(sentence)]
