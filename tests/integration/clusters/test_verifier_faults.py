"""A certified task while deployments are suspended, killed and redeployed. The tests share one cluster, in order."""

import json
import shutil
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from deployments.cascade.audit.snapshot import MAX_SNAPSHOT_AGE_S
from tests.support import checkpoints
from tests.support.checkpoints import make_text
from tests.support.cluster import Cluster, wait_until

pytestmark = pytest.mark.slow

ADMIN_HEADERS = {"authorization": "Bearer adm1n"}
VERIFY_BODY = {"task": "note", "inputs": make_text(10), "alpha": 0.1}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    role_configs = {
        role: {"model": checkpoints.build_checkpoint(directory / role, "llama")} for role in ("stand_in", "reference")
    }
    return {"models": {"verifier": {"kind": "verifier", **role_configs, "tasks": {"note": {}}, "audit": {"rate": 0}}}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, config):
    directory = tmp_path_factory.mktemp("cluster")
    (directory / "rows.jsonl").write_text(
        "".join(json.dumps({"inputs": make_text(10, seed)}) + "\n" for seed in range(400))
    )
    with Cluster(directory, config, key="key", env={"APPELLATE_ADMIN_KEY": "adm1n"}) as cluster:
        cluster.wait_until_ready().run_command(
            "calibrate", "--task", "note", directory / "rows.jsonl", "--out", directory / "out"
        )
        cluster.run_command("load", directory / "out")
        yield cluster


@pytest.fixture(autouse=True)
def wait_until_serving(cluster):
    wait_until(
        lambda: cluster.http.get("/health").is_success and get_escalation_reason(cluster) is None,
        60,
        "a served decision",
    )


def get_escalation_reason(cluster, **overrides):
    """Send a verify request, and return its escalation reason, or the HTTP status if it fails."""
    response = cluster.http.post("/v1/verify", json=VERIFY_BODY | overrides)
    return response.json().get("reason", response.status_code)


@contextmanager
def suspend_replica(cluster, deployment):
    """Stop the deployment's only replica with SIGSTOP for the duration of the context."""
    [replica] = cluster.find_replicas(deployment)
    replica.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            replica.send_signal(signal.SIGCONT)


def test_load_requires_admin_key(cluster):
    body = {
        "task": "note",
        "certificate": json.loads((cluster.directory / "out" / "certa_thresholds.json").read_text()),
    }
    assert cluster.http.post("/v1/certificates", json=body).status_code == 403
    assert cluster.http.post("/v1/certificates", json=body, headers=ADMIN_HEADERS).status_code == 200


@pytest.mark.parametrize("path", ["/v1/measure", "/v1/measure/features"])
def test_measure_requires_admin_key(cluster, path):
    assert cluster.http.post(path, json={"task": "note", "items": []}).status_code == 403


def test_load_succeeds_after_ledger_is_killed(cluster):
    cluster.kill(cluster.find_replicas("ledger"))
    assert "in force" in cluster.run_command("load", cluster.directory / "out").stdout


def test_certificate_for_inputs_does_not_serve_messages(cluster):
    assert (
        get_escalation_reason(cluster, inputs=None, messages=[{"role": "user", "content": VERIFY_BODY["inputs"]}])
        == "no_certificate"
    )


@pytest.mark.parametrize(
    ("deployment", "expected_reason"), [("ledger", "audit_unavailable"), ("verifier", "stand_in_unavailable")]
)
def test_suspended_deployment_causes_escalation(cluster, deployment, expected_reason):
    with suspend_replica(cluster, deployment):
        time.sleep(MAX_SNAPSHOT_AGE_S)
        assert cluster.http.post("/v1/verify", json=VERIFY_BODY, timeout=12).json()["reason"] == expected_reason
        assert cluster.http.get("/health").status_code == 503


def test_unwritable_store_causes_escalation_and_fails_health(cluster):
    [ledger] = cluster.find_replicas("ledger")
    original_limits = ledger.rlimit(psutil.RLIMIT_FSIZE)
    ledger.rlimit(psutil.RLIMIT_FSIZE, (0, original_limits[1]))
    try:
        wait_until(
            lambda: "audit_unavailable" in str(cluster.get_health()["ledger"]["reason"]), 10, "the error in /health"
        )
        time.sleep(MAX_SNAPSHOT_AGE_S)
        assert get_escalation_reason(cluster) == "audit_unavailable"
        assert cluster.http.get("/health").status_code == 503
    finally:
        ledger.rlimit(psutil.RLIMIT_FSIZE, original_limits)


def test_deploy_that_adds_certified_task_fails_no_request(cluster, config):
    checkpoints.write_json(cluster.directory / "new.json", checkpoints.build_published_thresholds("other"))
    verifier = config["models"]["verifier"]
    old_pids = {process.pid for name in ("router", *cluster.get_health()) for process in cluster.find_replicas(name)}
    cluster.deploy({"models": {"verifier": {**verifier, "tasks": {"note": {}, "new": {"certificate": "new.json"}}}}})
    statuses = set()
    deadline = time.monotonic() + 120
    while old_pids & {process.pid for process in cluster.list_processes()} and time.monotonic() < deadline:
        statuses.add(cluster.http.get("/v1/certificates").status_code)
        time.sleep(0.2)
    assert statuses == {200}
    wait_until(lambda: cluster.read_metric("appellate_task_status", task="new", status="stale_certificate") == [1], 20)


def test_new_router_serves_without_reference_and_detects_changed_reference(cluster, config):
    directory = config["models"]["verifier"]["reference"]["model"]
    shutil.rmtree(directory)
    cluster.kill(cluster.find_replicas("verifier-reference"))
    wait_until(
        lambda: "does not exist" in str(cluster.get_health()["verifier-reference"]["reason"]), 60, "the failed load"
    )
    [router] = cluster.find_replicas("router")
    cluster.kill([router])
    wait_until(lambda: cluster.get_health()["verifier-reference"]["state"] == "down", 60, "a new router")
    assert (get_escalation_reason(cluster), get_escalation_reason(cluster, alpha=0.001)) == (None, 503)
    checkpoints.build_checkpoint(directory, "llama", seed=1)
    wait_until(lambda: cluster.get_health()["verifier-reference"]["state"] == "ready", 90, "the changed reference")
    assert get_escalation_reason(cluster) == "stale_certificate"
