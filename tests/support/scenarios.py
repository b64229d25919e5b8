"""Fault and load scenarios for a cluster. The tests run them briefly, and benchmarks/operations.py at length.

Each scenario asserts its invariants and returns its measurements.
"""

import asyncio
import json
import random
import select
import socket
import statistics
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress

import aiohttp
import numpy as np
import psutil

from tests.support.checkpoints import make_text
from tests.support.cluster import wait_until

TIMEOUT_S = 120
AUTOSCALING_CONFIG = {
    "min_replicas": 0,
    "max_replicas": 2,
    "target_ongoing_requests": 4,
    "upscale_delay_s": 1,
    "downscale_delay_s": 4,
    "look_back_period_s": 3,
}


def create_session(cluster):
    """Return an aiohttp session for the cluster's API, with no connection limit."""
    return aiohttp.ClientSession(
        cluster.url,
        headers=cluster.headers,
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
        connector=aiohttp.TCPConnector(limit=0),
    )


async def wait_until_async(condition, timeout_s=TIMEOUT_S, description="the condition"):
    """Run `wait_until` in a thread, so that the event loop keeps running."""
    return await asyncio.to_thread(wait_until, condition, timeout_s, description)


def send_baseline_requests(cluster):
    """Send one request to each deployed model.

    Return `(path, body, extract_output, expected)` by model name. `extract_output(reply)` is deterministic.
    """
    documents = [make_text(20 + 15 * seed, seed) for seed in range(4)]
    chat_body = {"messages": [{"role": "user", "content": make_text(10)}], "max_tokens": 8, "temperature": 0}
    requests = {
        "embedder": ("/models/embedder", {"inputs": documents}, lambda reply: reply["embeddings"]),
        "reranker": ("/models/reranker", {"query": "the river", "passages": documents}, lambda reply: reply["scores"]),
        "llm-reranker": (
            "/v1/rerank",
            {"model": "llm-reranker", "query": "the river", "documents": documents},
            lambda reply: [result["relevance_score"] for result in reply["results"]],
        ),
        "generator": (
            "/v1/chat/completions",
            chat_body,
            lambda reply: list(reply["choices"][0]["message"]["content"].encode()),
        ),
        "verifier": ("/v1/verify", {"inputs": documents[0]}, lambda reply: [reply["decision"] == "YES"]),
    }
    deployed_models = cluster.get_health()
    return {
        name: (path, body, extract_output, extract_output(cluster.post(path, body)))
        for name, (path, body, extract_output) in requests.items()
        if name in deployed_models
    }


@asynccontextmanager
async def run_mixed_load(cluster, interval_s=0.3):
    """Run one client per model, and yield live counts by `(model, status)`. Raise on exit if an output was wrong."""
    status_counts = Counter()
    is_running = True

    async def run_client(http, name, path, body, extract_output, expected):
        while is_running:
            async with http.post(path, json=body) as response:
                status_counts[name, response.status] += 1
                if response.status == 200:
                    np.testing.assert_allclose(extract_output(await response.json()), expected, atol=1e-4, err_msg=name)
            await asyncio.sleep(interval_s)

    async with create_session(cluster) as http:
        requests = send_baseline_requests(cluster)
        clients = [asyncio.create_task(run_client(http, name, *request)) for name, request in requests.items()]
        try:
            yield status_counts
        finally:
            is_running = False
            await asyncio.gather(*clients)


def _assert_no_failures(status_counts):
    failure_counts = {(name, status): count for (name, status), count in status_counts.items() if status != 200}
    assert not failure_counts, failure_counts


async def kill_replicas_then_node(cluster):
    """Under load, kill one of each model's two replicas and then the worker node. No request may fail."""
    models = [name for name in cluster.get_health() if name != "ledger"]

    def has_all_replicas():
        return all(cluster.get_health()[name]["replicas"] == len(cluster.find_replicas(name)) == 2 for name in models)

    async def kill_and_wait_for_recovery(processes):
        initial_count = status_counts.total()
        cluster.kill(processes)
        await asyncio.sleep(6)  # until a health check has detected the failure
        await wait_until_async(
            lambda: has_all_replicas() and status_counts.total() > initial_count + 10, 300, "two replicas of each model"
        )

    await wait_until_async(has_all_replicas, 300)
    async with run_mixed_load(cluster) as status_counts:
        for name in models:
            await kill_and_wait_for_recovery(cluster.find_replicas(name)[:1])
        worker_replica_count = sum(len(cluster.find_replicas(name, cluster.nodes[1:])) for name in models)
        assert worker_replica_count
        await kill_and_wait_for_recovery(cluster.list_processes(cluster.nodes[1:]))
    _assert_no_failures(status_counts)
    return {
        "requests": status_counts.total(),
        "failed": 0,
        "replicas killed": len(models),
        "replicas on the lost node": worker_replica_count,
    }


