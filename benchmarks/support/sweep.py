"""Measure the duration and peak memory of each route, handle method and command, at input scales of 1 and 10."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.support.data import write_jsonl
from tests.support.beliefs.repository import Repository
from tests.support.cluster import BIN

SCALES = (1, 10)
HANDLE_METHOD_ROUTES = {
    "embed": "/embed",
    "embed_all": "/embed_all",
    "embed_sparse": "/embed_sparse",
    "similarity": "/similarity",
    "decode": "/decode",
    "tokenize": "/tokenize",
    "classify": "/predict",
    "complete": "/v1/completions",
    "rerank": "/v2/rerank",
    "verify": "/v1/verify",
    "chat": "/v1/chat/completions",
    "beliefs": "/v1/beliefs",
    "answer": "/v1/answer",
}


def run_sweep(cluster, passages, questions, narrative, directory) -> None:
    """Measure the routes, then the handle methods, then the commands."""
    rows = [
        {"passage": passage[:200], "question": question} for passage, question in zip(passages, questions, strict=True)
    ]
    body_builders = _make_body_builders(passages, questions[0], narrative, rows)
    for path, build_body in body_builders.items():
        measurements = [_measure_request(cluster, path, build_body(scale)) for scale in SCALES]
        _print_measurements(f"POST {path}", measurements, "MB more in the cluster")
    _measure_handle_methods(cluster, body_builders)
    _measure_commands(cluster.url, rows, directory)


def _make_body_builders(passages, query, narrative, rows) -> dict:
    """Return, for each route, a function from a scale to a request body."""

    def build_chat_body(scale):
        return {
            "messages": [{"role": "user", "content": "Write a long story."}],
            "max_tokens": 10 * scale,
            "temperature": 0,
        }

    def build_beliefs_body(scale):
        return {"narrative": "\n".join([narrative] * scale), "mode": "batch", "max_new_tokens": 8}

    return {
        "/models/embedder": lambda scale: {"inputs": passages[: 32 * scale]},
        "/v1/embeddings": lambda scale: {"input": passages[: 32 * scale], "encoding_format": "base64"},
        "/embed": lambda scale: {"inputs": passages[: 32 * scale]},
        "/embed_all": lambda scale: {"inputs": passages[: 16 * scale]},
        "/embed_sparse": lambda scale: {"inputs": passages[: 8 * scale]},
        "/similarity": lambda scale: {"inputs": {"source_sentence": query, "sentences": passages[: 32 * scale]}},
        "/decode": lambda scale: {"ids": [list(range(1000, 1128))] * 32 * scale},
        "/predict": lambda scale: {"inputs": [[passage, query] for passage in passages[: 4 * scale]]},
        "/tokenize": lambda scale: {"inputs": passages[: 32 * scale]},
        "/models/reranker": lambda scale: {"query": query, "passages": passages[: 32 * scale]},
        "/v2/rerank": lambda scale: {"query": query, "documents": passages[: 32 * scale]},
        "/rerank": lambda scale: {"query": query, "texts": passages[: 32 * scale]},
        "/models/llm-reranker": lambda scale: {"query": query, "docs": passages[: 2 * scale]},
        "/v1/verify": lambda scale: {
            "task": "passage-question",
            "items": [{"fields": row} for row in rows[: 2 * scale]],
        },
        "/v1/chat/completions": build_chat_body,
        "/v1/completions": lambda scale: {"prompt": query, "max_tokens": 10 * scale, "ignore_eos": True, "logprobs": 5},
        "/v1/beliefs": build_beliefs_body,
        "/v1/answer": lambda scale: {"query": query, "documents": passages[: 10 * scale], "max_tokens": 20},
    }


def _measure_handle_methods(cluster, body_builders) -> None:
    expressions = []
    for method, path in HANDLE_METHOD_ROUTES.items():
        for scale in SCALES:
            options = body_builders[path](scale)
            if method.startswith("embed"):
                options = {"texts": options["inputs"]}
            elif method == "similarity":
                options = {"source": options["inputs"]["source_sentence"], "sentences": options["inputs"]["sentences"]}
            call = f"handle.{method}.remote(**{options!r}).result()"
            expressions.append(f"__import__('timeit').timeit(lambda: {call}, number=1)")
    _, *durations = cluster.call_handle(expressions[0], *expressions)  # the first call is a warm-up
    for method, small_s, large_s in zip(HANDLE_METHOD_ROUTES, durations[::2], durations[1::2], strict=True):
        print(f"handle.{method}: {small_s:.2f} s, {large_s:.2f} s")


def _measure_commands(url, rows, directory) -> None:
    repository_directory = directory / "repository"
    repository = Repository(repository_directory)
    for index in range(400):
        repository.commit(f"Change {index}", {f"file{index % 7}.py": f"def step():\n    return {index}\n"})
    for scale in SCALES:
        write_jsonl(directory / f"prompts{scale}.jsonl", rows[: 2 * scale])
        _write_records(directory / f"records{scale}.csv", 10_000 * scale)

    task_arguments = ["--url", url, "--task", "passage-question"]
    belief_arguments = ["--passes", 1, "--max-new-tokens", 8, "--url", url]
    output_arguments = ["--out", directory / "out"]
    argument_builders = {
        "narrative": lambda scale: ["narrative", repository_directory, "-n", 40 * scale],
        "beliefs": lambda scale: ["beliefs", repository_directory, "-n", 4 * scale, *belief_arguments],
        "verify": lambda scale: [
            "verify",
            *task_arguments,
            directory / f"prompts{scale}.jsonl",
            "--out",
            directory / "out.csv",
        ],
        "calibrate": lambda scale: [
            "calibrate",
            *task_arguments,
            directory / f"prompts{scale}.jsonl",
            *output_arguments,
        ],
        "calibrate --records": lambda scale: [
            "calibrate",
            "--records",
            directory / f"records{scale}.csv",
            *output_arguments,
        ],
    }
    for name, build_arguments in argument_builders.items():
        _print_measurements(f"appellate {name}", [_measure_command(build_arguments(scale)) for scale in SCALES], "MB")


def _write_records(path, row_count) -> None:
    """Write synthetic calibration records, in which the reference disagrees on the 3% with the lowest margins."""
    lines = ["decision,margin,reference_decision\n"]
    for index in range(row_count):
        decision, opposite = ("YES", "NO") if index % 2 == 0 else ("NO", "YES")
        margin_rank = index % 997
        lines.append(f"{decision},{margin_rank / 200},{opposite if margin_rank < 30 else decision}\n")
    path.write_text("".join(lines))


def _measure_request(cluster, path, body) -> tuple[float, float]:
    """Return the request's duration in seconds, and the peak increase of the cluster's memory in MB."""

    def time_request():
        start_time = time.perf_counter()
        cluster.post(path, body)
        return time.perf_counter() - start_time

    initial_mb = cluster.measure_memory_mb()
    peak_mb = initial_mb
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(time_request)
        while not request.done():
            time.sleep(0.4)
            peak_mb = max(peak_mb, cluster.measure_memory_mb())
    return request.result(), peak_mb - initial_mb


def _measure_command(arguments) -> tuple[float, float]:
    """Run `appellate` with `arguments`. Return its duration in seconds, and its peak resident memory in MB."""
    command = [BIN / "appellate", *map(str, arguments)]
    peak_bytes = 0
    start_time = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
    assert process.returncode == 0, arguments
    return time.perf_counter() - start_time, peak_bytes / 2**20


def _print_measurements(label, measurements, unit) -> None:
    (small_s, small_mb), (large_s, large_mb) = measurements
    print(f"{label}: {small_s:.2f} s, {large_s:.2f} s; {small_mb:.0f}, {large_mb:.0f} {unit}", flush=True)
