"""Measure the peak memory and rows/s of `appellate verify` on a words-only task with a mock endpoint. Starts Ray."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from deployments.tables.writing import stream_rows
from tests.support import topics
from tests.support.cluster import Cluster
from tests.support.endpoint import Endpoint

CALIBRATION_ROW_COUNT = 2000
TEXT_COLUMN = "Story text"
# `ru_maxrss` survives exec, so it would include this process's memory. VmHWM does not.
MEASURED_COMMAND = """
import atexit, pathlib, sys
from deployments.cli.main import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: pathlib.Path(sys.argv[1]).write_text(status.read_text().split("VmHWM:")[1].split()[0]))
main(sys.argv[2:])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--format", choices=["csv", "tsv", "jsonl", "xlsx"], default="csv")
    parser.add_argument("--provider-faults", action="store_true", help="mix in hosted providers' failures and refusals")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Endpoint(topics.get_topic) as endpoint:
        verifier = {"kind": "verifier", "reference": {"endpoint": endpoint.url, "model": "topics"}}
        with Cluster(Path(directory), {"models": {"verifier": verifier}}) as cluster:
            load_task(cluster.wait_until_ready())
            if options.provider_faults:
                endpoint.mix_behaviors(seed=0)
            previous_call_count = endpoint.call_count
            measure_verify(cluster, options.rows, options.format)
            print(f"The endpoint counted {endpoint.call_count - previous_call_count:,} calls.")


def write_stories(path: Path, seeds: range) -> None:
    """Write a table with one synthetic story for each seed."""
    stream_rows(path, [TEXT_COLUMN], ({TEXT_COLUMN: topics.make_story(seed)} for seed in seeds))


def load_task(cluster: Cluster) -> None:
    """Calibrate the `topic` task, and load its certificate."""
    input_path = cluster.directory / "calibration.csv"
    output_directory = cluster.directory / "certificate"
    write_stories(input_path, range(CALIBRATION_ROW_COUNT))
    task_arguments = ["--task", "topic", "--template", topics.TEMPLATE, "--labels", ",".join(topics.KEYWORDS_BY_LABEL)]
    cluster.run_command("calibrate", "--learn", *task_arguments, input_path, "--out", output_directory)
    cluster.run_command("load", output_directory)


def measure_verify(cluster: Cluster, row_count: int, file_format: str) -> None:
    """Run `appellate verify` on `row_count` new rows, and print its throughput and peak memory."""
    input_path = cluster.directory / f"input.{file_format}"
    output_path = cluster.directory / f"output.{file_format}"
    peak_memory_path = cluster.directory / "peak_memory_kib"
    write_stories(input_path, range(CALIBRATION_ROW_COUNT, CALIBRATION_ROW_COUNT + row_count))
    arguments = ["verify", input_path, "--task", "topic", "--out", output_path, "--url", cluster.url]
    command = [sys.executable, "-c", MEASURED_COMMAND, str(peak_memory_path), *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.run(command, env=cluster.environment, check=False)
    duration_s = time.perf_counter() - start_time
    peak_memory_mb = int(peak_memory_path.read_text()) * 1024 / 1e6
    print(
        f"{row_count:,} rows ({input_path.stat().st_size / 1e6:.1f} MB of {file_format}) in {duration_s:.0f} s: "
        f"{row_count / duration_s:,.0f} rows/s, peak memory {peak_memory_mb:.0f} MB, exit status {process.returncode}."
    )


if __name__ == "__main__":
    main()
