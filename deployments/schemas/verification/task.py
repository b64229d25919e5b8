"""A task definition: the template that turns a request's fields into a prompt, and the allowed labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator

from deployments.schemas.base import Text

MAX_LABELS = 500
YES_NO = ("YES", "NO")  # the decisions of a task without labels
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
Labels = Annotated[list[Label], Field(min_length=2, max_length=MAX_LABELS)]
# An escaped brace, a field with a non-blank name (group 1), or an unmatched brace. It never backtracks.
_BRACES = re.compile(r'\{\{|\}\}|\{([^\S\n]*+[^{}"\s][^{}"\n]*+)\}|[{}]')


class TaskDefinition(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    template: Annotated[Text, Field(max_length=100_000)] | None = None
    labels: Labels | None = None
    chat: bool = False

    @property
    def fields(self) -> list[str]:
        """The distinct `{field}` names in the template, in order."""
        return list(dict.fromkeys(match[1] for match in _BRACES.finditer(self.template or "") if match[1]))

    @property
    def decisions(self) -> list[str]:
        """The task's labels, or YES and NO if it has none."""
        return self.labels or list(YES_NO)

    def format_options(self, answers: Sequence[str] | None = None) -> str:
        """Return the list of answers to append to the prompt, or "" if the template already contains them all."""
        return _format_options(self.template or "", tuple(answers or self.labels or ()))

    @field_validator("template")
    @classmethod
    def _validate_braces(cls, template: str | None) -> str | None:
        if any(match[0] in ("{", "}") for match in _BRACES.finditer(template or "")):
            raise ValueError("braces must enclose a field name; write {{ and }} for literal braces")
        return template

    @model_validator(mode="after")
    def _validate_definition(self) -> Self:
        if self.template is not None and not self.fields:
            raise ValueError("template needs at least one {field}")
        if self.chat and self.template is None:
            raise ValueError("chat applies to a template")
        for label, count in Counter(map(str.casefold, self.labels or [])).items():
            if count > 1:
                raise ValueError(f"labels: duplicate label {label!r} (case-insensitive)")
        return self


def fill_template(template: str, fields: Mapping[str, str]) -> str:
    """Substitute `fields` into `template`. Unlike `str.format`, this accepts any column name as a field name."""
    # A match without a field name is an escaped brace, which becomes a single brace.
    return _BRACES.sub(lambda match: fields[match[1]] if match[1] else match[0][0], template)


@lru_cache(maxsize=256)
def _format_options(template: str, answers: tuple[str, ...]) -> str:
    """Return an "OPTIONS:" list of `answers`, or "" if `template` has each as a whole word, ignoring case."""
    encoded_template = _encode_for_word_search(template)
    if all(_encode_for_word_search(answer) in encoded_template for answer in answers):
        return ""
    return "\nOPTIONS:" + "".join(f"\n- {answer}" for answer in answers)  # the layout that Flan models were tuned on


def _encode_for_word_search(text: str) -> str:
    r"""Encode `text` so that `in` matches as `(?<!\w)text(?!\w)` does with `re.IGNORECASE`, but in linear time.

    Characters become uppercase, which frees lowercase letters as markers: "s" where a match may start, "e" where it
    may end, and "w" after a word character, whose uppercase form may be several characters.
    """
    encodings = {}
    for character in set(text):
        uppercase = character.lower()[0].upper()
        is_word_character = character.isalnum() or character == "_"
        encodings[ord(character)] = f"{uppercase}w" if is_word_character else f"e{uppercase}s"
    return f"s{text.translate(encodings)}e"
