"""Checked answers, beliefs from a repository, and the documented examples."""

import json
import subprocess
import sys

from tests.support import model_sets, oracles
from tests.support.beliefs.repository import Repository
from tests.support.cluster import ROOT

QUERY = "What is the capital of France?"
FILLER_TEXT = " ".join(f"Warehouse {index} stores bananas and rice." for index in range(400))


def test_answer_finds_and_verifies_passage_in_long_document(service):
    documents = ["Bananas are yellow.", f"{FILLER_TEXT} Paris is the capital of France. {FILLER_TEXT}"]
    reply = service.post("/v1/answer", {"query": QUERY, "documents": documents, "max_tokens": 30})
    assert "Paris" in reply["answer"]
    assert [source["index"] for source in reply["sources"]] == [1]
    assert "".join(claim["text"] for claim in reply["claims"]).replace(" ", "") == "".join(reply["answer"].split())
    for claim in reply["claims"]:
        verdict = claim["verdict"]
        assert (claim["source"], verdict["task"], verdict["reason"]) == (1, "sentence-support", "no_certificate")
        assert claim["supported"] == (verdict["decision"] == "YES" and claim["confidence"] >= 0.6)
        assert "Paris is the capital of France." in claim["passage"]
    [handle_reply] = service.call_handle(f"handle.answer.remote({QUERY!r}, {documents!r}, max_tokens=30).result()")
    assert (handle_reply["answer"], handle_reply["sources"]) == oracles.approx((reply["answer"], reply["sources"]))


def test_truncated_sentence_is_not_verified(service):
    reply = service.post(
        "/v1/answer", {"query": QUERY, "documents": ["Paris is the capital of France."], "max_tokens": 3}
    )
    assert reply["finish_reason"] == "length"
    assert [(claim["supported"], claim["verdict"]) for claim in reply["claims"]] == [(False, None)]


def test_irrelevant_documents_give_no_answer(service):
    for documents in (["Bananas are yellow.", ""], []):
        reply = service.post("/v1/answer", {"query": QUERY, "documents": documents})
        assert reply == {"answer": None, "sources": [], "claims": [], "finish_reason": "no_relevant_document"}


def test_beliefs_command_handles_commit_over_context_length(service, tmp_path):
    repository = Repository(tmp_path)
    long_path_files = {f"folder {index}/{'/'.join(['0123456789' * 20] * 2)}.py": "x" for index in range(60)}
    hashes = [
        repository.commit("Add files", long_path_files)[:8],
        repository.commit("Fix retry", {"client.py": "y"})[:8],
    ]
    process = service.run_command(
        "beliefs", tmp_path, "--passes", 2, "--seed", 1, "--max-new-tokens", 300, "--format", "json"
    )
    output = json.loads(process.stdout)
    assert output["total_chunks"] == 2
    assert output["beliefs"]
    assert "1/1" in process.stderr
    for belief in output["beliefs"]:
        assert set(belief["evidence"]["commits"]) <= set(hashes)
        assert set(belief["evidence"]["files"]) <= {*long_path_files, "client.py"}


def test_documented_examples_run(service):
    def run_example(name, *args):
        command = [sys.executable, ROOT / "docs" / "examples" / name, *args]
        env = {**service.environment, "APPELLATE_URL": service.url, "OLD_API_KEY": service.key}
        process = subprocess.run(command, env=env, input="one\ntwo\n", stdout=subprocess.PIPE, text=True, check=True)
        return process.stdout

    assert "Best: Paris" in run_example("retrieve.py")
    assert "from the reference model" in run_example("handle.py")
    assert "Lowest cosine 1.0" in run_example(
        "compare_vectors.py", f"{service.url}/embeddings", f"{service.url}/v1/embeddings", model_sets.EMBEDDER
    )