async def redeploy_under_load(cluster, config, is_applied):
    """Deploy `config`, and wait until `is_applied()` and all old replicas have exited. No request may fail."""
    old_pids = {process.pid for name in ["router", *cluster.get_health()] for process in cluster.find_replicas(name)}

    def is_rollout_complete():
        return is_applied() and old_pids.isdisjoint(process.pid for process in cluster.list_processes())

    async with run_mixed_load(cluster, 0.05) as status_counts:
        cluster.deploy(config)
        await wait_until_async(is_rollout_complete, 300, "the new config")
    _assert_no_failures(status_counts)
    return {"requests": status_counts.total(), "failed": 0}


async def run_overload(cluster, duration_s, word_count=100, batch_size=32):
    """Measure the embedder's peak request rate, then send an open-loop load of five times that rate."""
    body = json.dumps({"inputs": [make_text(word_count, seed) for seed in range(batch_size)]})
    success_intervals = []
    rejection_intervals = []
    health_latencies_s = []
    memory_samples_mb = []

    async def send_request(http):
        start_time = time.monotonic()
        async with http.post("/embed", data=body) as response:
            await response.read()
            assert response.status == 200 or (response.status == 429 and response.headers["retry-after"])
            intervals = success_intervals if response.status == 200 else rejection_intervals
            intervals.append((start_time, time.monotonic()))

    async def run_closed_loop_client(http, deadline):
        while time.monotonic() < deadline:
            await send_request(http)

    async def poll_health(http, deadline):
        while time.monotonic() < deadline:
            start_time = time.monotonic()
            async with http.get("/health") as response:
                assert response.status == 200
            health_latencies_s.append(time.monotonic() - start_time)
            if len(health_latencies_s) % 4 == 0:
                memory_samples_mb.append(await asyncio.to_thread(cluster.measure_memory_mb))
            await asyncio.sleep(0.5)

    async with create_session(cluster) as http:
        for round_s in (duration_s / 12, duration_s / 6):  # the first round is a warm-up
            success_intervals.clear()
            start_time = time.monotonic()
            await asyncio.gather(*(run_closed_loop_client(http, start_time + round_s) for _ in range(2)))
            peak_rate = len(success_intervals) / (time.monotonic() - start_time)
        success_intervals.clear()
        rejection_intervals.clear()
        start_time = time.monotonic()
        tasks = [asyncio.create_task(poll_health(http, start_time + duration_s))]
        for index in range(int(5 * peak_rate * duration_s)):
            await asyncio.sleep(start_time + index / (5 * peak_rate) - time.monotonic())
            tasks.append(asyncio.create_task(send_request(http)))
        await asyncio.gather(*tasks)
    elapsed_s = max(end for _, end in success_intervals) - start_time
    midpoint_memory_mb = memory_samples_mb[len(memory_samples_mb) // 2]
    return {
        "peak requests/s": peak_rate,
        "answered": len(success_intervals),
        "refused": len(rejection_intervals),
        "share of peak": len(success_intervals) / elapsed_s / peak_rate,
        "median refusal ms": 1000 * statistics.median(end - start for start, end in rejection_intervals),
        "slowest health ms": 1000 * max(health_latencies_s),
        "memory MB, halfway and at the end": [round(midpoint_memory_mb), round(memory_samples_mb[-1])],
    }


async def run_soak(cluster, duration_s, max_client_timeout_s=0.8):
    """Run mixed load while another client disconnects from large batches and generations."""
    chat_body = {"messages": [{"role": "user", "content": "Write a long story."}], "n": 8}
    slow_requests = [
        ("/v1/chat/completions", chat_body),
        ("/v1/chat/completions", {**chat_body, "stream": True}),
        ("/embed", {"inputs": [make_text(150)] * 500}),
        ("/v1/verify", {"items": [{"inputs": make_text(60)}] * 200}),
    ]
    rng = random.Random(0)
    deadline = time.monotonic() + duration_s
    memory_samples_mb = []
    attempt_count = 0
    disconnect_counts = [0] * len(slow_requests)
    async with run_mixed_load(cluster) as status_counts, create_session(cluster) as http:
        while time.monotonic() < deadline or attempt_count < 16:
            request_index = attempt_count % len(slow_requests)
            path, body = slow_requests[request_index]
            attempt_count += 1
            try:
                async with asyncio.timeout(rng.uniform(0.01, max_client_timeout_s)):
                    response = await http.post(path, json=body)
                    await response.read()
            except TimeoutError:
                disconnect_counts[request_index] += 1
            if attempt_count % 4 == 0:
                memory_samples_mb.append(await asyncio.to_thread(cluster.measure_memory_mb))
            await asyncio.sleep(min(duration_s / 60, 1))
    _assert_no_failures(status_counts)
    await asyncio.sleep(8)  # replicas update `appellate_held` at each health check
    await wait_until_async(lambda: set(cluster.read_metric("appellate_held")) == {0}, 15, "the release of every slot")
    return {
        "requests": status_counts.total(),
        "disconnects, by request type": disconnect_counts,
        "slots held after": sum(cluster.read_metric("appellate_held")),
        "memory MB, by quarter": [round(statistics.median(part)) for part in np.array_split(memory_samples_mb, 4)],
    }


def _upload_until_response(cluster, framing_header, chunks):
    """Send `chunks` to /embed over a raw socket until the server responds, and return the status."""
    with socket.create_connection(("127.0.0.1", cluster.port), timeout=30) as connection:
        lines = ["POST /embed HTTP/1.1", "host: localhost", framing_header, *map(": ".join, cluster.headers.items())]
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        with suppress(BrokenPipeError, ConnectionResetError):
            for chunk in chunks:
                readable_sockets, _, _ = select.select([connection], [], [], 0)
                if readable_sockets:
                    break
                connection.sendall(chunk)
        return int(connection.recv(64).split()[1])


def exceed_limits(cluster):
    """Exceed each request limit in turn, with the router's data segment capped at 512 MB above its current size."""
    megabyte = b" " * 2**20

    def make_sender(path, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return lambda: cluster.http.post(path, content=content).status_code

    senders = {
        "200 MB body": lambda: _upload_until_response(cluster, f"content-length: {200 << 20}", [megabyte] * 200),
        "200 MB body, chunked": lambda: _upload_until_response(
            cluster, "transfer-encoding: chunked", [b"100000\r\n" + megabyte + b"\r\n"] * 200
        ),
        "nesting": make_sender("/embed", b"[" * 100_000 + b"]" * 100_000),
        "JSON values": make_sender("/embed", b'{"inputs": [' + b"[]," * 10_000_000 + b"[]]}"),
        "inputs": make_sender("/embed", {"inputs": ["a"] * 500_000}),
        "verify items": make_sender("/v1/verify", {"items": [{"inputs": "a"}] * 2049}),
        "MC passes": make_sender("/v1/beliefs", {"narrative": "a", "mc_passes": 33}),
        "context": make_sender("/v1/chat/completions", {"messages": [{"role": "user", "content": "a " * 5_000_000}]}),
    }
    [router] = cluster.find_replicas("router")
    soft_limit, hard_limit = router.rlimit(psutil.RLIMIT_DATA)
    router.rlimit(psutil.RLIMIT_DATA, (router.memory_info().data + (512 << 20), hard_limit))
    outcomes = {}
    try:
        for name, send_request in senders.items():
            start_time = time.monotonic()
            outcomes[name] = {"status": send_request(), "seconds": round(time.monotonic() - start_time, 2)}
            cluster.post("/embed", {"inputs": "the next request"})
    finally:
        router.rlimit(psutil.RLIMIT_DATA, (soft_limit, hard_limit))
    return outcomes


async def run_autoscaling(cluster, model_name):
    """Drive a model that autoscales from 0 replicas to 2 with 32 clients, then back to 0, and time each step."""

    def get_replica_count():
        return cluster.get_health()[model_name]["replicas"]

    def is_scaled_to_zero():
        return cluster.get_health()[model_name]["state"] == "idle" and not cluster.find_replicas(model_name)

    await wait_until_async(is_scaled_to_zero, description="zero replicas")
    assert cluster.http.get("/health").status_code == 200
    timestamps = [time.monotonic()]
    is_running = True
    status_counts = Counter()
    body = {"inputs": make_text(20)}

    async def run_client(http):
        while is_running:
            async with http.post(f"/models/{model_name}", json=body) as response:
                status_counts[response.status] += 1

    await asyncio.to_thread(cluster.post, f"/models/{model_name}", {"inputs": "wake up"})
    timestamps.append(time.monotonic())
    async with create_session(cluster) as http:
        clients = [asyncio.create_task(run_client(http)) for _ in range(32)]
        await wait_until_async(lambda: get_replica_count() == 2, description="a second replica")
        timestamps.append(time.monotonic())
        is_running = False
        peak_process_count = len(cluster.find_replicas(model_name))
        await asyncio.gather(*clients)
    await wait_until_async(lambda: get_replica_count() == 0, description="scaling down")
    timestamps.append(time.monotonic())
    step_names = ["s to wake", "s to a second replica", "s back to zero"]
    durations_s = dict(zip(step_names, np.diff(timestamps).tolist(), strict=True))
    return {**durations_s, "statuses": dict(status_counts), "processes at the peak": peak_process_count}
