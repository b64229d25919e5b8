"""Lenient validation: how the routes of other servers' protocols treat a request field that no schema declares."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher, get_close_matches
from typing import Any, NamedTuple

_MIN_SIMILARITY = 0.82  # difflib's ratio: `max_token` is similar to `max_tokens`, but `top_a` is not to `top_p`
_MAX_TYPO_EDITS = 2  # `reasoning_format` is similar to `reasoning_effort`, but is another word
_MAX_IGNORED_FIELDS = 64
_MAX_NAME_LENGTH = 64
DEFAULT_NEUTRAL_VALUES: tuple[Any, ...] = (False, "", [], {})


class UnsupportedField(NamedTuple):
    """Another server's field that is not implemented here. Only a neutral value, which has no effect, is accepted."""

    feature: str
    neutral_values: tuple[Any, ...] = DEFAULT_NEUTRAL_VALUES


@dataclass
class LenientValidation:
    """The pydantic validation context under which a `RequestModel` ignores unknown fields. Use one per request."""

    ignored_fields: set[str] = field(default_factory=set)

    def remove_unknown_fields(
        self, content: dict[str, Any], known_names: Collection[str], unsupported: Mapping[str, UnsupportedField]
    ) -> dict[str, Any]:
        """Return the known fields of `content`, and add the names of unknown ones to `ignored_fields`.

        Raise `ValueError` for a misspelled name, or for an `unsupported` field whose value would have an effect.
        """
        known_fields = {}
        for name, value in content.items():
            if name in known_names:
                known_fields[name] = value
            elif name not in unsupported:
                self._ignore_field(name[:_MAX_NAME_LENGTH], known_names)
            elif value not in unsupported[name].neutral_values:
                raise ValueError(f"{name}: {unsupported[name].feature} is not supported")
        return known_fields

    def _ignore_field(self, name: str, known_names: Collection[str]) -> None:
        """Add `name` to `ignored_fields`. Raise `ValueError` if `name` misspells a known name, or the set is full."""
        if name in self.ignored_fields:
            return
        if correction := _find_typo_correction(name, known_names):
            raise ValueError(f"{name}: there is no such field; did you mean {correction}?")
        if len(self.ignored_fields) == _MAX_IGNORED_FIELDS:
            raise ValueError(f"the request has over the limit of {_MAX_IGNORED_FIELDS} unknown fields")
        self.ignored_fields.add(name)


def _find_typo_correction(name: str, known_names: Collection[str]) -> str | None:
    """Return the known name of which `name` is a misspelling, if any."""
    normalized_name = _normalize_name(name)
    originals = {_normalize_name(known_name): known_name for known_name in known_names}
    for candidate in get_close_matches(normalized_name, originals, cutoff=_MIN_SIMILARITY):
        if _count_edits(normalized_name, candidate) <= _MAX_TYPO_EDITS:
            return originals[candidate]
    return None


def _count_edits(source: str, target: str) -> int:
    """Count the characters that are inserted, deleted or replaced."""
    return sum(
        max(source_end - source_start, target_end - target_start)
        for tag, source_start, source_end, target_start, target_end in SequenceMatcher(a=source, b=target).get_opcodes()
        if tag != "equal"
    )


def _normalize_name(name: str) -> str:
    """Return `name` in lowercase, without underscores and hyphens."""
    return name.lower().replace("_", "").replace("-", "")
