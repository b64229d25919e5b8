"""Compare embedding and reranking over HTTP with Infinity, a native llama.cpp and sentence-transformers."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.support import peers
from benchmarks.support.arguments import build_parser
from benchmarks.support.checkpoints import build_sparse_checkpoint
from benchmarks.support.client import send_requests
from benchmarks.support.data import get_batch, read_boolq
from benchmarks.support.timing import PRODUCTION_ENVIRONMENT, compare_throughput
from tests.support.cluster import Cluster
from tests.support.model_sets import EMBEDDER, RERANKER

LLAMA_OPTIONS = ["--parallel", 8, "--ctx-size", 4096, "--batch-size", 512, "--ubatch-size", 512]
EMBEDDER_CONFIG = {"kind": "embedder", "model": EMBEDDER}


class Workload:
    """BoolQ's texts: questions for single-text requests, and passages for batches."""

    def __init__(self, rows: list[dict]) -> None:
        # llama.cpp does not truncate, so keep only passages that fit the embedder's 256 tokens.
        self.passages = [row["passage"] for row in rows if len(row["passage"]) < 900]
        self.questions = [row["question"] for row in rows]

    def make_runner(self, url: str, build_body, request_count: int, batch_size: int = 32, client_count: int = 1):
        """Return a runner that posts `build_body(batch)` to `url` for `request_count` new batches in each round."""
        texts = self.questions if batch_size == 1 else self.passages

        def run_round(round_index):
            batch_indices = range(round_index * request_count, (round_index + 1) * request_count)
            bodies = [build_body(get_batch(texts, index, batch_size)) for index in batch_indices]
            return batch_size * len(send_requests(url, bodies, client_count))

        return run_round


def compare_embedding(label: str, servers: dict[str, tuple[str, str]], workload: Workload, **load_options) -> None:
    """Print the embedding throughput of `servers`, which maps a name to a base URL and a model name."""

    def build_body(model, batch):
        return {"model": model, "input": batch}

    runners = {
        name: workload.make_runner(f"{url}/embeddings", partial(build_body, model), **load_options)
        for name, (url, model) in servers.items()
    }
    compare_throughput(label, "texts/s", runners)


def compare_reranking(label: str, servers: dict[str, tuple[str, str]], workload: Workload) -> None:
    """Print the reranking throughput of `servers`, which maps a name to a base URL and a model name."""

    def build_body(model, batch):
        return {"model": model, "query": workload.questions[0], "documents": batch}

    runners = {
        name: workload.make_runner(f"{url}/rerank", partial(build_body, model), request_count=2)
        for name, (url, model) in servers.items()
    }
    compare_throughput(label, "texts/s", runners)


def compare_with_servers(options: argparse.Namespace, directory: Path, workload: Workload) -> None:
    """Start Appellate, Infinity and llama.cpp, and print their throughput."""
    models = {
        "embedder": EMBEDDER_CONFIG,
        "embedder-8bit": EMBEDDER_CONFIG | {"quantization": "w8a8"},
        "reranker": {"kind": "reranker", "model": RERANKER},
    }
    with Cluster(directory, {"models": models}, env=PRODUCTION_ENVIRONMENT) as cluster, ExitStack() as stack:
        url = cluster.wait_until_ready().url
        infinity_url = stack.enter_context(peers.start_infinity(options.infinity, directory))

        def start_llama_cpp(model, gguf_type, mode_flag):
            server = peers.start_llama_cpp(options.llama_server, directory, model, gguf_type, mode_flag, *LLAMA_OPTIONS)
            return stack.enter_context(server) + "/v1"

        servers = {
            "appellate": (url, "embedder"),
            "llama.cpp": (start_llama_cpp(EMBEDDER, "F32", "--embedding"), ""),
            "Infinity torch": (infinity_url, "torch"),
            "Infinity onnx": (infinity_url, "onnx"),
        }
        compare_embedding("Embed a question, 1 client", servers, workload, request_count=100, batch_size=1)
        compare_embedding(
            "Embed a question, 32 clients", servers, workload, request_count=480, batch_size=1, client_count=32
        )
        compare_embedding("Embed 32 passages", servers, workload, request_count=3)

        servers = {
            "appellate": (url, "embedder-8bit"),
            "llama.cpp": (start_llama_cpp(EMBEDDER, "Q8_0", "--embedding"), ""),
            "Infinity onnx": (infinity_url, "onnx-8bit"),
        }
        compare_embedding("Embed 32 passages, 8-bit", servers, workload, request_count=3)

        servers = {
            "appellate": (url, "reranker"),
            "llama.cpp": (start_llama_cpp(RERANKER, "F32", "--reranking"), ""),
            "Infinity torch": (infinity_url, "reranker-torch"),
            "Infinity onnx": (infinity_url, "reranker-onnx"),
        }
        compare_reranking("Rerank 32 passages", servers, workload)


