"""Calibrate `passage-question` on 70% of BoolQ's titles, and check the certificate on the other 30%."""

import json
import time
from pathlib import Path

from scipy.stats import binomtest

from benchmarks.support.arguments import build_parser
from benchmarks.support.data import is_held_out, read_boolq, read_jsonl, write_jsonl
from deployments.cli.main import main as run_cli

ALPHA = 0.05


def report_disagreements(verdicts: list[dict]) -> None:
    """Print the served share, each label's disagreement with the reference, and the accuracy on BoolQ's answers."""
    served = [row for row in verdicts if row["served_by"] == "quantized"]
    print(f"Served by the stand-in: {len(served)} of {len(verdicts)} ({len(served) / len(verdicts):.1%})")
    for decision in ("YES", "NO"):
        label_rows = [row for row in served if row["decision"] == decision]
        disagreement_count = sum(row["reference_decision"] != decision for row in label_rows)
        p_value = 1.0
        if label_rows:
            p_value = binomtest(disagreement_count, len(label_rows), ALPHA, alternative="greater").pvalue
        print(
            f"{decision}: {disagreement_count} of {len(label_rows)} differ from the reference; "
            f"p = {p_value:.3f} for a rate above {ALPHA}"
        )
    for name, column in [("cascade", "decision"), ("reference", "reference_decision")]:
        correct_count = sum((row[column] == "YES") == row["answer"] for row in verdicts)
        print(f"Accuracy of the {name}: {correct_count / len(verdicts):.1%}")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="verifier")
    options = parser.parse_args()
    output_directory = options.out
    service_arguments = ["--url", options.url, "--model", options.model]
    task_arguments = [*service_arguments, "--task", "passage-question"]

    rows = read_boolq(options.data)
    test_rows = [row for row in rows if is_held_out(row)]
    train_path = output_directory / "train.jsonl"
    test_path = output_directory / "test.jsonl"
    output_directory.mkdir(parents=True, exist_ok=True)
    write_jsonl(train_path, [row for row in rows if not is_held_out(row)])
    write_jsonl(test_path, test_rows)

    train_directory = output_directory / "train"
    test_directory = output_directory / "test"
    run_cli(["calibrate", *task_arguments, str(train_path), "--group", "title", "--out", str(train_directory)])
    run_cli(["load", *service_arguments, str(train_directory)])
    # The second calibration runs only for its records, which have the reference's decision for every test row.
    run_cli(["calibrate", *task_arguments, str(test_path), "--out", str(test_directory)])
    records = read_jsonl(test_directory / "records.jsonl")
    included_rows = [row | record for row, record in zip(test_rows, records, strict=True) if "excluded" not in record]

    input_path = output_directory / "readable.jsonl"
    output_path = output_directory / "decided.jsonl"
    columns = ("passage", "question", "answer", "reference_decision")
    write_jsonl(input_path, [{column: row[column] for column in columns} for row in included_rows])
    start_time = time.perf_counter()
    run_cli(["verify", *task_arguments, str(input_path), "--alpha", str(ALPHA), "--out", str(output_path)])
    cascade_s = time.perf_counter() - start_time

    verdicts = read_jsonl(output_path)
    print(f"\nHeld out: {len(test_rows)} rows, {len(test_rows) - len(verdicts)} excluded as too long")
    report_disagreements(verdicts)
    run_summary = json.loads((test_directory / "run.json").read_text())
    reference_s = run_summary["seconds_per_row"]["reference"] * len(verdicts)
    speedup = reference_s / cascade_s
    print(f"Cascade {cascade_s:.1f} s, reference only {reference_s:.1f} s: {speedup:.2f}x its throughput")


if __name__ == "__main__":
    main()
