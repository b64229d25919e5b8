"""Calibrate on the first 3,000 rows of AG News, and time the other 1,000 with and without the cascade."""

import time
from pathlib import Path

import httpx

from benchmarks.support.arguments import build_parser
from benchmarks.support.client import make_post_function
from benchmarks.support.data import read_csv
from benchmarks.support.verdicts import read_verdicts, report_held_out
from deployments.cli.main import main as run_cli
from deployments.tables.writing import write_rows

TASK_ARGUMENTS = [
    "--task",
    "topic",
    "--labels",
    "World,Sports,Business,Science",
    "--template",
    "{text} Which topic is this?",
]
REFERENCE_ONLY_ALPHA = 0.0001  # below every certified level, so that all rows go to the reference


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--single-rows", action="store_true", help="also time one request per row")
    options = parser.parse_args()
    output_directory = options.out
    url_arguments = ["--url", options.url]
    post = make_post_function(options.url)
    rows = read_csv(options.data / "agnews" / "rows.csv")
    held_out = rows[3000:]
    calibration_path = output_directory / "news.csv"
    held_out_path = output_directory / "new.csv"
    write_rows(calibration_path, rows[:3000])
    write_rows(held_out_path, held_out)
    file_arguments = [str(calibration_path), "--gold", "topic", "--out", str(output_directory)]
    run_cli(["calibrate", "--learn", *TASK_ARGUMENTS, *file_arguments, *url_arguments])
    run_cli(["load", str(output_directory), *url_arguments])

    def verify_file(alpha):
        output_path = output_directory / f"decided-{alpha}.jsonl"
        arguments = ["--task", "topic", str(held_out_path), "--alpha", str(alpha), "--out", str(output_path)]
        run_cli(["verify", *arguments, *url_arguments])
        return read_verdicts(output_path)

    def verify_single_rows(alpha):
        return [
            post("/v1/verify", {"task": "topic", "fields": {"text": row["text"]}, "alpha": alpha}) for row in held_out
        ]

    def count_audits():
        tasks = httpx.get(f"{options.url}/v1/certificates").json()["tasks"]
        [task] = [task for task in tasks if task["task"] == "topic"]
        return sum(level["bounds"]["*"]["audits"] for level in task["levels"])

    for verify_rows in [verify_file, verify_single_rows] if options.single_rows else [verify_file]:
        results = {}
        durations = {}
        initial_audit_count = count_audits()
        for alpha in (0.05, REFERENCE_ONLY_ALPHA):
            start_time = time.perf_counter()
            results[alpha] = verify_rows(alpha)
            # The reference serves calls in order, so this call waits for the pending audits.
            post("/v1/verify", {"task": "topic", "items": [{"fields": {"text": "."}}], "alpha": REFERENCE_ONLY_ALPHA})
            durations[alpha] = time.perf_counter() - start_time
        audit_count = count_audits() - initial_audit_count
        speedup = durations[REFERENCE_ONLY_ALPHA] / durations[0.05]
        print(
            f"\n{verify_rows.__name__}: cascade {durations[0.05]:.1f} s with {audit_count} audits, "
            f"reference only {durations[REFERENCE_ONLY_ALPHA]:.1f} s: {speedup:.1f}x as fast"
        )
        report_held_out(results[0.05], [result["decision"] for result in results[REFERENCE_ONLY_ALPHA]])
    for name, verdicts in [("cascade", results[0.05]), ("reference", results[REFERENCE_ONLY_ALPHA])]:
        correct_count = sum(result["decision"] == row["topic"] for result, row in zip(verdicts, held_out, strict=True))
        print(f"Accuracy of the {name}: {correct_count / len(held_out):.1%}")


if __name__ == "__main__":
    main()
