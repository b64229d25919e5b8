"""Inputs that have broken other servers. After each, conftest checks that an ordinary request succeeds."""

import asyncio
import json
import re
import time

import httpx
import jsonschema
import numpy as np
import pytest

from tests.support import scenarios
from tests.support.cluster import wait_until

LONG_TEXT = "the river " * 300
RERANK_BODY = {"query": "river", "documents": ["a river", "a city"]}
CHAT_BODY = {"messages": [{"role": "user", "content": "hi"}]}
FORMAT_WITHOUT_SCHEMA = {"type": "json_schema", "json_schema": {"name": "anything"}}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {}, 400, "input"),
        ("/v1/embeddings", [], 400, "JSON object"),
        ("/v1/embeddings", {"input": ["a", None]}, 400, "input.1"),
        ("/v1/embeddings", {"input": "a", "dimensions": -1}, 400, "dimensions"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "384"),
        ("/v1/embeddings", {"input": "a", "late_chunking": True}, 400, "late_chunking"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, 400, "embedder"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "embedder"),
        ("/embed", {"inputs": ["a", LONG_TEXT], "truncate": False}, 400, "input 1.* 254"),
        ("/embed", {"inputs": ["a"] * 2049}, 413, "2048"),
        ("/models/embedder", {"inputs": "a", "parameters": {"max_length": 513}}, 400, "512"),
        ("/models/google/flan-t5-small", {"inputs": "a"}, 400, "llm-reranker.*verifier"),
        ("/v1/rerank", {**RERANK_BODY, "top_n": -1}, 400, "top_n"),
        ("/v1/rerank", {**RERANK_BODY, "query": " "}, 400, "query"),
        ("/v1/rerank", {**RERANK_BODY, "query": LONG_TEXT}, 400, "query.*512"),
        ("/v1/rerank", {**RERANK_BODY, "query": LONG_TEXT, "model": "llm-reranker"}, 400, "query.*512"),
        ("/v1/rerank", {**RERANK_BODY, "query": "the river " * 254}, 400, "query.*only 1 of"),
        ("/v1/rerank", {"query": "the river " * 150, "documents": ["a"] * 3, "model": "by-vector"}, 400, "query.*256"),
        ("/v1/chat/completions", {**CHAT_BODY, "response_format": FORMAT_WITHOUT_SCHEMA}, 400, "schema"),
        ("/v1/rerank", {**RERANK_BODY, "max_chunks_per_doc": 5}, 400, "max_chunks_per_doc"),
        ("/rerank", {"query": "a"}, 400, "texts.*documents"),
        ("/v1/chat/completions", {**CHAT_BODY, "tools": [{"type": "function"}]}, 400, "tools"),
        ("/v1/chat/completions", {**CHAT_BODY, "top_logprobs": 2}, 400, "logprobs"),
        ("/v1/chat/completions", {**CHAT_BODY, "max_tokens": 1, "max_completion_tokens": 2}, 400, "disagree"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "text parts",
        ),
        ("/models/generator", {"inputs": "a", "parameters": {"mc_passes": 33}}, 400, "32"),
        ("/models/generator", {"inputs": LONG_TEXT * 4}, 400, "2048"),
        ("/v1/verify", {"inputs": LONG_TEXT}, 400, "512"),
        ("/v1/verify", {"inputs": "a", "alpha": 5}, 400, "alpha"),
        ("/v1/verify", {"task": "passage-question", "inputs": "a"}, 400, "passage.*question"),
        (
            "/v1/verify",
            {"items": [{"inputs": "a"}, {"task": "other", "inputs": "a"}]},
            404,
            "items.1.*passage-question",
        ),
        ("/nowhere", {}, 404, "/docs"),
    ],
)
def test_error_message_names_cause(service, path, body, status, cause):
    response = service.http.post(path, json=body)
    assert response.status_code == status, response.text
    assert re.search(cause, response.text), response.text
    assert response.headers["x-request-id"]


def test_error_format_follows_protocol(service):
    def post_invalid_json(path):
        return service.http.post(path, content=b"{not json").json()

    assert set(post_invalid_json("/v1/embeddings")["error"]) == {"message", "type", "param", "code"}
    assert set(post_invalid_json("/embed")) == {"error", "error_type"}
    assert set(post_invalid_json("/v2/rerank")) == {"id", "message", "detail"}


@pytest.mark.parametrize(("inputs", "count"), [("", 1), ([], 0), (["a", ""], 2)])
def test_empty_inputs(service, inputs, count):
    assert len(service.post("/embed", {"inputs": inputs})) == count
    assert len(service.post("/v1/embeddings", {"input": inputs, "encoding_format": "base64"})["data"]) == count


