"""The five original /models/{name} request formats, over HTTP and through the handle."""

from importlib.metadata import version

import numpy as np
import pytest

from tests.support import model_sets, oracles
from tests.support.checkpoints import make_text

QUERY = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "", "Lyon is in France."]
NARRATIVE_LINES = [
    f"2026-03-0{index}T10:00:00+01:00 1a2b3c4{index} Ana(a+c) :: Fix retry {index} | ~net/client.py+4/-1@{{retry}}"
    for index in range(1, 6)
]
BODIES = {
    "embedder": {"inputs": DOCUMENTS, "parameters": {"max_length": 5}},
    "reranker": {"inputs": {"query": QUERY, "passages": DOCUMENTS}},
    "llm-reranker": {"query": QUERY, "docs": DOCUMENTS, "top_n": None, "sys_prompt": "", "task": ""},
    "generator": {"inputs": NARRATIVE_LINES[0], "parameters": {"max_new_tokens": 12}},
    "verifier": {"inputs": "Is Paris in France? Answer yes or no.", "alpha": 0.05},
}


def test_handle_and_http_return_same_replies(service):
    *handle_replies, unknown_model_error, surrogate_error = service.call_handle(
        *(f"handle.invoke.remote({name!r}, {body!r}).result()" for name, body in BODIES.items()),
        "handle.invoke.remote('nothing', {}).result()",
        "handle.embed.remote(['half \\ud800']).result()",
    )
    http_replies = [service.post(f"/models/{name}", body) for name, body in BODIES.items()]
    assert handle_replies == oracles.approx(http_replies)
    assert unknown_model_error.startswith("ValueError")
    assert "embedder" in unknown_model_error
    assert surrogate_error.startswith("ValueError")


def test_embedder(service):
    reply = service.post("/models/embedder", BODIES["embedder"])
    np.testing.assert_allclose(
        reply["embeddings"], oracles.compute_mean_vectors(model_sets.EMBEDDER, DOCUMENTS, 5), atol=1e-4
    )
    assert reply["truncated"] == [0, 1, 3]
    assert list(service.post(f"/models/{model_sets.EMBEDDER}", {"inputs": "hi"})) == ["embeddings"]


def test_reranker_accepts_wrapped_and_unwrapped_inputs(service):
    expected = {"scores": pytest.approx(oracles.compute_pair_scores(model_sets.RERANKER, QUERY, DOCUMENTS), abs=1e-4)}
    assert service.post("/models/reranker", BODIES["reranker"]) == expected
    assert service.post("/models/reranker", BODIES["reranker"]["inputs"]) == expected


def test_llm_reranker(service):
    reply = service.post("/models/llm-reranker", BODIES["llm-reranker"])
    scores = [item["relevance_score"] for item in reply["data"]]
    assert (reply["object"], reply["model"], len(scores)) == ("rerank.result", "llm-reranker", 4)
    assert scores == sorted(scores, reverse=True)
    assert reply["usage"]["total_tokens"] > 80
    assert service.post("/models/llm-reranker", {**BODIES["llm-reranker"], "top_n": 1})["data"] == oracles.approx(
        reply["data"][:1]
    )


def test_generator_modes(service):
    def call_generator(inputs, **parameters):
        return service.post("/models/generator", {"inputs": inputs, "parameters": parameters})

    expected_info = {"handler_version": version("appellate"), "mc_dropout_available": True, "device": "cpu"}
    assert call_generator("", info=True) == expected_info
    batch = call_generator("\n\n".join(NARRATIVE_LINES), mode="batch", max_new_tokens=10)
    assert batch["total_chunks"] == 2
    assert batch["results"][1] == {"chunk_index": 1, **call_generator(NARRATIVE_LINES[4], max_new_tokens=10)}
    assert batch["results"][1]["generated_text"].startswith("Belief: ")
    mc_reply = call_generator(NARRATIVE_LINES[4], mc_passes=4, seed=3, max_new_tokens=300)
    assert mc_reply["mc_passes"] == 4
    assert mc_reply["mc_beliefs"]
    for belief in mc_reply["mc_beliefs"]:
        assert (belief["evidence"]["commits"], belief["evidence"]["files"]) == (["1a2b3c45"], ["net/client.py"])
        assert belief["interval"][0] < belief["agreement"] == belief["votes"] / 4 <= belief["interval"][1]
    batch_mc_reply = call_generator(NARRATIVE_LINES[4], mode="batch", mc_passes=4, seed=3, max_new_tokens=300)
    assert batch_mc_reply["results"] == [{"chunk_index": 0, **mc_reply}]
    assert batch_mc_reply["beliefs"][0]["chunks"] == 1


def test_nf4_and_reference_decisions_match_transformers(service):
    prompts = []
    results = []
    while len(prompts) < 2000 and all(result["decision"] == result["quantized_decision"] for result in results):
        new_prompts = [
            f"{make_text(4 + index % 9, len(prompts) + index)}. Is that true? Answer yes or no." for index in range(100)
        ]
        items = [{"messages": [{"role": "user", "content": prompt}]} for prompt in new_prompts]
        results += service.post("/v1/verify", {"task": "chosen", "items": items})["results"]
        prompts += new_prompts
    quantized = oracles.load_language_model(model_sets.FLAN, quantization="nf4")
    reference = oracles.load_language_model(model_sets.FLAN)
    served_index = next(index for index, result in enumerate(results) if result["served_by"] == "quantized")
    overruled_index = next(
        index for index, result in enumerate(results) if result["decision"] != result["quantized_decision"]
    )
    for index, oracle in [(served_index, quantized), (overruled_index, reference)]:
        result = results[index]
        assert result["margin"] == pytest.approx(
            abs(oracles.compute_signed_margin(*quantized, prompts[index])), abs=1e-4
        )
        assert result["decision"] == ("YES" if oracles.compute_signed_margin(*oracle, prompts[index]) >= 0 else "NO")
        logit = abs(oracles.compute_signed_margin(*oracle, prompts[index]))
        assert result["confidence"] == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-4)
    assert (results[overruled_index]["served_by"], results[overruled_index]["reason"]) == (
        "reference",
        "below_threshold",
    )


def test_verify_prompt_forms_give_same_margin(service):
    fields = {"passage": "Paris is in France.", "question": "is paris in france"}
    prompt = "Paris is in France.\n\nQuestion: is paris in france?\nAnswer yes or no."
    forms = [
        {"inputs": prompt},
        {"messages": [{"role": "user", "content": prompt}]},
        {"task": "passage-question", "fields": fields},
    ]
    unbatched_results = [service.post("/v1/verify", form) for form in forms]
    [handle_reply] = service.call_handle(f"handle.verify.remote(items={forms!r}).result()")
    for results in (
        unbatched_results,
        service.post("/v1/verify", {"items": forms})["results"],
        handle_reply["results"],
    ):
        assert [result["task"] for result in results] == [None, None, "passage-question"]
        assert [result["margin"] for result in results] == pytest.approx([unbatched_results[0]["margin"]] * 3, abs=1e-4)
        assert {result["reason"] for result in results} == {"no_certificate"}
