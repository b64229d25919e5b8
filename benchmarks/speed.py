"""Compare Appellate over HTTP with plain transformers, and time inputs ten times as large. Starts every server."""

import asyncio
import tempfile
import time
from itertools import count
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.support import baselines, sweep
from benchmarks.support.arguments import build_parser
from benchmarks.support.checkpoints import build_sparse_checkpoint
from benchmarks.support.client import send_requests
from benchmarks.support.data import get_batch, read_boolq
from benchmarks.support.timing import PRODUCTION_ENVIRONMENT, compare_throughput
from deployments.config.files import PACKAGE_ROOT, read_yaml
from deployments.schemas.verification.certificate import read_certificate
from tests.support import checkpoints, model_sets
from tests.support.cluster import Cluster

PARTS = ["beliefs", "yes_no", "completions", "fairness", "sweep", "start_up"]
RELEVANCE_TEMPLATE = (
    "Query: {query}\n\nDocument: {document}\n\nIs the document relevant to the query? Answer yes or no."
)
NARRATIVE = "\n".join(
    f"2026-03-0{day}T10:00:00+01:00 1a2b3c4{day} Ana(a+c) :: Fix {name} | ~net/client.py+4/-1@{{{name}}}"
    for day, name in enumerate(["retry", "send", "close", "timeout"], 1)
)


def build_config(directory: Path) -> dict:
    """Return the service config of the smallest real models, set up to do the same work as the baselines."""
    service_config = model_sets.build_small_real_config()
    models = service_config["models"]
    models["generator"]["constrain_beliefs"] = False  # the baseline has no grammar
    models["sparse"] = {"kind": "sparse-embedder", "model": build_sparse_checkpoint(directory)}
    models["llm-reranker"] |= {"model": model_sets.SMOL, "recipe": "yes-no"}
    # With thresholds of 0, one float32 model answers each prompt, as in the baseline. Audits stay on.
    thresholds = checkpoints.build_published_thresholds(model_sets.SMOL, tau_yes=0, tau_no=0, answers=("yes", "no"))
    checkpoints.write_json(directory / "open.json", thresholds)
    verifier = models["verifier"]
    verifier |= {"stand_in": {"model": model_sets.SMOL}, "reference": {"model": model_sets.SMOL}}
    verifier["tasks"]["relevance"] = {"template": RELEVANCE_TEMPLATE, "chat": True, "certificate": "open.json"}
    verifier["accept_unfingerprinted"] = [read_certificate(directory / "open.json").id]
    return service_config


def measure_start_up(directory: Path) -> None:
    """Start the default config, and print its time to ready and its idle memory."""
    service_config = read_yaml(PACKAGE_ROOT / "configs" / "default.yaml")
    task = service_config["models"]["verifier"]["tasks"]["passage-question"]
    task["certificate"] = str(PACKAGE_ROOT / "configs" / task["certificate"])
    start_time = time.perf_counter()
    with Cluster(directory, service_config, env=PRODUCTION_ENVIRONMENT) as cluster:
        assert {model["state"] for model in cluster.wait_until_ready().get_health().values()} == {"ready"}
        duration_s = time.perf_counter() - start_time
        memory_bytes = sum(process.memory_full_info().pss for process in cluster.list_processes())
    print(f"The default config: ready in {duration_s:.0f} s, {memory_bytes / 1e9:.1f} GB idle", flush=True)


