"""Compare the quantized stand-in's cascade with its reference only, on long rows and on short rows."""

import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.support.arguments import build_parser
from benchmarks.support.client import PostFunction, make_post_function
from benchmarks.support.data import is_held_out, read_boolq, read_csv, write_jsonl
from benchmarks.support.timing import compare_throughput
from deployments.cli.main import main as run_cli

HEADLINE_TEMPLATE = "{text}\n\nIs this about business or technology?\nAnswer yes or no."
PARTS = ["boolq", "headlines", "shuffle"]


def calibrate_headlines(url: str, items: list[dict]) -> None:
    """Calibrate the `headline` task on `items`, and load its certificate."""
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory) / "rows.jsonl"
        output_directory = f"{directory}/out"
        write_jsonl(input_path, [item["fields"] for item in items])
        task_arguments = ["--task", "headline", "--template", HEADLINE_TEMPLATE]
        run_cli(["calibrate", "--url", url, *task_arguments, str(input_path), "--out", output_directory])
        run_cli(["load", "--url", url, output_directory])


def compare_with_reference(post: PostFunction, task: str, items: list[dict]) -> None:
    """Print the throughput of the cascade and of the reference, with 32 items and with 1 item in each request."""
    verdicts: list[dict] = []
    reference_only = {"roles": ["reference"]}
    barrier_item = {"fields": dict.fromkeys(items[0]["fields"], "a")}

    def run_round(path, options, offset, batch_size, request_count, round_index):
        item_count = batch_size * request_count
        round_start = offset + round_index * item_count
        for start in range(round_start, round_start + item_count, batch_size):
            reply = post(path, {"task": task, "items": items[start : start + batch_size], **options})
            verdicts.extend(reply.get("results", []))
        # Wait for the pending audits, so that they are not timed as part of the next runner.
        post("/v1/measure", {"task": task, "items": [barrier_item], **reference_only})
        return item_count

    for offset, batch_size, request_count in [(0, 32, 2), (400, 1, 16)]:
        verdicts.clear()
        runners = {
            "cascade": partial(run_round, "/v1/verify", {}, offset, batch_size, request_count),
            "reference": partial(run_round, "/v1/measure", reference_only, offset, batch_size, request_count),
        }
        compare_throughput(f"{task}, {batch_size} a request", "prompts/s", runners)
        print(f"  {sum(not verdict['escalate'] for verdict in verdicts)} of {len(verdicts)} served by the stand-in")


def measure_batch_invariance(post: PostFunction, task: str, items: list[dict]) -> None:
    """Print how many verdicts differ between single-item requests and shuffled batches of 25."""

    def verify_batches(index_batches: list[list[int]]) -> dict[int, dict]:
        verdicts: dict[int, dict] = {}
        for indices in index_batches:
            reply = post("/v1/verify", {"task": task, "alpha": 0.01, "items": [items[index] for index in indices]})
            verdicts.update(zip(indices, reply["results"], strict=True))
        return verdicts

    order = random.Random(0).sample(range(len(items)), len(items))
    unbatched = verify_batches([[index] for index in range(len(items))])
    batched = verify_batches([order[start : start + 25] for start in range(0, len(order), 25)])
    change_reasons = [
        batched[index]["reason"]
        for index in unbatched
        if any(unbatched[index][key] != batched[index][key] for key in ("decision", "served_by"))
    ]
    max_difference = max(abs(unbatched[index]["margin"] - batched[index]["margin"]) for index in unbatched)
    served_count = sum(not verdict["escalate"] for verdict in unbatched.values())
    print(
        f"{len(items)} prompts, {served_count} served: {len(change_reasons)} changed in shuffled batches "
        f"{change_reasons}; margins differ by up to {max_difference:.1g}"
    )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    post = make_post_function(options.url)
    headlines = [{"fields": {"text": row["text"]}} for row in read_csv(options.data / "agnews" / "rows.csv")]
    if "boolq" in options.only:
        rows = [row for row in read_boolq(options.data) if is_held_out(row) and len(row["passage"]) < 1500]
        items = [{"fields": {"passage": row["passage"], "question": row["question"]}} for row in rows]
        compare_with_reference(post, "passage-question", items)
    if {"headlines", "shuffle"} & set(options.only):
        calibrate_headlines(options.url, headlines[1000:2000])
    if "headlines" in options.only:
        compare_with_reference(post, "headline", headlines[2000:])
    if "shuffle" in options.only:
        measure_batch_invariance(post, "headline", headlines[3000:])


if __name__ == "__main__":
    main()
