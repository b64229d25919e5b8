"""Requests that work against vLLM, TEI, Infinity or llama.cpp, and so must work here."""

import gzip
import json
import re
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import openai
import pytest
import torch

from tests.support import model_sets, oracles
from tests.support.client_examples import DOCUMENTS, MESSAGES, QUERY
from tests.support.cluster import ROOT, wait_until

CHAT_BODY = {"messages": MESSAGES, "max_tokens": 12, "temperature": 0}
RERANK_BODY = {"query": QUERY, "documents": DOCUMENTS}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A city's weather", "parameters": CITY_SCHEMA}}
]
# By path: the model, a valid body, and a body that exceeds a limit.
ROUTE_CASES = {
    "/v1/completions": ("generator", {"prompt": "a", "max_tokens": 1}, {"prompt": ["a"] * 2049}),
    "/embed_all": ("embedder", {"inputs": "a"}, {"inputs": ["a b c " * 90] * 200}),
    "/embed_sparse": ("sparse", {"inputs": "a"}, {"inputs": ["a"] * 2049}),
    "/similarity": (
        "embedder",
        {"inputs": {"source_sentence": "a", "sentences": []}},
        {"inputs": {"source_sentence": "a", "sentences": ["a"] * 2048}},
    ),
    "/decode": ("embedder", {"ids": [300]}, {"ids": [300] * 500_001}),
}


@pytest.fixture(scope="module")
def oracle():
    return oracles.load_language_model(model_sets.SMOL)


def generate_chat_text(service, **options):
    return service.post("/chat/completions", CHAT_BODY | options)["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("path", "body", "ignored"),
    [
        ("/v1/embeddings", {"input": "a", "drop_params": True}, "drop_params"),
        ("/v1/embeddings", {"input": "a", "encoding_type": "float", "task": "text-matching", "dimensions": 0}, None),
        (
            "/v1/embeddings",
            {"input": "a", "task": "separation", "late_chunking": False, "embed_dtype": "float32"},
            None,
        ),
        ("/embed", {"inputs": "a", "x\r\ny: é": 1}, "x%0D%0Ay%3A%20%C3%A9"),
        ("/v2/rerank", {**RERANK_BODY, "priority": 3, "max_chunks_per_doc": 1}, "priority"),
        (
            "/v1/chat/completions",
            {**CHAT_BODY, "best_of": 1, "modalities": ["text"], "store": False, "user": "u"},
            None,
        ),
        (
            "/v1/chat/completions",
            {**CHAT_BODY, "messages": [{**MESSAGES[0], "cache_control": {}}], "stream": True, "b": 1},
            "b,cache_control",
        ),
    ],
)
def test_neutral_values_are_accepted_and_unknown_fields_reported(service, path, body, ignored):
    response = service.http.post(path, json=body)
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, ignored), response.text


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", {**CHAT_BODY, "max_token": 5}, "did you mean max_tokens"),
        ("/v1/chat/completions", {**CHAT_BODY, "modalities": ["text", "audio"]}, "audio output is not supported"),
        ("/v1/chat/completions", {**CHAT_BODY, "use_beam_search": True}, "beam search is not supported"),
        ("/v1/chat/completions", {**CHAT_BODY, "logit_bias": {"99999999": 1}}, "logit_bias.*99999999"),
        ("/v1/chat/completions", {**CHAT_BODY, "guided_regex": "("}, "guided_regex"),
        ("/v1/chat/completions", {**CHAT_BODY, "tool_choice": "required"}, "tool_choice"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a " * 9000}]},
            "This model's maximum context length is 8192",
        ),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": [99999999]}, "prompt.*99999999"),
        ("/v1/rerank", {**RERANK_BODY, "topN": 1}, "did you mean top_n"),
        ("/v1/embeddings", {"input": "a", "encoding_type": "ubinary"}, "encoding_type"),
        ("/decode", {"ids": [99999999]}, "ids.*99999999"),
        ("/v1/verify", {"inputs": "a", "drop_params": True}, "drop_params"),
        ("/v1/verify", {"messages": [{**MESSAGES[0], "mood": 1}]}, "mood"),
    ],
)
def test_unsupported_or_misspelled_field_is_rejected(service, path, body, cause):
    response = service.http.post(path, json=body)
    assert response.status_code == 400, response.text
    assert re.search(cause, response.text), response.text


