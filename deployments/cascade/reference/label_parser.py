"""Finds the label in a model's reply. Only formatting may surround the label, so that it is never guessed."""

import json
from collections.abc import Iterable
from contextlib import suppress

_REASONING_END_TAGS = ("</think>", "</thinking>", "</thought>")
_CODE_FENCE = "```"
_DELIMITERS = {'"': '"', "'": "'", "`": "`", "*": "*", "_": "_", "“": "”"}
_PUNCTUATION = "\"'`*. "
_MAX_FORMATTING_LENGTH = 32


def parse_label(reply: str, labels: Iterable[str], is_truncated: bool = False) -> str | None:
    """Return the label that `reply` names, or None if it names none or may be a truncated longer label.

    Accept `{"label": ...}` or a bare label in any letter case, optionally after reasoning or in a code fence.
    """
    labels_by_key = {label.casefold(): label for label in labels}
    text = _remove_code_fence(_remove_reasoning(reply).strip())
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        text = str(json.loads(text, parse_float=str)["label"])
        is_truncated = False  # the object is complete
    key = _match_label(text.strip().casefold(), list(labels_by_key))
    if key is None:
        return None
    if is_truncated and any(other != key and other.startswith(key) for other in labels_by_key):
        return None  # the reply may be the start of the longer label
    return labels_by_key[key]


def _remove_reasoning(text: str) -> str:
    """Return the text after the last closing reasoning tag. Some chat templates put the opening tag in the prompt."""
    for tag in _REASONING_END_TAGS:
        text = text.rpartition(tag)[2]
    return text


def _remove_code_fence(text: str) -> str:
    if not (text.startswith(_CODE_FENCE) and text.endswith(_CODE_FENCE)):
        return text
    content = text.removeprefix(_CODE_FENCE).removesuffix(_CODE_FENCE)
    language, _, code = content.partition("\n")
    if code.strip() and language.strip().lower() in ("", "json", "text", "txt", "plaintext", "markdown"):
        return code.strip()
    return content.strip()


def _match_label(text: str, labels: list[str]) -> str | None:
    """Return the label that `text` wraps in quotes, emphasis or periods, or None. The longest match wins."""
    if len(text) > max(map(len, labels)) + _MAX_FORMATTING_LENGTH:
        return None
    while text not in labels:
        if len(text) > 2 and _DELIMITERS.get(text[0]) == text[-1]:
            text = text[1:-1].strip()
        elif text.endswith("."):
            text = text[:-1].strip()
        else:
            return _match_unbalanced_label(text, labels)
    return text


def _match_unbalanced_label(text: str, labels: list[str]) -> str | None:
    """Return the label that `text` equals once stripped of punctuation, or None if there is none or it is ambiguous."""
    bare_text = text.strip(_PUNCTUATION)
    candidates = [label for label in labels if label.strip(_PUNCTUATION) == bare_text]
    return bare_text if candidates == [bare_text] else None
