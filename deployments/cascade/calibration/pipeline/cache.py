"""Stores each model's predictions in an append-only file, so that a rerun pays for no row again."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from deployments.cascade.calibration.pipeline.inputs import PromptResult, create_item_error
from deployments.common.errors import PERMANENT_ITEM_ERROR_CODES
from deployments.schemas.verification.fingerprint import ModelFingerprint, hash_json
from deployments.schemas.verification.messages import LabelPrediction, Role
from deployments.schemas.verification.snapshots import find_new_snapshots

Entry = dict[str, Any]


class PredictionCache:
    """One model's results, by prompt hash. The file has one JSON object a line, and no prompt text.

    An entry applies if its `fingerprint` and `endpoint` are the model's. Older entries have no `endpoint` and
    no `snapshot`, and match any. An entry with `invalidated` discards the earlier entries that apply.
    """

    def __init__(self, path: Path, role: Role, model: ModelFingerprint) -> None:
        self._path = path
        self._role = role
        self._decision_key = "reference_decision" if role == "reference" else "decision"
        # The quantized model's margins also depend on the kernels, which its probes identify.
        self._stamp = hash_json([role, model.get_exact_fields() if role == "reference" else model.model_dump()])[:16]
        self._endpoint = model.endpoint
        self._entries: dict[str, Entry] = {}
        self._load_entries()

    def __contains__(self, prompt_hash: str) -> bool:
        return prompt_hash in self._entries

    def get_prediction(self, prompt_hash: str) -> LabelPrediction:
        """Return the cached decision or error, or an empty `LabelPrediction` if there is no entry."""
        entry = self._entries.get(prompt_hash, {})
        if "code" in entry:
            return LabelPrediction(error=create_item_error(entry["code"], entry["error"]))
        if not entry.get(self._decision_key):
            return LabelPrediction()
        return LabelPrediction(entry[self._decision_key], entry.get("margin", 0), entry.get("reference_probabilities"))

    def get_seconds_per_row(self) -> float:
        return fmean(entry[self._role] for entry in self._entries.values() if self._role in entry)

    def add_results(self, results: Mapping[str, PromptResult]) -> None:
        """Cache `results` in memory. Write only the decisions and an endpoint's permanent errors to the file."""
        entries = {prompt_hash: self._create_entry(prompt_hash, result) for prompt_hash, result in results.items()}
        self._entries.update(entries)
        self._append_entries([entry for entry in entries.values() if self._is_persistent(entry)])

    def drop_other_snapshots(self, snapshot: str | None) -> None:
        """Drop, from memory only, each entry that lacks one of the provider's model versions listed in `snapshot`."""
        self._entries = {
            prompt_hash: entry
            for prompt_hash, entry in self._entries.items()
            if not (snapshot and entry.get("snapshot") and find_new_snapshots(entry["snapshot"], snapshot))
        }

    def invalidate_entries(self) -> None:
        """Discard this model's entries, and append a line that makes later runs discard them too."""
        self._entries.clear()
        self._append_entries([{"fingerprint": self._stamp, "endpoint": self._endpoint, "invalidated": True}])

    def _load_entries(self) -> None:
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):  # an interruption may have truncated the line
                entry = json.loads(line)
                if entry["fingerprint"] != self._stamp or entry.get("endpoint") not in (None, self._endpoint):
                    continue
                if entry.get("invalidated"):
                    self._entries.clear()
                else:
                    self._entries[entry["prompt_hash"]] = entry

    def _create_entry(self, prompt_hash: str, result: PromptResult) -> Entry:
        prediction = result.prediction
        entry: Entry = {"prompt_hash": prompt_hash, "fingerprint": self._stamp}
        if self._endpoint and result.fingerprint:
            entry |= {"endpoint": self._endpoint, "snapshot": result.fingerprint.reference.snapshot}
        if prediction.error:
            return entry | {"code": prediction.error.code, "error": str(prediction.error)}
        entry |= {self._decision_key: prediction.decision, self._role: result.seconds}
        if self._role == "reference":
            return entry | {"reference_probabilities": prediction.probabilities}
        return entry | {"margin": prediction.margin}

    def _is_persistent(self, entry: Entry) -> bool:
        """Return whether `entry` belongs in the file: a decision, or an endpoint's permanent error.

        A local model's error costs nothing to repeat, and may depend on a limit that the fingerprint omits.
        """
        return "code" not in entry or ("endpoint" in entry and entry["code"] in PERMANENT_ITEM_ERROR_CODES)

    def _append_entries(self, entries: list[Entry]) -> None:
        """Append `entries` to the file. Each starts with a newline, which ends a truncated last line."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            file.writelines(f"\n{json.dumps(entry)}" for entry in entries)