def test_message_metadata_does_not_change_completion(service):
    plain_messages = [*MESSAGES, {"role": "assistant", "content": "Nile."}, *MESSAGES]
    annotated_messages = [
        {**MESSAGES[0], "name": "ana"},
        {**plain_messages[1], "tool_calls": [], "reasoning_content": "Hm.", "refusal": None},
        *MESSAGES,
    ]
    assert generate_chat_text(
        service, messages=annotated_messages, chat_template_kwargs={"enable_thinking": False}
    ) == generate_chat_text(service, messages=plain_messages)


def test_sampling_fields(service, oracle):
    model, tokenizer = oracle
    assert (
        generate_chat_text(service, temperature=2, top_k=1)
        == generate_chat_text(service, temperature=2, min_p=1)
        == generate_chat_text(service)
    )
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    penalized = model.generate(**prompt, max_new_tokens=12, repetition_penalty=2.0)[0, prompt.input_ids.shape[1] :]
    assert (
        generate_chat_text(service, repetition_penalty=2)
        == tokenizer.decode(penalized, skip_special_tokens=True)
        != generate_chat_text(service)
    )
    assert generate_chat_text(service, logit_bias={tokenizer.encode(" cat")[0]: 100}) == " cat" * 12
    assert generate_chat_text(service, guided_choice=["Nile", "Po"]) in ("Nile", "Po")
    assert re.fullmatch(r"\d{4}", generate_chat_text(service, structured_outputs={"regex": r"\d{4}"}))
    prefilled_messages = [*MESSAGES, {"role": "assistant", "content": "The capital of France is"}]
    assert generate_chat_text(service, messages=prefilled_messages, continue_final_message=True).startswith(" Paris")


def test_streaming_and_non_streaming_logprobs_match_transformers(client, oracle):
    model, tokenizer = oracle
    tokens, token_count = oracles.generate_greedy(model, tokenizer, MESSAGES, 12)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids + tokens
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, token_count - 1 : -1].log_softmax(1).topk(3).values
    options = {"model": "generator", **CHAT_BODY, "logprobs": True, "top_logprobs": 3}
    chunks = client.chat.completions.create(**options, stream=True)
    streamed_entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in (client.chat.completions.create(**options).choices[0].logprobs.content, streamed_entries):
        assert "".join(entry.token for entry in entries) == tokenizer.decode(tokens)
        logprobs = [[entry.logprob, *(top.logprob for top in entry.top_logprobs)] for entry in entries]
        np.testing.assert_allclose(logprobs, expected[:, [0, 0, 1, 2]], atol=1e-4)


