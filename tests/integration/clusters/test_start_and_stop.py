"""Start-up during a Hub outage or on an occupied port, rejected deploys, and shutdown."""

import json
import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import transformers as hf

from tests.support import checkpoints, hub
from tests.support.cluster import Cluster, wait_until

pytestmark = pytest.mark.slow

LONG_STREAM_REQUEST = {
    "messages": [{"role": "user", "content": "hi"}],
    "stream": True,
    "response_format": {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 9999}},
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = checkpoints.build_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma", max_position_embeddings=100_000)
    return {"generator": {"kind": "generator", "model": path}, "embedder": {"kind": "embedder", "model": "a/b"}}


@pytest.fixture(scope="module")
def mock_hub(tmp_path_factory):
    with hub.serve_repository(
        checkpoints.build_checkpoint(tmp_path_factory.mktemp("bert"), "bert", hf.AutoModel)
    ) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, models, mock_hub):
    cluster_directory = tmp_path_factory.mktemp("cluster")
    env = {"HF_ENDPOINT": mock_hub.url, "HF_HOME": str(cluster_directory / "hub"), "CUDA_VISIBLE_DEVICES": "99"}
    cluster = Cluster(cluster_directory, {"models": models, "limits": {"open_requests": 2}}, gpus=1, env=env)
    with socket.create_server(("127.0.0.1", cluster.port), reuse_port=True) as blocking_socket, cluster:
        wait_until(lambda: "Error" in cluster.log.read_text(), 60, "the error message")
        cluster.port_conflict_log = cluster.log.read_text()
        cluster.interrupt().wait(30)
        blocking_socket.close()
        cluster.log.write_text("")
        cluster.deploy(cluster.initial_config)
        yield cluster.wait_until_ready()


def test_port_conflict_error_names_owning_process(cluster):
    assert f"port {cluster.port} is taken by" in cluster.port_conflict_log
    assert f"(pid {os.getpid()})" in cluster.port_conflict_log


def test_model_loads_after_hub_outage_ends(cluster, mock_hub):
    assert (cluster.get_health()["generator"]["state"], cluster.get_health()["embedder"]["state"]) == ("ready", "down")
    assert cluster.http.post("/embed", json={"inputs": "a"}).status_code == 503
    mock_hub.is_up = True
    wait_until(lambda: cluster.http.post("/embed", json={"inputs": "a"}).status_code == 200, 60, "the download")


def test_streams_count_toward_open_request_limit(cluster):
    with ExitStack() as streams:
        statuses = [
            streams.enter_context(
                cluster.http.stream("POST", "/v1/chat/completions", json=LONG_STREAM_REQUEST)
            ).status_code
            for _ in range(3)
        ]
    assert statuses == [200, 200, 429]
    wait_until(lambda: cluster.read_metric("appellate_requests_total", model="router", status="429") == [1], 15)


def test_haproxy_hard_stop_exceeds_request_deadline(cluster):
    args = next(process.cmdline() for process in cluster.list_processes() if process.name() == "haproxy")
    config_tokens = Path(args[args.index("-f") + 1]).read_text().split()
    assert int(config_tokens[config_tokens.index("hard-stop-after") + 1].rstrip("s")) > 600


def test_deploy_that_would_lose_running_model_is_rejected(cluster, models, tmp_path):
    checkpoints.write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    cluster.deploy({"models": {**models, "generator": {"kind": "generator", "model": str(tmp_path)}}})
    wait_until(lambda: "cannot start: models.generator" in cluster.log.read_text(), 40, "the error message")
    body = {"messages": LONG_STREAM_REQUEST["messages"], "max_tokens": 1}
    assert cluster.post("/v1/chat/completions", body)["choices"]
    time.sleep(4)  # until the router has read Serve's status again
    assert cluster.http.get("/health").status_code == 200


def test_sigint_ends_stream_with_error_event(cluster):
    with cluster.http.stream("POST", "/v1/chat/completions", json=LONG_STREAM_REQUEST) as response:
        lines = response.iter_lines()
        next(lines)
        serve_run = cluster.interrupt()
        last_line = [line for line in lines if line][-1]
    assert json.loads(last_line.removeprefix("data: "))["error"]["message"] == "the service is stopping"
    assert serve_run.wait(40) == 0
    assert "infinite retries" not in cluster.log.read_text()


def test_unusable_gpu_fails_load_with_require_gpu(cluster, models):
    cluster.log.write_text("")
    cluster.deploy({"require_gpu": True, "models": {"generator": {**models["generator"], "gpu": 0.5}}})
    assert "finds no CUDA device" in cluster.wait_until_ready().get_health()["generator"]["reason"]