def compare_with_library(directory: Path, workload: Workload) -> None:
    """Start Appellate, and print each route's throughput beside that of sentence-transformers in this process."""
    sparse_path = build_sparse_checkpoint(directory)
    models = {"embedder": EMBEDDER_CONFIG, "sparse": {"kind": "sparse-embedder", "model": sparse_path}}
    with Cluster(directory, {"models": models}, env=PRODUCTION_ENVIRONMENT) as cluster:
        url = cluster.wait_until_ready().url

        def run_baseline(baseline, round_index):
            return len(baseline(get_batch(workload.passages, round_index, 32)))

        for path, (build_body, baseline) in build_route_baselines(sparse_path, workload).items():
            runners = {
                "appellate": workload.make_runner(url + path, build_body, request_count=1),
                "sentence-transformers": partial(run_baseline, baseline),
            }
            compare_throughput(f"{path}, 32 passages", "texts/s", runners, round_count=3)


def build_route_baselines(sparse_path: str, workload: Workload) -> dict:
    """Return two functions of a batch for each route: its request body, and the sentence-transformers equivalent."""
    import sentence_transformers as st

    dense_model = st.SentenceTransformer(EMBEDDER)
    sparse_model = st.SparseEncoder(sparse_path)
    query = workload.questions[0]
    token_ids = {text: dense_model.tokenizer.encode(text) for text in workload.passages}
    return {
        "/embed": (lambda batch: {"inputs": batch}, dense_model.encode),
        "/embed_all": (lambda batch: {"inputs": batch}, partial(dense_model.encode, output_value="token_embeddings")),
        "/embed_sparse": (lambda batch: {"inputs": batch}, sparse_model.encode),
        "/similarity": (
            lambda batch: {"inputs": {"source_sentence": query, "sentences": batch}},
            lambda batch: dense_model.similarity(dense_model.encode(batch), dense_model.encode([query])),
        ),
        "/decode": (
            lambda batch: {"ids": [token_ids[text] for text in batch]},
            lambda batch: dense_model.tokenizer.batch_decode([token_ids[text] for text in batch]),
        ),
    }


def main() -> None:
    parser = build_parser(__doc__, has_url=False)
    parser.add_argument("--infinity", type=Path, default="infinity_emb", help="the executable, in its own environment")
    parser.add_argument("--llama-server", type=Path, default="llama-server")
    parser.add_argument("--only", nargs="+", choices=["servers", "library"], default=["servers", "library"])
    parser.add_argument("--skip", type=int, default=500, help="the rows before this index were used for tuning")
    options = parser.parse_args()
    workload = Workload(read_boolq(options.data)[options.skip :])
    for part in options.only:
        with tempfile.TemporaryDirectory() as directory:
            if part == "servers":
                compare_with_servers(options, Path(directory), workload)
            else:
                compare_with_library(Path(directory), workload)


if __name__ == "__main__":
    main()