def test_tool_call_round_trip(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"model": "generator", "tools": WEATHER_TOOLS, "temperature": 0, "max_tokens": 60}
    choice = client.chat.completions.create(messages=messages, tool_choice="required", **options).choices[0]
    with client.chat.completions.stream(messages=messages, tool_choice="required", **options) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) == json.loads(streamed.function.arguments) == {"city": "Paris"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 31 degrees"}]
    completion = client.chat.completions.create(messages=messages, tool_choice="none", **options)
    assert "31" in completion.choices[0].message.content


def test_text_completions(service, client, oracle):
    model, tokenizer = oracle
    prompts = ["The capital of France is", "1, 2, 3,"]
    options = {"model": "generator", "temperature": 0, "max_tokens": 6}
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    expected = [tokenizer.decode(model.generate(**encoding, max_new_tokens=6)[0]) for encoding in inputs]
    completion = client.completions.create(prompt=prompts, echo=True, logprobs=1, n=2, **options)
    assert [choice.text for choice in completion.choices] == [expected[0]] * 2 + [expected[1]] * 2
    assert completion.usage.prompt_tokens == sum(encoding.input_ids.numel() for encoding in inputs)
    logprobs = completion.choices[0].logprobs
    assert logprobs.token_logprobs[0] is None
    for offset, token in zip(logprobs.text_offset, logprobs.tokens, strict=True):
        assert expected[0][offset : offset + len(token)] == token
    chunks = client.completions.create(prompt=inputs[0].input_ids[0].tolist(), stream=True, **options)
    assert prompts[0] + "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
    handle_reply, streamed = service.call_handle(
        f"handle.complete.remote({prompts[0]!r}, **{options!r}).result()",
        f"list(handle.options(stream=True).complete_stream.remote({prompts[0]!r}, **{options!r}))",
    )
    assert prompts[0] + handle_reply["choices"][0]["text"] == expected[0]
    assert streamed[-1]["usage"]["completion_tokens"] == 6


def test_cached_tokens_and_salts(service):
    body = {**CHAT_BODY, "messages": [{"role": "user", "content": "Say more. " * 30}], "max_tokens": 1}
    usages = [
        service.post("/models/generator/v1/chat/completions", {**body, "cache_salt": salt})["usage"] for salt in "aab"
    ]
    full_block_token_count = (usages[0]["prompt_tokens"] - 1) // 16 * 16
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, full_block_token_count, 0]


def test_unknown_v1_path_returns_openai_error(client):
    with pytest.raises(openai.NotFoundError) as error_info:
        client.responses.create(model="generator", input="hi")
    assert error_info.value.code == "not_found"


def test_litellm_and_vllm_rerank_bodies(service):
    assert [
        result["index"] for result in service.post("/rerank", {"query": QUERY, "texts": DOCUMENTS, "top_n": 1})
    ] == [1]
    assert service.post("/rerank", {**RERANK_BODY, "return_documents": True})["results"][0]["document"] == DOCUMENTS[1]
    long_text = "Paris is the capital of France. " * 30
    for token_count, query, document in [(15, QUERY[:-1], long_text[:30]), (9, "What is the", "Paris is the")]:
        reply = service.post(
            "/v1/rerank", {"query": QUERY, "documents": [long_text], "truncate_prompt_tokens": token_count}
        )
        assert reply["truncated"] == [0]
        assert reply["usage"]["total_tokens"] == token_count
        assert [reply["results"][0]["relevance_score"]] == oracles.approx(
            oracles.compute_pair_scores(model_sets.RERANKER, query, [document])
        )


def test_tei_token_level_sparse_similarity_and_decode_routes(service):
    body = {"inputs": DOCUMENTS}
    vectors = oracles.compute_mean_vectors(model_sets.EMBEDDER, [QUERY, *DOCUMENTS])
    similarity_body = {"inputs": {"source_sentence": QUERY, "sentences": DOCUMENTS}}
    ids = [[token["id"] for token in tokens] for tokens in service.post("/tokenize", body)]
    token_embeddings = service.post("/embed_all", body)
    sparse = service.post("/embed_sparse", body)
    cosines = service.post("/similarity", similarity_body)
    decoded = service.post("/decode", {"ids": ids})
    replies = [token_embeddings, sparse, cosines, decoded]
    means = np.array([np.mean(embeddings, 0) for embeddings in token_embeddings])
    np.testing.assert_allclose(means / np.linalg.norm(means, axis=1, keepdims=True), vectors[1:], atol=1e-4)
    np.testing.assert_allclose(cosines, vectors[1:] @ vectors[0], atol=1e-4)
    assert decoded == [text.lower() for text in DOCUMENTS]
    assert list(sparse[0][0]) == ["index", "value"]
    calls = [
        f"embed_all.remote({DOCUMENTS!r})",
        f"embed_sparse.remote({DOCUMENTS!r})",
        f"similarity.remote({QUERY!r}, {DOCUMENTS!r})",
        f"decode.remote({ids!r})",
    ]
    assert service.call_handle(*(f"handle.{call}.result()" for call in calls)) == oracles.approx(replies)
    assert service.post("/models/sparse", body) == oracles.approx(sparse)
    assert service.http.get("/models/sparse/info").json()["model_type"] == {"embedding": {"pooling": "splade"}}


