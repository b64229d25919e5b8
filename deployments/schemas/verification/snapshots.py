"""Model snapshots: the `model` values of an endpoint's replies, normalized so that spelling is not a change.

An endpoint may alternate between snapshots, so a fingerprint stores a set of them, as a comma-separated string.
"""

import re
from collections.abc import Iterable

_MAX_NAME_LENGTH = 100
_SEPARATORS = re.compile(r"[^a-z0-9]+")
_DASHED_DATE = re.compile(r"-(20\d\d)-(\d\d)-(\d\d)$")
_DATE = re.compile(r"-20\d{6}$")


def normalize_model_name(model: str) -> str:
    """Return a provider's model version name in canonical form: "openai/GPT-4o-2024-08-06" is "gpt-4o-20240806"."""
    name = model[-_MAX_NAME_LENGTH:].replace("\\", "/").rstrip("/").rpartition("/")[2].lower()
    name = name.removesuffix(".gguf").removesuffix(":latest")
    name = _SEPARATORS.sub("-", name).strip("-")
    return _DASHED_DATE.sub(r"-\1\2\3", name)


def join_snapshots(names: Iterable[str]) -> str | None:
    """Return model version names as a sorted, comma-separated string, or None if there are none.

    An undated alias is omitted if `names` also has a dated form of that alias.
    """
    unique_names = set(names)
    aliases = {_remove_date(name) for name in unique_names if _DATE.search(name)}
    return ",".join(sorted(unique_names - aliases)) or None


def merge_snapshots(*snapshots: str | None) -> str | None:
    """Return the union of comma-separated sets of model version names, or None if all are empty."""
    return join_snapshots(name for snapshot in snapshots if snapshot for name in snapshot.split(","))


def find_new_snapshots(baseline: str, current: str) -> list[str]:
    """Return the model version names in `current` that `baseline` lacks. Both are comma-separated.

    An undated alias matches each of its dated forms.
    """
    baseline_names = set(baseline.split(","))
    known_names = baseline_names | {_remove_date(name) for name in baseline_names}
    return [name for name in current.split(",") if name not in known_names and _remove_date(name) not in baseline_names]


def _remove_date(name: str) -> str:
    return _DATE.sub("", name)
