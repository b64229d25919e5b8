"""A temporary service whose reference is a loopback endpoint that answers with a data set's labels."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.support.verdicts import read_verdicts
from deployments.tables.writing import write_rows
from tests.support import model_sets
from tests.support.cluster import Cluster
from tests.support.endpoint import Endpoint

_QUESTION = "\n\nWhat does this customer want?"


class LabeledService:
    def __init__(self, cluster: Cluster, endpoint: Endpoint, answers: dict[str, str]) -> None:
        self.cluster = cluster
        self.endpoint = endpoint
        self.answers = answers  # the endpoint's label for each text

    def calibrate_and_load(self, task: str, texts: list[str], labels: list[str] | None) -> None:
        """Run `calibrate --learn` with default options. `labels` is None for a YES/NO task."""
        input_path = self.cluster.directory / "rows.jsonl"
        output_directory = self.cluster.directory / task
        write_rows(input_path, [{"text": text, "answer": self.answers[text]} for text in texts])
        arguments = ["--task", task, "--template", "{text}" + _QUESTION, "--answers", "answer"]
        if labels:
            arguments += ["--labels", ",".join(labels)]
        start_time = time.perf_counter()
        process = self.cluster.run_command("calibrate", "--learn", *arguments, input_path, "--out", output_directory)
        print(f"\n{task}\n{process.stdout}\nCalibrated in {time.perf_counter() - start_time:.0f} s", flush=True)
        self.cluster.run_command("load", output_directory)

    def verify_texts(self, task: str, texts: list[str]) -> list[dict]:
        """Run `appellate verify` on `texts`, and return their verdicts."""
        input_path = self.cluster.directory / "new.jsonl"
        output_path = self.cluster.directory / "decided.jsonl"
        write_rows(input_path, [{"text": text} for text in texts])
        self.cluster.run_command("verify", "--task", task, input_path, "--out", output_path)
        return read_verdicts(output_path)


@contextmanager
def start_labeled_service(audit_rate: float = 0.02) -> Iterator[LabeledService]:
    """Start a cluster and its mock endpoint. The caller fills the service's `answers` before it calibrates."""
    answers: dict[str, str] = {}
    with (
        tempfile.TemporaryDirectory() as directory,
        Endpoint(lambda prompt: answers[prompt.partition(_QUESTION)[0]]) as endpoint,
    ):
        reference = {"endpoint": endpoint.url, "model": "labels"}
        models = {
            "embedder": {"kind": "embedder", "model": model_sets.EMBEDDER},
            "verifier": {"kind": "verifier", "reference": reference, "audit": {"rate": audit_rate}},
        }
        with Cluster(Path(directory), {"models": models}) as cluster:
            yield LabeledService(cluster.wait_until_ready(), endpoint, answers)
