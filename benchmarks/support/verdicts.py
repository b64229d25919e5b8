"""Read the output of `appellate verify`, and compare it with the reference's answers."""

from pathlib import Path

from benchmarks.support.data import read_jsonl


def read_verdicts(path: Path) -> list[dict]:
    """Return the rows that `appellate verify` wrote, each with an `escalate` field as in an HTTP reply."""
    return [{**row, "escalate": row["served_by"] == "reference"} for row in read_jsonl(path)]


def report_held_out(verdicts: list[dict], answers: list[str]) -> None:
    """Print how many `verdicts` a stand-in served, and how many of those differ from `answers`."""
    disagreements = [
        verdict["decision"] != answer
        for verdict, answer in zip(verdicts, answers, strict=True)
        if not verdict["escalate"]
    ]
    served_count = len(disagreements)
    disagreement_count = sum(disagreements)
    print(
        f"Served {served_count} of {len(verdicts)} ({served_count / len(verdicts):.1%}); "
        f"{disagreement_count} differ ({disagreement_count / max(served_count, 1):.1%})"
    )
