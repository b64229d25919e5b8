"""Limits, overload, replica failures, redeploys and autoscaling, on real clusters."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import model_sets, oracles, scenarios
from tests.support.cluster import Cluster, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = model_sets.build_tiny_config(tmp_path_factory.mktemp("models"), "embedder", "generator", "verifier")
    config["models"]["embedder"]["queue_s"] = 0.5
    return config


@pytest.fixture(scope="class")
def cluster(tmp_path_factory, config):
    with Cluster(tmp_path_factory.mktemp("cluster"), config, key="key", cpus=1) as cluster:
        yield cluster.wait_until_ready()


class TestOneNode:
    def test_thread_count_follows_node_cpu_limit(self, cluster):
        assert cluster.http.get("/info").json()["tokenization_workers"] == 1

    def test_router_opens_socket_to_each_local_replica(self, cluster):
        [router] = cluster.find_replicas("router")

        def count_sockets():
            return sum(connection.laddr.endswith("/rpc.sock") for connection in router.net_connections("unix"))

        assert wait_until(lambda: count_sockets() == len(cluster.get_health()), 30, "a socket to each deployment")

    def test_limits_are_enforced_under_memory_cap(self, cluster):
        statuses = {name: outcome["status"] for name, outcome in scenarios.exceed_limits(cluster).items()}
        too_large = ["200 MB body", "200 MB body, chunked", "JSON values", "inputs", "verify items"]
        assert statuses == dict.fromkeys(too_large, 413) | dict.fromkeys(["nesting", "MC passes", "context"], 400)

    async def test_overload_returns_200_or_429(self, cluster):
        results = await scenarios.run_overload(cluster, 5, word_count=200, batch_size=128)
        assert results["refused"] > results["answered"] > 0  # four fifths of the load exceeds the capacity

    async def test_string_and_list_inputs_get_same_429_response(self, cluster):
        text = "the river " * 200
        async with scenarios.create_session(cluster) as http:

            async def get_rejection(inputs):
                async with http.post("/embed", json={"inputs": inputs}) as response:
                    if response.status != 429:
                        return None
                    return response.headers["retry-after"], await response.text()

            background_load = [get_rejection([text] * 8) for _ in range(150)]
            probes = [get_rejection(inputs) for _ in range(500) for inputs in (text, [text])]
            rejections = await asyncio.gather(*background_load, *probes)
        string_rejections = set(rejections[150::2]) - {None}
        list_rejections = set(rejections[151::2]) - {None}
        assert string_rejections == list_rejections
        assert len(list_rejections) == 1

    async def test_disconnects_leak_no_slots(self, cluster):
        results = await scenarios.run_soak(cluster, 6, max_client_timeout_s=0.05)
        assert all(results["disconnects, by request type"])
        assert results["slots held after"] == 0

    def test_replica_death_ends_stream_with_error_event(self, cluster):
        body = {"messages": [{"role": "user", "content": "hi"}], "stream": True, "n": 16, "seed": 1}
        with cluster.http.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            cluster.kill(cluster.find_replicas("generator"))
            last_line = [line for line in lines if line][-1]
        assert json.loads(last_line.removeprefix("data: "))["error"]["code"] == "model_unavailable"
        assert cluster.post("/embed", {"inputs": "the others still serve"})

    def test_requests_wait_for_replacement_of_single_replica(self, cluster):
        wait_until(lambda: cluster.get_health()["generator"]["state"] == "ready")
        expected = cluster.post("/embed", {"inputs": "the river"})
        cluster.kill(cluster.find_replicas("embedder"))
        futures = []
        with ThreadPoolExecutor(8) as executor:
            for _ in range(8):  # both before and after Serve detects the failure
                time.sleep(1)
                futures.append(executor.submit(cluster.post, "/embed", {"inputs": "the river"}))
        assert [future.result() for future in futures] == oracles.approx([expected] * 8)

    def test_reference_serves_while_stand_in_is_down(self, cluster):
        expected = cluster.post("/v1/verify", {"inputs": "the river"})["decision"]
        cluster.kill(cluster.find_replicas("verifier"))
        result = cluster.post("/v1/verify", {"inputs": "the river"})
        assert (result["decision"], result["reason"], result["margin"]) == (expected, "stand_in_unavailable", None)

    async def test_config_change_under_load_fails_no_request(self, cluster, config):
        wait_until(lambda: cluster.http.get("/health").status_code == 200)
        new_config = {**config, "limits": {"inputs": 99}}
        results = await scenarios.redeploy_under_load(
            cluster, new_config, lambda: cluster.http.get("/info").json()["max_client_batch_size"] == 99
        )
        assert results["requests"] > 50


async def test_two_node_cluster_tolerates_replica_and_node_failures(tmp_path, config):
    models = {name: {**config["models"][name], "replicas": 2} for name in ("embedder", "generator")}
    with Cluster(tmp_path, {"models": models}, workers=1) as cluster:
        assert (await scenarios.kill_replicas_then_node(cluster.wait_until_ready()))["requests"] > 30


async def test_autoscaling_from_and_to_zero(tmp_path, config):
    embedder = {**config["models"]["embedder"], "autoscaling": scenarios.AUTOSCALING_CONFIG, "queue_s": 30}
    with Cluster(tmp_path, {"models": {"embedder": embedder}}) as cluster:
        results = await scenarios.run_autoscaling(cluster.wait_until_ready(), "embedder")
    assert list(results["statuses"]) == [200]
    assert results["processes at the peak"] == 2


def test_unresponsive_replica_times_out_and_is_replaced(tmp_path, config):
    embedder = {**config["models"]["embedder"], "stuck_after_s": 3}
    with Cluster(tmp_path, {"models": {"embedder": embedder}, "limits": {"deadline_s": 2}}) as cluster:
        [stopped_process] = cluster.wait_until_ready().find_replicas("embedder")
        stopped_process.send_signal(signal.SIGSTOP)
        assert cluster.http.post("/embed", json={"inputs": "a"}).status_code == 504
        wait_until(
            lambda: cluster.http.post("/embed", json={"inputs": "a"}).status_code == 200, description="a new replica"
        )
        assert {process.pid for process in cluster.find_replicas("embedder")} - {stopped_process.pid}
