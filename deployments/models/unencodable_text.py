"""Detects text that a tokenizer maps to its unknown token.

Words are counted, not tokens: one unknown token can replace a whole sentence, and a tokenizer that has half of an
alphabet damages almost every word written in it.
"""

import re
import unicodedata
from itertools import groupby

from deployments.common.errors import UnencodableTextError
from deployments.engine.tokenizer import TextTokenizer

_CJK = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_COMBINING_MARKS = r"\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f"  # accents, and Hebrew and Arabic vowels
# Chinese and Japanese have no spaces, so each character counts as a word. So does a run of symbols, such as emoji.
_WORD = re.compile(rf"[{_CJK}]|(?:[^\W{_CJK}]|[{_COMBINING_MARKS}])+|[^\w\s]+")
# A run of unencodable words is a passage, and not a quoted name, if it has at least _MIN_PASSAGE_WORDS and either
# exceeds _MAX_RUN_SHARE of the text's words or has more than _MAX_RUN_WORDS.
_MIN_PASSAGE_WORDS = 4
_MAX_RUN_SHARE = 0.2
_MAX_RUN_WORDS = 32


def check_encodable(tokenizer: TextTokenizer, text: str, parameter: str, *, check_passages: bool = False) -> None:
    """Raise UnencodableTextError if more than half of the words of `text` contain an unknown token.

    With `check_passages`, also raises for an unencodable passage in otherwise encodable text, such as a whole prompt.
    """
    word_flags = _flag_unencodable_words(tokenizer, text)
    unencodable_count = sum(word_flags)
    if 2 * unencodable_count > len(word_flags) or (check_passages and _has_unencodable_passage(word_flags)):
        raise UnencodableTextError(
            f"{parameter}: the model's tokenizer cannot encode {unencodable_count} of its {len(word_flags)} words; "
            "use a model that supports this language or these symbols"
        )


def _flag_unencodable_words(tokenizer: TextTokenizer, text: str) -> list[bool]:
    """Return whether each word contains an unknown token, or an empty list if no token is unknown."""
    unknown_offsets = tokenizer.find_unknown_offsets(text)
    if not unknown_offsets:
        return []
    word_flags = []
    for word in _WORD.finditer(text):
        if not _is_punctuation(word[0]):
            word_flags.append(not unknown_offsets.isdisjoint(range(*word.span())))
    return word_flags


def _is_punctuation(word: str) -> bool:
    return all(unicodedata.category(character).startswith("P") for character in word)


def _has_unencodable_passage(word_flags: list[bool]) -> bool:
    """Return whether the longest run of unencodable words (True in `word_flags`) is too long to be a quoted name."""
    run_lengths = [len(list(run)) for is_unknown, run in groupby(word_flags) if is_unknown]
    longest_run = max(run_lengths, default=0)
    max_run = min(_MAX_RUN_SHARE * len(word_flags), _MAX_RUN_WORDS)
    return longest_run >= _MIN_PASSAGE_WORDS and longest_run > max_run
