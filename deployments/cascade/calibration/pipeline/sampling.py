"""Selects the rows that a calibration uses, and puts them in their fixed random order."""

from dataclasses import dataclass
from typing import Any

from deployments.cascade.calibration.pipeline.duplicates import find_duplicate_clusters
from deployments.cascade.calibration.pipeline.inputs import InputRow
from deployments.cascade.calibration.run import Sample
from deployments.schemas.verification.fingerprint import hash_json
from deployments.schemas.verification.messages import Prompt


@dataclass(frozen=True)
class RowSample:
    rows: list[InputRow]  # in random order; no two are duplicates or in one group
    duplicate_lines: list[int]
    metadata: dict[str, Any]  # for the certificate's `calibration`


def find_duplicate_rows(rows: list[InputRow]) -> dict[int, int]:
    """Map the line of each duplicate to the line of the row that represents its cluster.

    The representative depends on neither the order of the rows nor any model's answer. Clusters do not join groups,
    since one text that many groups share, such as "N/A", would then leave a single group.
    """

    def get_priority(row: InputRow) -> tuple[bool, str]:
        return row.precomputed_answer is None, hash_json([row.prompt_hash, row.group])

    rows = sorted(rows, key=get_priority)
    cluster_ids = find_duplicate_clusters([_list_fields(row.prompt) for row in rows])
    representative_lines: dict[int, int] = {}
    duplicates = {}
    for row, cluster_id in zip(rows, cluster_ids, strict=True):
        if representative_lines.setdefault(cluster_id, row.line) != row.line:
            duplicates[row.line] = representative_lines[cluster_id]
    return duplicates


def sample_rows(rows: list[InputRow], group_column: str | None) -> RowSample:
    """Return `rows` in a fixed random order, with one row per duplicate cluster and per group.

    No train/test split or cross-fitting fold can then separate a cluster's rows.
    """
    duplicates = find_duplicate_rows(rows)
    distinct_rows = sorted((row for row in rows if row.line not in duplicates), key=lambda row: row.prompt_hash)
    hashes = [row.prompt_hash for row in distinct_rows]
    sample = Sample.from_rows(hashes, hashes, [row.group for row in distinct_rows], group_column)
    return RowSample([distinct_rows[index] for index in sample.order], sorted(duplicates), sample.metadata)


def _list_fields(prompt: Prompt) -> list[str]:
    if prompt.fields:
        return [value for _, value in sorted(prompt.fields.items())]
    if prompt.messages:
        return [message.content for message in prompt.messages]
    return [prompt.text]
