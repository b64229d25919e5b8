"""Imports `OUT.partial`, the journal of release 0.1.0: a line with a hash of the run, then one result a line."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from deployments.cli.verify.journal import Item, Journal

IMPORTED_RESULTS = "imported_results"  # a journal counter
_CHUNK_SIZE = 1000


def import_partial_file(
    path: Path, journal: Journal, settings: dict[str, Any], iter_keyed_items: Callable[[], Iterator[tuple[bytes, Item]]]
) -> bool:
    """Move the file's results into `journal`. Return False, and keep the file, if it is from another input."""
    entries = _iter_entries(path)
    if next(entries, None) != _compute_run_hash(settings, (item for _, item in iter_keyed_items())):
        return False
    keys = (key for key, _ in iter_keyed_items())
    results = (entry | {"requested_alpha": settings["alpha"]} for entry in entries)
    keyed_results = (pair for pair in zip(keys, results, strict=False) if journal.get_result(pair[0]) is None)
    while chunk := list(islice(keyed_results, _CHUNK_SIZE)):
        journal.commit(chunk, {IMPORTED_RESULTS: len(chunk)})
    path.unlink()
    return True


def _iter_entries(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:  # the process was killed during this write
                return


def _compute_run_hash(settings: dict[str, Any], items: Iterable[Item]) -> str:
    """Compute `digest([settings, list(items)])` incrementally."""
    run_hash = hashlib.sha256(f"[{json.dumps(settings, sort_keys=True)}, [".encode())
    separator = ""
    for item in items:
        run_hash.update(f"{separator}{json.dumps(item, sort_keys=True)}".encode())
        separator = ", "
    run_hash.update(b"]]")
    return run_hash.hexdigest()
