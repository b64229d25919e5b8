"""Load the benchmarks' data sets, and build their inputs."""

import csv
import gzip
import hashlib
import json
import math
from pathlib import Path


def read_jsonl(path: Path) -> list[dict]:
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_jsonl(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_csv(path: Path) -> list[dict]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_boolq(data_directory: Path) -> list[dict]:
    return read_jsonl(data_directory / "boolq" / "sample.jsonl")


def is_held_out(row: dict) -> bool:
    """Return whether a BoolQ row is in the test split, which has 30% of the titles."""
    return int(hashlib.sha256(row["title"].encode()).hexdigest(), 16) % 10 >= 7


def get_batch(texts: list[str], batch_index: int, batch_size: int) -> list[str]:
    """Return batch `batch_index` of consecutive `texts`, wrapping around at the end of the list."""
    start = batch_index * batch_size
    return [texts[index % len(texts)] for index in range(start, start + batch_size)]


class SciFact:
    """SciFact's corpus, test queries and relevant documents, each keyed by id."""

    def __init__(self, data_directory: Path) -> None:
        directory = data_directory / "scifact"
        self.corpus = {row["_id"]: f"{row['title']} {row['text']}" for row in read_jsonl(directory / "corpus.jsonl.gz")}
        self.relevant_ids: dict[str, set[str]] = {}
        with (directory / "qrels" / "test.tsv").open() as file:
            for row in csv.DictReader(file, delimiter="\t"):
                self.relevant_ids.setdefault(row["query-id"], set()).add(row["corpus-id"])
        all_queries = {row["_id"]: row["text"] for row in read_jsonl(directory / "queries.jsonl")}
        self.queries = {query_id: all_queries[query_id] for query_id in self.relevant_ids}

    def compute_ndcg_at_10(self, rankings: dict[str, list[str]]) -> float:
        """Return the mean nDCG@10 of `rankings`, which maps a query id to its ranked document ids."""
        scores = []
        for query_id, ranking in rankings.items():
            relevant_ids = self.relevant_ids[query_id]
            dcg = _compute_dcg_at_10([document_id in relevant_ids for document_id in ranking])
            ideal_dcg = _compute_dcg_at_10([True] * len(relevant_ids))
            scores.append(dcg / ideal_dcg)
        return sum(scores) / len(scores)


def _compute_dcg_at_10(relevances: list[bool]) -> float:
    return sum(relevance / math.log2(rank + 2) for rank, relevance in enumerate(relevances[:10]))
