"""Measure retrieval and claim-checking quality on SciFact, over HTTP."""

import argparse
import asyncio
import csv
import re
import time
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from benchmarks.support.arguments import build_parser
from benchmarks.support.client import PostFunction, make_post_function
from benchmarks.support.data import SciFact
from deployments.config.application import AnswerConfig
from deployments.operations.answer.claims import ClaimChecker
from deployments.operations.answer.passages import split_document
from deployments.schemas.classification import ClassificationResult
from deployments.schemas.reranking import RerankResult

PARTS = ["embed", "parity", "rerankers", "check", "bm25"]


class Suite:
    """One `evaluate_*` method for each of `PARTS`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.dataset = SciFact(options.data)
        self.post = make_post_function(options.url)
        self.document_ids = list(self.dataset.corpus)
        self.get_dense_rankings = cache(self._compute_dense_rankings)

    def evaluate_embed(self) -> None:
        """Print the embedder's nDCG@10 on all queries."""
        self.get_dense_rankings()

    def evaluate_parity(self) -> None:
        """Print how far the reranker's order and logits are from sentence-transformers' on 30 queries."""
        from sentence_transformers import CrossEncoder

        oracle = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
        differences = []
        same_order_count = 0
        for query_id, document_ids in list(self.get_dense_rankings().items())[:30]:
            pairs = [(self.dataset.queries[query_id], self.dataset.corpus[document_id]) for document_id in document_ids]
            expected = oracle.predict(pairs, batch_size=2)
            results = self._rerank("reranker", query_id, document_ids, raw_scores=True)
            differences += [abs(result["relevance_score"] - expected[result["index"]]) for result in results]
            same_order_count += [result["index"] for result in results] == np.argsort(-expected).tolist()
        print(
            f"CrossEncoder: the same order on {same_order_count} of 30 queries; "
            f"largest logit difference {max(differences):.1e}"
        )

    def evaluate_rerankers(self) -> None:
        """Print the nDCG@10 and the latency of the embedder and of each reranker on 50 queries."""
        candidates = dict(list(self.get_dense_rankings().items())[:50])
        start_time = time.perf_counter()
        for query_id in candidates:
            self._embed([self.dataset.queries[query_id]])
        latency_s = (time.perf_counter() - start_time) / 50
        ndcg = self.dataset.compute_ndcg_at_10(candidates)
        print(f"{self.options.embedder}, 50 queries: nDCG@10 {ndcg:.4f}, {latency_s:.3f} s a query")
        for model in self.options.rerankers:
            self._report_reranker(model, candidates, "50 queries at depth 20")

    def evaluate_bm25(self) -> None:
        """Print the nDCG@10 of BM25, and of the first reranker on BM25's top 100."""
        import bm25s
        import Stemmer

        def tokenize(texts):
            return bm25s.tokenize(list(texts), stemmer=Stemmer.Stemmer("english"), show_progress=False)

        retriever = bm25s.BM25(k1=0.9, b=0.4)
        retriever.index(tokenize(self.dataset.corpus.values()), show_progress=False)
        top_indices, _ = retriever.retrieve(tokenize(self.dataset.queries.values()), k=100, show_progress=False)
        candidates = self._build_rankings(top_indices)
        print(f"BM25, 300 queries: nDCG@10 {self.dataset.compute_ndcg_at_10(candidates):.4f}")
        self._report_reranker(self.options.rerankers[0], candidates, "over BM25's top 100")

    def evaluate_check(self) -> None:
        """Run the sentence check of /v1/answer on SciFact's claims, and print the pass rate for each gold label."""
        gold_labels = {}
        with (self.options.data / "scifact" / f"claims_{self.options.claims}.csv").open() as file:
            for row in csv.DictReader(file):
                document_id = row["evidence_doc_id"] or re.findall(r"\d+", row["cited_doc_ids"])[0]
                gold_labels[row["claim"], document_id] = row["evidence_label"] or "NO EVIDENCE"
        operations: Any = HttpOperations(self.post)
        classification = None if self.options.no_nli else operations
        checker = ClaimChecker(AnswerConfig(prompt="{sources}{query}"), operations, operations, classification)
        outcomes_by_label = defaultdict(list)
        for (claim, document_id), label in gold_labels.items():
            passages = split_document(0, self.dataset.corpus[document_id])
            result = asyncio.run(checker.check_claim(claim, passages, None))
            outcomes_by_label[label].append(result["supported"])
        for label, outcomes in outcomes_by_label.items():
            print(f"Sentence check, {label}: {sum(outcomes)} of {len(outcomes)} pass ({np.mean(outcomes):.1%})")

    def _embed(self, texts: list[str]) -> np.ndarray:
        path = f"/models/{self.options.embedder}"
        batches = [texts[start : start + 512] for start in range(0, len(texts), 512)]
        return np.concatenate([self.post(path, {"inputs": batch})["embeddings"] for batch in batches])

    def _compute_dense_rankings(self) -> dict[str, list[str]]:
        """Return the ids of the embedder's top 20 documents for each query, and print their nDCG@10."""
        start_time = time.perf_counter()
        document_vectors = self._embed(list(self.dataset.corpus.values()))
        query_vectors = self._embed(list(self.dataset.queries.values()))
        rankings = self._build_rankings(np.argsort(-query_vectors @ document_vectors.T, axis=1)[:, :20])
        ndcg = self.dataset.compute_ndcg_at_10(rankings)
        print(f"{self.options.embedder}, 300 queries: nDCG@10 {ndcg:.5f} in {time.perf_counter() - start_time:.0f} s")
        return rankings

    def _build_rankings(self, top_indices: np.ndarray) -> dict[str, list[str]]:
        """Convert one row of corpus indices for each query to a mapping from query id to document ids."""
        return {
            query_id: [self.document_ids[index] for index in indices]
            for query_id, indices in zip(self.dataset.queries, top_indices, strict=True)
        }

    def _rerank(self, model: str, query_id: str, document_ids: list[str], **options) -> list[dict]:
        documents = [self.dataset.corpus[document_id] for document_id in document_ids]
        body = {"model": model, "query": self.dataset.queries[query_id], "documents": documents, **options}
        return self.post("/v1/rerank", body)["results"]

    def _report_reranker(self, model: str, candidates: dict[str, list[str]], label: str) -> None:
        """Rerank each query's `candidates` with `model`, and print the nDCG@10 and the latency."""
        start_time = time.perf_counter()
        rankings = {}
        for query_id, document_ids in candidates.items():
            results = self._rerank(model, query_id, document_ids)
            rankings[query_id] = [document_ids[result["index"]] for result in results]
        latency_s = (time.perf_counter() - start_time) / len(rankings)
        ndcg = self.dataset.compute_ndcg_at_10(rankings)
        print(f"{model}, {label}: nDCG@10 {ndcg:.4f}, {latency_s:.2f} s a query", flush=True)