@pytest.mark.parametrize("model", ["reranker", "llm-reranker"])
def test_empty_short_and_long_documents(service, model):
    def get_scores(documents):
        response = service.http.post("/v1/rerank", json={"model": model, "query": "river", "documents": documents})
        by_index = sorted(response.json()["results"], key=lambda result: result["index"])
        return [result["relevance_score"] for result in by_index], response

    batch_scores, response = get_scores(["hi", LONG_TEXT, ""])
    assert len(batch_scores) == 3
    assert get_scores(["hi"])[0] == pytest.approx(batch_scores[:1], abs=1e-4)
    assert response.json()["truncated"] == [1]
    assert response.headers["x-truncated-indices"] == "1"
    assert get_scores([])[0] == []


@pytest.mark.parametrize("top_n", [None, 0, 99])
def test_null_zero_or_large_top_n_returns_all(service, top_n):
    assert len(service.post("/v2/rerank", {**RERANK_BODY, "top_n": top_n})["results"]) == 2


def test_truncated_embedding_is_normalized(service):
    vector = service.post("/v1/embeddings", {"input": "a", "dimensions": 32})["data"][0]["embedding"]
    assert len(vector) == 32
    assert np.linalg.norm(vector) == pytest.approx(1)


def test_lone_surrogate_is_rejected(service):
    body = b'{"query": "a", "texts": ["\\ud83d"], "return_text": true}'
    response = service.http.post("/rerank", content=body)
    assert response.status_code == 400
    assert "surrogate" in response.json()["error"]


def test_tokenize_offsets_are_bytes(service):
    sentence = "北京 is 中国的首都"
    [tokens] = service.post("/tokenize", {"inputs": sentence, "add_special_tokens": False})
    assert (
        [sentence.encode()[token["start"] : token["stop"]].decode() for token in tokens]
        == [token["text"] for token in tokens]
        == [*"北京", "is", *"中国的首都"]
    )


def list_operations(document):
    """Return `(path, method, operation)` for each operation of an OpenAPI document."""
    return [
        (path, method, operation)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    ]


def fill_absent_fields_with_null(body, request_schema, document):
    """Return `body` with None for each property of its schema that it omits."""
    schema_names = re.findall(r'schemas/([^"]+)', json.dumps(request_schema))
    candidates = [document["components"]["schemas"][name]["properties"] for name in schema_names]
    properties = next(candidate for candidate in candidates if body.keys() <= candidate.keys())
    return dict.fromkeys(properties) | body


def test_openapi_examples_succeed_and_replies_match_schemas(service):
    document = service.http.get("/openapi.json").json()
    assert "swagger" in service.http.get("/docs").text
    tasks = service.http.get("/v1/certificates").json()["tasks"]
    [certificate_id] = {task["certificate_id"] for task in tasks} - {None}
    for path, method, operation in list_operations(document):
        if (path, method) == ("/v1/certificates", "post"):  # only calibration produces a valid body
            continue
        content = operation["requestBody"]["content"]["application/json"] if method == "post" else None
        examples = content["examples"] if content else {"": {"value": None}}
        for example_name, example in examples.items():
            path_values = {
                parameter["name"]: parameter.get("example", certificate_id)
                for parameter in operation.get("parameters", [])
            }
            if example_name in service.get_health():
                path_values["name"] = example_name
            url = path.format_map(path_values)
            body = example["value"]
            if body:
                body = fill_absent_fields_with_null(body, content["schema"], document)
            response = service.http.request(method, url, json=body)
            assert response.status_code == 200, (url, response.text)
            if response.content:
                schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
                assert schema, path
                jsonschema.validate(response.json(), {**schema, "components": document["components"]})


def test_all_routes_except_health_require_api_key(service):
    unlisted = [(path, "get", None) for path in ("/docs", "/openapi.json", "/nowhere")]
    document = service.http.get("/openapi.json").json()
    for path, method, _ in list_operations(document) + unlisted:
        url = service.url + re.sub("{.*}", "embedder", path)
        for headers in [{}, {"authorization": "Bearer s3cre"}, {"authorization": "Bearer é".encode()}]:
            status = httpx.request(method, url, headers=headers).status_code
            assert status == (200 if path.endswith("/health") else 401), path


def read_counter_after_export(service, metric, model):
    """Wait until pending updates of a counter are exported, and return its total for `model`."""
    time.sleep(5)  # two of the test cluster's reporting intervals
    return sum(service.read_metric(metric, model=model))