def test_routes_enforce_key_and_limits_and_export_metrics(service):
    for path, (model, body, too_large) in ROUTE_CASES.items():
        assert httpx.post(service.url + path, json=body).status_code == 401
        assert service.http.post(path, json=too_large).status_code == 413, path
        service.post(f"/models/{model}{path}", body)
    wait_until(lambda: sum(service.read_metric("appellate_requests_total", model="sparse", status="200")), 30)
    wait_until(lambda: sum(service.read_metric("appellate_requests_total", model="embedder", status="413")), 30)


def test_azure_path_with_trailing_slash_reaches_model(service):
    url = f"{service.url}/openai/deployments/embedder/embeddings/?api-version=2024-10-21"
    response = httpx.post(url, json={"input": "a"}, headers={"api-key": service.key}, timeout=60)
    assert response.json() == oracles.approx(service.post("/v1/embeddings", {"input": "a"}))


def test_cors(service):
    def send_preflight(origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return httpx.options(f"{service.url}/v1/embeddings", headers=headers)

    allowed = send_preflight("https://app.example.org")
    disallowed = send_preflight("https://other.example.org")
    assert allowed.is_success
    assert allowed.headers["access-control-allow-headers"] == "authorization"
    assert not disallowed.is_success
    assert "access-control-allow-origin" not in disallowed.headers
    unauthorized = httpx.post(f"{service.url}/embed", json={}, headers={"origin": "https://app.example.org"})
    assert (unauthorized.status_code, unauthorized.headers["access-control-allow-origin"]) == (
        401,
        "https://app.example.org",
    )


def test_compressed_bodies(service):
    def post_encoded(encoding, content):
        return service.http.post("/embed", content=content, headers={"content-encoding": encoding})

    body = json.dumps({"inputs": "a", "padding": "x" * 3_000_000}).encode()
    assert post_encoded("gzip", gzip.compress(body)).is_success
    assert post_encoded("Deflate", zlib.compress(body)).is_success
    assert post_encoded("gzip", gzip.compress(b" " * (40 << 20), 1)).status_code == 413
    for corrupt_content in (body[:99], gzip.compress(body)[:-9], gzip.compress(body) + b"x"):
        assert post_encoded("gzip", corrupt_content).status_code == 400
    response = post_encoded("br", body[:9])
    assert response.status_code == 415
    assert "br" in response.json()["error"]


@pytest.mark.parametrize(("scale", "exit_code"), [(1, 0), (3, 1)])
def test_compare_vectors_reports_norm_mismatch(service, scale, exit_code):
    class ScaledEmbeddingHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
            self.send_response(200)
            self.end_headers()
            [vector] = service.post("/embed", {"inputs": text})
            reply = {"data": [{"embedding": [scale * value for value in vector]}]}
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), ScaledEmbeddingHandler) as old_server, ThreadPoolExecutor(1) as executor:
        executor.submit(old_server.serve_forever)
        command = [
            sys.executable,
            ROOT / "docs/examples/compare_vectors.py",
            f"http://127.0.0.1:{old_server.server_port}",
            f"{service.url}/v1/embeddings",
            "embedder",
        ]
        process = subprocess.run(command, input=QUERY, env=service.environment, capture_output=True, text=True)
        old_server.shutdown()
    assert process.returncode == exit_code, process.stdout + process.stderr
    assert ("normalize" in process.stdout) == bool(exit_code), process.stdout + process.stderr