class HttpOperations:
    """The operations that `ClaimChecker` calls, implemented as requests to the running service."""

    def __init__(self, post: PostFunction) -> None:
        self._post = post

    async def rerank(self, request) -> RerankResult:
        ranks = self._post("/rerank", {"query": request.query, "texts": request.documents, "raw_scores": True})
        logits = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
        return RerankResult(np.array(logits), 0, [])

    async def verify_prompts(self, prompts, _model) -> list[dict]:
        return self._post("/v1/verify", {"items": [prompt.model_dump() for prompt in prompts]})["results"]

    async def classify(self, request) -> ClassificationResult:
        predictions = self._post(f"/models/{request.model}/predict", {"inputs": request.inputs[0], "raw_scores": True})
        labels = [prediction["label"] for prediction in predictions]
        scores = [prediction["score"] for prediction in predictions]
        return ClassificationResult(labels, [scores], 0, [])


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--claims", choices=["validation", "train"], default="validation")
    parser.add_argument("--no-nli", action="store_true", help="check as a config without that classifier does")
    parser.add_argument("--embedder", default="embedder")
    parser.add_argument("--rerankers", nargs="+", default=["reranker", "llm-reranker", "staged-reranker"])
    options = parser.parse_args()
    suite = Suite(options)
    for part in options.only:
        getattr(suite, f"evaluate_{part}")()


if __name__ == "__main__":
    main()