async def test_coalesced_requests_keep_own_options_and_errors(service):
    bodies = [
        {"inputs": f"river {index} flows north to the sea", "parameters": {"max_length": [4, 6, 99, 600][index % 4]}}
        for index in range(120)
    ]
    initial_count = read_counter_after_export(service, "appellate_queue_seconds_count", "embedder")
    async with scenarios.create_session(service) as http:

        async def send_request(body):
            async with http.post("/models/embedder", json=body) as response:
                return await response.json()

        replies = await asyncio.gather(*map(send_request, bodies))
    wait_until(lambda: sum(service.read_metric("appellate_queue_seconds_count", model="embedder")) > initial_count, 30)
    call_count = read_counter_after_export(service, "appellate_queue_seconds_count", "embedder") - initial_count
    assert 0 < call_count < sum("embeddings" in reply for reply in replies) == 90  # some were coalesced
    for body, reply in zip(bodies, replies, strict=True):
        unbatched_reply = service.http.post("/models/embedder", json=body).json()
        np.testing.assert_allclose(reply.pop("embeddings", 0), unbatched_reply.pop("embeddings", 0), atol=1e-5)
        assert reply == unbatched_reply


def count_held_slots(service, model):
    return sum(service.read_metric("appellate_held", model=model))


async def test_disconnect_cancels_queued_work(service):
    body = {"model": "llm-reranker", "query": "river", "documents": [LONG_TEXT] * 50}
    initial_token_count = sum(service.read_metric("appellate_tokens_total", model="llm-reranker"))
    document_token_count = service.post("/v1/rerank", {**body, "documents": [LONG_TEXT]})["usage"]["total_tokens"]
    assert document_token_count >= 512
    wait_until(
        lambda: (
            sum(service.read_metric("appellate_tokens_total", model="llm-reranker")) - initial_token_count
            >= document_token_count
        ),
        30,
    )
    initial_count = read_counter_after_export(service, "appellate_tokens_total", "llm-reranker")
    disconnect_count = 0
    async with scenarios.create_session(service) as http:
        for timeout_s in [0.01] * 20 + [0.3]:
            try:
                await asyncio.wait_for(http.post("/v1/rerank", json=body), timeout_s)
            except TimeoutError:
                disconnect_count += 1
    processed_token_count = read_counter_after_export(service, "appellate_tokens_total", "llm-reranker") - initial_count
    assert disconnect_count == 21
    assert processed_token_count < 50 * document_token_count / 2


@pytest.mark.parametrize("stream", [False, True])
async def test_disconnect_releases_generation_slot(service, stream):
    long_output_format = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3000}},
    }
    async with scenarios.create_session(service) as http:

        async def read_completion():
            async with http.post(
                "/v1/chat/completions", json={**CHAT_BODY, "stream": stream, "response_format": long_output_format}
            ) as response:
                await response.read()

        reader = asyncio.create_task(read_completion())
        await scenarios.wait_until_async(lambda: count_held_slots(service, "generator"), 20)
        reader.cancel()
    wait_until(lambda: not count_held_slots(service, "generator"), 12)


async def test_health_responds_while_max_size_body_is_parsed(service):
    body = json.dumps({"inputs": ["the river " * 1630] * 2048, "truncate": False})
    health_reply_count = 0
    async with scenarios.create_session(service) as http:
        large_request = asyncio.create_task(http.post("/embed", data=body))
        while not large_request.done():
            async with http.get("/health") as response:
                if response.status == 200:
                    health_reply_count += 1
        large_response = await large_request
        assert large_response.status == 400
        assert "input 0" in await large_response.text()
        assert health_reply_count > 20


def test_logs_contain_no_prompt_or_key(service):
    secret = "Zebulon Quarrington"
    for path, body in [
        ("/embed", {"inputs": [secret, 1]}),
        ("/v1/verify", {"task": "chosen", "inputs": secret}),
        ("/v1/verify", {"inputs": secret + LONG_TEXT}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": secret}], "max_tokens": 2}),
    ]:
        service.http.post(path, json=body)
    service.call_handle(f"handle.embed.remote([{secret!r}], dimensions=999).result()")
    state_text = "".join(path.read_text(errors="replace") for path in (service.directory / "state").iterdir())
    all_logs = service.read_ray_logs() + service.log.read_text() + state_text
    assert "appellate" in all_logs
    assert secret not in all_logs
    assert service.key not in all_logs
