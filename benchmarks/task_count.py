"""Measure the CPU time of a decision with 2 loaded tasks and with 200. Starts Ray on loopback."""

import argparse
import base64
import json
import tempfile
import time
from pathlib import Path

from benchmarks.support.client import send_requests
from benchmarks.support.data import write_jsonl
from tests.support.cluster import Cluster
from tests.support.endpoint import Endpoint
from tests.support.topics import KEYWORDS_BY_LABEL, TEMPLATE, get_topic, make_story

TASK_COUNTS = (2, 200)
CLIENT_COUNTS = (1, 32)


def calibrate_task(cluster: Cluster) -> dict:
    """Calibrate a words-only task, and return the body of its load request."""
    rows_path = cluster.directory / "rows.jsonl"
    write_jsonl(rows_path, [{"Story text": make_story(seed)} for seed in range(1500)])
    output_directory = cluster.directory / "out"
    task_options = ["--task", "topic", "--template", TEMPLATE, "--labels", ",".join(KEYWORDS_BY_LABEL)]
    cluster.run_command("calibrate", "--learn", *task_options, rows_path, "--out", output_directory)
    return {
        "certificate": json.loads((output_directory / "certa_thresholds.json").read_text()),
        "weights": base64.b64encode((output_directory / "stand_ins.safetensors").read_bytes()).decode(),
    }


def read_cpu_seconds(cluster: Cluster) -> float:
    """Return the CPU time that the routers and the ledger have used."""
    return sum(sum(replica.cpu_times()[:2]) for name in ("router", "ledger") for replica in cluster.find_replicas(name))


def measure_decisions(cluster: Cluster, task_count: int, client_count: int, request_count: int) -> None:
    """Send single-row requests to the tasks round-robin, and print the CPU time and rate of the decisions."""
    bodies = [
        {"task": f"task-{index % task_count}", "fields": {"Story text": make_story(10_000 + index)}}
        for index in range(request_count)
    ]
    url = f"{cluster.url}/v1/verify"
    send_requests(url, bodies[: 4 * task_count], client_count)
    cpu_seconds_before = read_cpu_seconds(cluster)
    start_time = time.perf_counter()
    verdicts = send_requests(url, bodies, client_count)
    rate = request_count / (time.perf_counter() - start_time)
    cpu_ms = 1000 * (read_cpu_seconds(cluster) - cpu_seconds_before) / request_count
    served_share = sum(not verdict["escalate"] for verdict in verdicts) / request_count
    print(
        f"{task_count} tasks, {client_count} clients: {cpu_ms:.2f} ms of CPU a decision, {rate:.0f} decisions/s, "
        f"{served_share:.0%} served",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4000, help="for each measurement (default: %(default)s)")
    parser.add_argument("--routers", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Endpoint(get_topic) as endpoint:
        verifier = {"kind": "verifier", "reference": {"endpoint": endpoint.url, "model": "labels"}}
        with Cluster(Path(directory), {"models": {"verifier": verifier}, "routers": options.routers}) as cluster:
            load_body = calibrate_task(cluster.wait_until_ready())
            loaded_count = 0
            for task_count in TASK_COUNTS:
                for index in range(loaded_count, task_count):
                    certificate = load_body["certificate"] | {"task": f"task-{index}"}
                    cluster.post("/v1/certificates", load_body | {"task": f"task-{index}", "certificate": certificate})
                loaded_count = task_count
                for client_count in CLIENT_COUNTS:
                    measure_decisions(cluster, task_count, client_count, options.requests)


if __name__ == "__main__":
    main()