class Suite:
    """One `measure_*` method for each of `PARTS` that uses the shared cluster."""

    def __init__(self, options, cluster: Cluster, directory: Path) -> None:
        self.cluster = cluster
        self.url = cluster.url
        self.directory = directory
        rows = read_boolq(options.data)[500:]  # the first 500 were used for tuning
        self.passages = [row["passage"] for row in rows]
        self.questions = [row["question"] for row in rows]

    def measure_beliefs(self, max_new_tokens=400) -> None:
        """Compare the rate of MC Dropout passes with the baseline's. The warm-up round generates only 2 tokens."""
        baseline = baselines.LanguageModel(model_sets.SMOL)
        prompt = f"{read_yaml(PACKAGE_ROOT / 'configs' / 'beliefs.yaml')['instruction']}\n\n{NARRATIVE}"

        def run_appellate(round_index):
            body = {
                "narrative": NARRATIVE,
                "mc_passes": 8,
                "seed": round_index,
                "max_new_tokens": max_new_tokens if round_index else 2,
            }
            return 60 * 8 * len(send_requests(f"{self.url}/v1/beliefs", [body]))

        def run_baseline(round_index):
            if round_index == 0:
                return 60 * baseline.run_mc_passes(prompt, 1, 2, dropout_rate=0.02)
            return 60 * baseline.run_mc_passes(prompt, 8, max_new_tokens, dropout_rate=0.02)

        runners = {"appellate": run_appellate, "handler": run_baseline}
        compare_throughput(
            f"Beliefs, 8 MC passes of up to {max_new_tokens} tokens", "passes/min", runners, round_count=1
        )

    def measure_yes_no(self) -> None:
        """Compare LLM reranking and verification with the baseline, on prompts that share a long query."""
        baseline = baselines.LanguageModel(model_sets.SMOL)
        query = " ".join(self.questions[:11])

        def get_documents(round_index):
            return get_batch(self.passages, round_index, 16)

        def rerank(round_index):
            body = {"model": "llm-reranker", "query": query, "documents": get_documents(round_index)}
            return len(self.cluster.post("/v1/rerank", body)["results"])

        def verify(round_index):
            items = [{"fields": {"query": query, "document": text}} for text in get_documents(round_index)]
            results = self.cluster.post("/v1/verify", {"task": "relevance", "items": items})["results"]
            assert {result["served_by"] for result in results} == {"quantized"}, results
            return len(results)

        def run_baseline(round_index):
            return baseline.compute_last_logits(
                [RELEVANCE_TEMPLATE.format(query=query, document=text) for text in get_documents(round_index)]
            )

        compare_throughput(
            "LLM rerank, half shared", "prompts/s", {"appellate": rerank, "handler": run_baseline}, round_count=3
        )
        compare_throughput(
            "Verify, half shared", "prompts/s", {"appellate": verify, "handler": run_baseline}, round_count=3
        )

    def measure_completions(self) -> None:
        """Compare prompt scoring, and completion with log probabilities, with the baseline."""
        baseline = baselines.LanguageModel(model_sets.SMOL)

        def score_prompts(round_index):
            body = {"prompt": get_batch(self.passages, round_index, 8), "echo": True, "logprobs": 5, "max_tokens": 0}
            return len(self.cluster.post("/v1/completions", body)["choices"])

        def complete_prompt(round_index):
            body = {
                "prompt": self.questions[round_index],
                "max_tokens": 48,
                "ignore_eos": True,
                "logprobs": 5,
                "temperature": 0,
            }
            return self.cluster.post("/v1/completions", body)["usage"]["completion_tokens"]

        runners = {
            "appellate": score_prompts,
            "transformers": lambda round_index: baseline.compute_prompt_logprobs(
                get_batch(self.passages, round_index, 8)
            ),
        }
        compare_throughput("Log probabilities of 8 passages", "texts/s", runners, round_count=3)
        runners = {
            "appellate": complete_prompt,
            "transformers": lambda round_index: baseline.complete_with_logprobs(self.questions[round_index], 48),
        }
        compare_throughput("A completion with log probabilities", "tokens/s", runners, round_count=3)

    def measure_fairness(self) -> None:
        """Print the latency of single-question embedding requests while a bulk request runs."""
        latencies = []

        async def run_requests():
            """Fill `latencies`, and return the bulk request's duration for each batch of 1,024 tokens."""
            async with aiohttp.ClientSession(self.url, raise_for_status=True) as session:
                start_time = time.perf_counter()
                bulk_body = {"input": self.passages[:1500], "encoding_format": "base64"}
                bulk_request = asyncio.create_task(session.post("/v1/embeddings", json=bulk_body))
                for index in count():
                    await asyncio.sleep(index % 7 / 100)
                    if bulk_request.done():
                        token_count = (await bulk_request.result().json())["usage"]["total_tokens"]
                        return (time.perf_counter() - start_time) / token_count * 1024
                    send_time = time.perf_counter()
                    response = await session.post("/embed", json={"inputs": self.questions[index]})
                    await response.read()
                    latencies.append(time.perf_counter() - send_time)

        batch_s = asyncio.run(run_requests())
        median_s, p99_s = np.percentile(latencies, [50, 99])
        print(
            f"A question beside a bulk job: median {1000 * median_s:.0f} ms, "
            f"99th percentile {1000 * p99_s:.0f} ms, {p99_s / batch_s:.2f} batch times"
        )

    def measure_sweep(self) -> None:
        sweep.run_sweep(self.cluster, self.passages, self.questions, NARRATIVE, self.directory)


def main() -> None:
    parser = build_parser(__doc__, has_url=False)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    suite_parts = [part for part in options.only if part != "start_up"]
    if suite_parts:
        with (
            tempfile.TemporaryDirectory() as directory,
            Cluster(directory, build_config(Path(directory)), env=PRODUCTION_ENVIRONMENT) as cluster,
        ):
            suite = Suite(options, cluster.wait_until_ready(), Path(directory))
            for part in suite_parts:
                getattr(suite, f"measure_{part}")()
    if "start_up" in options.only:
        with tempfile.TemporaryDirectory() as directory:
            measure_start_up(Path(directory))


if __name__ == "__main__":
    main()
