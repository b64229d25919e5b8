"""The real client libraries, and the bodies that frameworks send."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import cohere
import httpx
import numpy as np
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

from tests.support import model_sets, oracles
from tests.support.client_examples import DOCUMENTS, MESSAGES, QUERY


def test_embedding_routes_return_same_vectors(service, client):
    hub_client = InferenceClient(model=f"{service.url}/models/embedder/embed", api_key=service.key)
    replies = [
        client.embeddings.create(model=model_sets.EMBEDDER, input=DOCUMENTS, **options)
        for options in ({}, {"encoding_format": "float"})
    ]
    vectors_by_route = [[item.embedding for item in reply.data] for reply in replies]
    vectors_by_route += [
        hub_client.feature_extraction(DOCUMENTS, normalize=True, truncate=True, truncation_direction="right")
    ]
    vectors_by_route += [
        service.post(path, {"inputs": DOCUMENTS}) for path in ("/", "/embed", f"/models/{model_sets.EMBEDDER}/embed")
    ]
    vectors_by_route += [
        [item["embedding"] for item in service.post(path, {"input": DOCUMENTS})["data"]]
        for path in ("/embeddings", "/models/embedder/v1/embeddings")
    ]
    vectors_by_route += [service.post("/models/embedder", {"inputs": DOCUMENTS})["embeddings"]]
    vectors_by_route += service.call_handle(f"handle.embed.remote({DOCUMENTS!r}).result()")
    np.testing.assert_allclose(
        vectors_by_route[0], oracles.compute_mean_vectors(model_sets.EMBEDDER, DOCUMENTS), atol=1e-4
    )
    assert all(np.allclose(vectors, vectors_by_route[0], rtol=0, atol=1e-5) for vectors in vectors_by_route)
    assert replies[0].usage.prompt_tokens == sum(map(len, service.post("/tokenize", {"inputs": DOCUMENTS})))


@pytest.mark.parametrize("model", ["reranker", "llm-reranker", "staged-reranker"])
def test_rerank_routes_return_same_scores(service, model):
    body = {"model": model, "query": QUERY, "documents": DOCUMENTS}
    rankings = []
    for client_class in (cohere.Client, cohere.ClientV2):
        results = client_class(service.key, base_url=service.url).rerank(**body).results
        rankings.append([(result.index, result.relevance_score) for result in results])
    [handle_results] = service.call_handle(f"handle.rerank.remote(**{body!r}).result()")
    for results in (service.post("/rerank", body)["results"], handle_results):
        rankings.append([(result["index"], result["relevance_score"]) for result in results])
    tei_results = service.post(f"/models/{model}/rerank", {"query": QUERY, "texts": DOCUMENTS})
    rankings.append([(result["index"], result["score"]) for result in tei_results])
    assert all(ranking == oracles.approx(rankings[0]) for ranking in rankings)
    assert len(rankings[0]) == 3
    raw_results = service.post("/rerank", {"model": model, "query": QUERY, "texts": DOCUMENTS, "raw_scores": True})
    assert [1 / (1 + np.exp(-result["score"])) for result in raw_results] == oracles.approx(
        [score for _, score in rankings[0]]
    )


def test_cohere_objects_aliases_and_errors(service):
    v1_client = cohere.Client(service.key, base_url=service.url)
    v2_client = cohere.ClientV2(service.key, base_url=service.url)
    objects = [{"title": "Fruit", "body": DOCUMENTS[0], "id": 7}, {"title": "Paris", "body": DOCUMENTS[1], "id": 8}]
    reply = v1_client.rerank(
        query=QUERY, documents=objects, rank_fields=["title", "body"], return_documents=True, top_n=1
    )
    assert [(result.index, result.document.id) for result in reply.results] == [(1, 8)]
    assert reply.meta.tokens.input_tokens > 20
    truncated = v2_client.rerank(model="rerank-v3.5", query=QUERY, documents=["Paris is big"], max_tokens_per_doc=1)
    [expected] = v2_client.rerank(model="reranker", query=QUERY, documents=["Paris"]).results
    assert truncated.results[0].relevance_score == oracles.approx(expected.relevance_score)
    with pytest.raises(cohere.BadRequestError) as error_info:
        v1_client.rerank(query=QUERY, documents=objects)
    assert "documents.0" in error_info.value.body["message"]


def test_only_llm_reranker_accepts_instruction(service):
    body = {"model": "llm-reranker", "query": QUERY, "documents": DOCUMENTS}
    assert (
        service.post("/v1/rerank", body)["results"]
        != service.post("/v1/rerank", {**body, "instruction": "Is it about fruit?"})["results"]
    )
    assert service.http.post("/v1/rerank", json={**body, "model": "reranker", "instruction": "x"}).status_code == 400


@pytest.mark.parametrize(
    ("model", "shortlist_model", "rerank_model", "depth"),
    [("staged-reranker", "reranker", "llm-reranker", 5), ("by-vector", None, "reranker", 2)],
)
def test_staged_reranking(service, model, shortlist_model, rerank_model, depth):
    documents = DOCUMENTS + [f"{city} is a capital city." for city in ("Rome", "Oslo", "Bern", "Lima", "Kyiv")]

    def rerank_documents(name, documents):
        return service.post("/v1/rerank", {"model": name, "query": QUERY, "documents": documents})["results"]

    query, *vectors = np.array(service.post("/embed", {"inputs": [QUERY, *documents]}))
    if shortlist_model:
        order = [result["index"] for result in rerank_documents(shortlist_model, documents)]
    else:
        order = np.argsort(-np.dot(vectors, query)).tolist()
    final_results = rerank_documents(rerank_model, [documents[index] for index in order[:depth]])
    staged_results = rerank_documents(model, documents)
    assert [result["index"] for result in staged_results] == [
        order[result["index"]] for result in final_results
    ] + order[depth:]
    scores = [result["relevance_score"] for result in staged_results]
    assert scores[:depth] == oracles.approx([result["relevance_score"] for result in final_results])
    assert all(np.diff(scores) < 0)


def test_streaming_and_non_streaming_chat_match_transformers(service, client):
    body = {"model": "generator", "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 20}
    model, tokenizer = oracles.load_language_model(model_sets.SMOL)
    tokens, prompt_tokens = oracles.generate_greedy(model, tokenizer, MESSAGES, 20)
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    completion = client.chat.completions.create(**body)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (
        expected,
        "length" if len(tokens) == 20 else "stop",
    )
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (prompt_tokens, len(tokens))
    *chunks, usage_chunk = client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert usage_chunk.usage.total_tokens == completion.usage.total_tokens
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason
    hub_completion = InferenceClient(base_url=service.url, api_key=service.key).chat_completion(
        MESSAGES, max_tokens=20, temperature=0
    )
    [handle_reply] = service.call_handle(f"handle.chat.remote(**{body!r}).result()")
    assert hub_completion.choices[0].message.content == handle_reply["choices"][0]["message"]["content"] == expected
    stop = expected.split()[3]
    stopped = client.chat.completions.create(**body, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (expected[: expected.index(stop)], "stop")


def test_concurrent_mc_passes_do_not_change_deterministic_replies(service, client):
    def generate_text(options):
        completion = client.chat.completions.create(model="generator", messages=MESSAGES, max_tokens=30, **options)
        return completion.choices[0].message.content

    sampling_options = [{"temperature": 0}, *({"seed": seed} for seed in range(4))]
    sequential_texts = list(map(generate_text, sampling_options))
    with ThreadPoolExecutor(6) as executor:
        beliefs_future = executor.submit(
            service.post, "/v1/beliefs", {"narrative": "a", "mc_passes": 4, "max_new_tokens": 30}
        )
        assert list(executor.map(generate_text, sampling_options)) == sequential_texts
        assert beliefs_future.result()["mc_passes"] == 4


def test_chat_options(client):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Repeat: 🙂 𠮷 東京"}]},
    ]
    body = {"model": "generator", "messages": messages, "n": 3, "seed": -5, "top_p": 0.95, "max_tokens": 24}
    texts = [choice.message.content for choice in client.chat.completions.create(**body).choices]
    streamed_texts = [""] * 3
    for chunk in client.chat.completions.create(**body, stream=True):
        streamed_texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed_texts == texts
    assert len(set(texts)) > 1


def test_structured_output(client):
    class City(pydantic.BaseModel):
        name: Literal["Paris", "Rome"]
        is_capital: bool

    reply = client.chat.completions.parse(
        model="generator", messages=MESSAGES, response_format=City, max_tokens=60, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, City)
    body = {
        "model": "generator",
        "messages": MESSAGES,
        "max_tokens": 4,
        "seed": 0,
        "response_format": {"type": "json_object"},
    }
    assert client.chat.completions.create(**body).choices[0].message.content.startswith("{")


def test_openai_errors_and_models(client):
    assert {"embedder", "generator"} < {model.id for model in client.models.list()}
    assert client.models.retrieve(model_sets.SMOL).id == "generator"
    with pytest.raises(openai.NotFoundError, match="generator"):
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError) as error_info:
        client.chat.completions.create(
            model="generator", messages=[{"role": "user", "content": "a " * 9000}], stream=True
        )
    assert error_info.value.code == "context_length_exceeded"


def test_langchain_request_bodies(service):
    body = {"model": "embedder", "encoding_format": "base64"}
    assert (
        len(service.post("/v1/embeddings", {**body, "input": [f"text {index}" for index in range(1000)]})["data"])
        == 1000
    )
    assert len(service.post("/v1/embeddings", {**body, "input": ""})["data"]) == 1
    response = service.http.post("/v1/embeddings", json={**body, "input": [[9906, 1917]]})
    assert response.status_code == 400
    assert "check_embedding_ctx_length=False" in response.json()["error"]["message"]
    rerank_body = {"model": "reranker", "query": QUERY, "documents": DOCUMENTS, "top_n": 3, "max_tokens_per_doc": None}
    assert service.post("/v2/rerank", rerank_body)["results"][0]["index"] == 1


def test_llamaindex_request_bodies(service):
    bare_key = {"authorization": service.key}
    ranks = httpx.post(f"{service.url}/rerank", json={"query": QUERY, "texts": DOCUMENTS}, headers=bare_key).json()
    assert [list(rank) for rank in ranks] == [["index", "score"]] * 3
    assert ranks[0]["index"] == 1
    assert len(service.post("/embed", {"inputs": DOCUMENTS, "truncate": True})) == 3


def test_dify_request_bodies(service):
    for name, kind, length in [
        ("embedder", "embedding", 256),
        ("reranker", "reranker", 512),
        ("staged-reranker", "reranker", 512),
    ]:
        info = service.http.get(f"/models/{name}/info").json()
        assert (list(info["model_type"]), info["max_input_length"], info["max_client_batch_size"]) == (
            [kind],
            length,
            2048,
        )
    [tokens] = service.post("/models/embedder/tokenize", {"inputs": ["Paris"]})
    assert tokens[:2] == [
        {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None},
        {"id": 3000, "text": "Paris", "special": False, "start": 0, "stop": 5},
    ]
    assert service.post("/models/embedder/v1/embeddings", {"input": ["Paris"]})["usage"]["total_tokens"] == 3
    assert (
        service.post("/models/reranker/rerank", {"query": QUERY, "texts": DOCUMENTS, "return_text": True})[0]["text"]
        == DOCUMENTS[1]
    )
    body = {"model": "reranker", "query": QUERY, "documents": DOCUMENTS, "top_n": None, "return_documents": True}
    assert [result["document"]["text"] for result in service.post("/v1/rerank", body)["results"]] == [
        DOCUMENTS[index] for index in (1, 2, 0)
    ]


def test_open_webui_request_body(service):
    body = {"model": "staged-reranker", "query": QUERY, "documents": DOCUMENTS * 3, "top_n": 9}
    assert sorted(result["index"] for result in service.post("/v1/rerank", body)["results"]) == list(range(9))
