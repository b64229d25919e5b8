"""A task's lifecycle: calibration, loading, the decision log, drift, a cluster restart, and a changed model."""

import hashlib
import hmac
import json
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openpyxl
import pytest

from deployments.cascade.audit.snapshot import MAX_SNAPSHOT_AGE_S
from tests.support import checkpoints
from tests.support.checkpoints import make_text
from tests.support.cluster import BIN, Cluster, wait_until

pytestmark = pytest.mark.slow


def read_jsonl(path):
    return [json.loads(command) for command in path.read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def verify_rows(cluster, rows, **options):
    items = [{"fields": row} for row in rows]
    return cluster.post("/v1/verify", {"task": "note", "items": items, **options})["results"]


def get_task_status(cluster):
    return cluster.http.get("/v1/certificates").json()["tasks"][0]


def list_pending_audits(directory):
    with closing(sqlite3.connect(directory / "state" / "audit.sqlite3")) as store:
        return store.execute("SELECT ticket FROM audits WHERE outcome IS NULL").fetchall()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The stand-in is a smaller, unrelated model, so the traffic decides how often the two agree."""
    directory = tmp_path_factory.mktemp("models")
    prompts = [f"Note: {make_text(10, -seed)}" for seed in range(1, 100)]
    stand_in_path = checkpoints.balance_answers(
        checkpoints.build_checkpoint(directory / "small", "qwen3", num_hidden_layers=1), prompts
    )
    verifier = {
        "kind": "verifier",
        "stand_in": {"model": stand_in_path},
        "reference": {
            "model": checkpoints.balance_answers(checkpoints.build_checkpoint(directory / "large", "llama"), prompts)
        },
        "tasks": {"note": {"template": "Note: {note}"}},
        "audit": {"rate": 1, "max_backlog": 5000},
        "decision_log": True,
    }
    return {"models": {"verifier": verifier}}


def check_calibration_resumes(cluster, prompts, output_directory):
    """Kill `calibrate` partway, and assert that a rerun requests only the uncached rows and a validation sample."""
    command = [
        BIN / "appellate",
        "calibrate",
        "--task",
        "note",
        prompts,
        "--out",
        output_directory,
        "--url",
        cluster.url,
    ]
    cache_path = output_directory / "answers.jsonl"
    [reference] = cluster.find_replicas("verifier-reference")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: cache_path.exists() and cache_path.read_text().count("reference_decision") > 120)
        reference.suspend()
        process.send_signal(signal.SIGKILL)
        reference.resume()
    assert not (output_directory / "certa_thresholds.json").exists()
    cached_count = cache_path.read_text().count("reference_decision")
    resumed = cluster.run_command("calibrate", "--task", "note", prompts, "--out", output_directory)
    assert f"{4000 - cached_count:,} for rows with no stored answer, 100 to check stored answers" in resumed.stdout


def test_task_lifecycle(tmp_path, config):
    pool = [{"note": make_text(10, seed)} for seed in range(4000)]
    with Cluster(tmp_path, config) as cluster:
        cluster.wait_until_ready()
        assert verify_rows(cluster, pool[:1])[0]["reason"] == get_task_status(cluster)["status"] == "no_certificate"
        check_calibration_resumes(cluster, write_jsonl(tmp_path / "pool.jsonl", pool), tmp_path / "pool")
        records = read_jsonl(tmp_path / "pool" / "records.jsonl")
        assert [record["line"] for record in records] == list(range(1, 4001))

        def select_rows(stand_in_decision, reference_decision):
            return [
                row
                for row, record in zip(pool, records, strict=True)
                if (record["decision"], record["reference_decision"]) == (stand_in_decision, reference_decision)
            ]

        yes_rows = select_rows("YES", "YES")
        no_rows = select_rows("NO", "NO")
        disagreeing_rows = select_rows("YES", "NO")
        assert min(map(len, [yes_rows, no_rows, disagreeing_rows])) > 600  # about a quarter of the pool each

        def run_calibration(name, start, dropped_count=0):
            rows = [
                *yes_rows[start + dropped_count : start + 280],
                *no_rows[start : start + 280],
                {"note": make_text(2000)},
            ]
            process = cluster.run_command(
                "calibrate", "--task", "note", write_jsonl(tmp_path / f"{name}.jsonl", rows), "--out", tmp_path / name
            )
            assert "Excluded 1 rows" in process.stdout
            assert "would need about" in process.stdout

        run_calibration("first", 0)
        run_calibration("again", 0)
        run_calibration("trimmed", 0, dropped_count=1)
        run_calibration("other", 280)
        with ThreadPoolExecutor(1) as executor:  # no request fails during the load
            decisions_future = executor.submit(
                lambda: [verify_rows(cluster, yes_rows[:1])[0]["decision"] for _ in range(100)]
            )
            cluster.run_command("load", tmp_path / "first")
            assert set(decisions_future.result()) == {"YES"}
        first_id = get_task_status(cluster)["certificate_id"]
        results = verify_rows(cluster, yes_rows[:20] + no_rows[:20])
        assert {(result["served_by"], result["certificate_id"]) for result in results} == {("quantized", first_id)}

        check_spreadsheet_output(cluster, tmp_path, yes_rows[0])
        check_decision_log(cluster, tmp_path, no_rows[0], first_id)

        check_repeats_raise_no_alarm(cluster, disagreeing_rows[-1])
        verify_rows(cluster, disagreeing_rows[:60])
        wait_until(lambda: get_task_status(cluster)["status"] == "drift", description="the alarm")
        time.sleep(MAX_SNAPSHOT_AGE_S)
        results = verify_rows(cluster, [disagreeing_rows[0], no_rows[0]])
        assert [(result["reason"], result["decision"]) for result in results] == [("drift", "NO"), (None, "NO")]
        # Let pending audits finish, so that the next cluster finds no orphaned audit.
        wait_until(lambda: not list_pending_audits(tmp_path), description="the last audit")

    with Cluster(tmp_path, config) as cluster:
        results = verify_rows(cluster.wait_until_ready(), [yes_rows[0], no_rows[0]])
        assert [result["reason"] for result in results] == ["drift", None]
        for name in ("again", "trimmed"):  # calibrating on the same rows does not clear the alarm
            process = cluster.run_command("load", tmp_path / name, check=False)
            assert process.returncode == 1
            assert "but drift" in process.stderr
            assert "mostly new rows" in process.stderr
            assert verify_rows(cluster, yes_rows[:1])[0]["reason"] == "drift"
        cluster.run_command("load", tmp_path / "other")
        assert verify_rows(cluster, yes_rows[:1])[0]["reason"] is None
        assert cluster.http.get(f"/v1/certificates/{first_id}").json() == json.loads(
            (tmp_path / "first" / "certa_thresholds.json").read_text()
        )

        store = tmp_path / "state" / "audit.sqlite3"
        wait_until(lambda: get_task_status(cluster)["levels"][1]["YES"]["audits"])
        intact_bytes = store.read_bytes()
        store.write_bytes(b"damaged" * 1000)
        time.sleep(MAX_SNAPSHOT_AGE_S)
        assert (
            verify_rows(cluster, yes_rows[:1])[0]["reason"] == get_task_status(cluster)["status"] == "audit_unavailable"
        )
        wait_until(
            lambda: "audit_unavailable" in str(cluster.get_health()["ledger"]["reason"]), 10, "the error in /health"
        )
        store.write_bytes(intact_bytes)
        time.sleep(MAX_SNAPSHOT_AGE_S)
        assert verify_rows(cluster, yes_rows[:1])[0]["served_by"] == "quantized"

        verifier = config["models"]["verifier"]
        cluster.deploy(
            {"models": {"verifier": {**verifier, "stand_in": {**verifier["stand_in"], "quantization": "nf4"}}}}
        )
        wait_until(
            lambda: verify_rows(cluster, yes_rows[:1])[0]["reason"] == "stale_certificate", description="staleness"
        )
        assert "quantization" in wait_until(lambda: get_task_status(cluster)["detail"])
        assert "stale" in cluster.run_command("load", tmp_path / "other", check=False).stderr


def check_repeats_raise_no_alarm(cluster, row):
    """Assert that 300 copies of a row on which the models disagree count as one disagreement."""
    assert {result["served_by"] for result in verify_rows(cluster, [row] * 300)} == {"quantized"}
    wait_until(lambda: verify_rows(cluster, [row])[0]["reason"], description="the audit")
    assert [(result["reason"], result["decision"]) for result in verify_rows(cluster, [row])] == [("overruled", "NO")]
    assert (get_task_status(cluster)["status"], get_task_status(cluster)["levels"][1]["YES"]["disagreements"]) == (
        "in_force",
        1,
    )


def check_spreadsheet_output(cluster, directory, row):
    """Assert that `verify` preserves input cells in xlsx output, and reports a too-long row as an error."""
    (directory / "in.csv").write_text(
        f"Ward round\n\nId;Note;Decision\n=1+1;{row['note']};mine\n007;{make_text(2000)};\n"
    )
    process = cluster.run_command(
        "verify", "--task", "note", directory / "in.csv", "--out", directory / "out.xlsx", check=False
    )
    assert process.returncode == 1
    assert "line 5" in process.stderr
    header, decided_row, error_row = openpyxl.load_workbook(directory / "out.xlsx").active.iter_rows()
    expected_header = ["Id", "Note", "Decision", "appellate_decision", "appellate_served_by"]
    assert [cell.value for cell in header[:5]] == expected_header
    assert [cell.value for cell in decided_row[:5]] == ["=1+1", row["note"], "mine", "YES", "quantized"]
    assert decided_row[0].data_type == "s"
    assert error_row[0].value == "007"
    assert "longer than" in error_row[-1].value


def check_decision_log(cluster, directory, row, certificate_id):
    """Assert that a request logs a decision and an audit with a keyed prompt hash, and no prompt text."""
    cluster.http.post("/v1/verify", json={"task": "note", "fields": row}, headers={"x-request-id": "case-7"})
    log_path = directory / "state" / "decisions.jsonl"

    def find_entries():
        entries_by_event = {entry["event"]: entry for entry in read_jsonl(log_path) if entry["request_id"] == "case-7"}
        return entries_by_event if len(entries_by_event) == 2 else None

    entries_by_event = wait_until(find_entries)
    decision = entries_by_event["decision"]
    audit = entries_by_event["audit"]
    unkeyed_hash = hashlib.sha256(json.dumps({"fields": row}, sort_keys=True).encode()).hexdigest()
    key = (directory / "state" / "log.key").read_bytes()
    assert decision["prompt_hash"] == hmac.new(key, unkeyed_hash.encode(), "sha256").hexdigest()
    assert decision["margin"] >= decision["threshold"]
    assert decision["certificate_id"] == certificate_id
    assert decision["quantized_decision"] == audit["reference_decision"] == "NO"
    assert not any(row["note"].encode() in path.read_bytes() for path in (directory / "state").iterdir())
