"""The HTTP application in process, with fake deployments: other servers' paths and fields, and the limits."""

import httpx2
import numpy as np
import openai
import pytest

from deployments.api.admission import AdmissionController
from deployments.api.app import build_http_app
from deployments.config.application import Config, hash_api_key
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.config.models.reranker import RerankerConfig, StagedConfig
from deployments.operations.registry import ModelRegistry
from deployments.operations.wiring import Operations
from deployments.schemas.embedding import Embeddings
from deployments.schemas.generation.output import Output
from deployments.schemas.reranking import RerankResult
from tests.support.fakes import FakeDeployment, FakeObserver

MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def chat_requests():
    return []


@pytest.fixture(scope="module")
def app(chat_requests):
    async def complete(request):
        chat_requests.append(request)
        return [Output(0, "hello", "stop")]

    async def rerank(request):
        return RerankResult(np.zeros(len(request.documents)), 1, [])

    async def embed(request):
        return Embeddings(np.ones((len(request.texts), 2), np.float32), [1] * len(request.texts), [])

    models = {
        "embedder": EmbedderConfig(model="org/embedder"),
        "first": GeneratorConfig(model="org/first", instruction=""),
        "second": GeneratorConfig(model="org/second", instruction="", aliases=["gpt-4o"]),
        "large": RerankerConfig(model="org/large", max_documents=6),
        "small": RerankerConfig(model="org/small", max_documents=2),
        "staged": StagedConfig(shortlist="embedder", rerank="large", depth=2),
    }
    config = Config(models=models, limits={"inputs": 4}, api_key_digest=hash_api_key(b"key"))
    deployments = {name: FakeDeployment(complete=complete, rerank=rerank, embed=embed) for name in models}
    operations = Operations(config, ModelRegistry(config, deployments, FakeObserver()))
    return build_http_app(config, operations, AdmissionController(config.limits))


@pytest.fixture
def client(app):
    headers = {"authorization": "Bearer key"}
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test", headers=headers)


def create_azure_client(app, api_key="key", **options):
    http_client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
    return openai.AsyncAzureOpenAI(
        azure_endpoint="http://test", api_key=api_key, api_version="2024-10-21", http_client=http_client, **options
    )


async def test_azure_client_selects_model_by_deployment(app):
    azure = create_azure_client(app)
    assert (await azure.chat.completions.create(model="gpt-4o", messages=MESSAGES)).model == "second"
    assert (await azure.completions.create(model="org/second", prompt="a")).model == "second"
    assert (await azure.embeddings.create(model="embedder", input="a")).data[0].embedding == [1, 1]
    assert "first" in [model.id async for model in azure.models.list()]
    pinned = create_azure_client(app, azure_deployment="second")
    assert (await pinned.chat.completions.create(model="other", messages=MESSAGES)).model == "second"
    with pytest.raises(openai.NotFoundError, match="unknown"):
        await azure.chat.completions.create(model="other", messages=MESSAGES)


async def test_alternative_paths_check_the_key(app, client):
    with pytest.raises(openai.AuthenticationError):
        await create_azure_client(app, "wrong").embeddings.create(model="embedder", input="a")
    for path in ("/v1/embeddings/", "/openai/v1/embeddings", "/openai/deployments/embedder/embeddings/"):
        assert (await client.post(path, json={"input": "a"})).status_code == 200
        assert (await client.post(path, json={"input": "a"}, headers={"authorization": ""})).status_code == 401
    assert (await client.post("/", json={"inputs": "a"})).status_code == 200


@pytest.mark.parametrize("field", ["reasoning_format", "reasoning_in_content", "repetition_penalty_range"])
async def test_similar_field_of_another_server_is_ignored(client, field):
    response = await client.post("/v1/chat/completions", json={"messages": MESSAGES, field: "none"})
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, field)


@pytest.mark.parametrize("field", ["max_token", "maxTokens", "temprature", "temperatrue", "max_new_tokens"])
async def test_typo_is_refused_with_correct_name(client, field):
    response = await client.post("/v1/chat/completions", json={"messages": MESSAGES, field: 1})
    assert response.status_code == 400
    assert ("max_tokens" if field.startswith("max") else "temperature") in response.text


@pytest.mark.parametrize("thinking", ["Hm.", [{"type": "text", "text": "Hm."}]])
async def test_thinking_part_becomes_reasoning_content(client, chat_requests, thinking):
    parts = [
        {"type": "thinking", "thinking": thinking, "signature": "a"},
        {"type": "redacted_thinking", "data": "a"},
        {"type": "text", "text": "Nile."},
    ]
    messages = [*MESSAGES, {"role": "assistant", "content": parts}, *MESSAGES]
    assert (await client.post("/v1/chat/completions", json={"messages": messages})).status_code == 200
    message = chat_requests[-1].messages[1]
    assert (message.content, message.reasoning_content) == ("Nile.", "Hm.")


@pytest.mark.parametrize(("model", "limit"), [("large", 6), ("small", 2), ("staged", 4)])
async def test_document_limit_is_the_same_on_every_route(client, model, limit):
    for count, status in ((limit, 200), (limit + 1, 413)):
        documents = ["a"] * count
        bodies = [(path, {"model": model, "documents": documents}) for path in ("/v1/rerank", "/v2/rerank", "/rerank")]
        bodies += [(f"/models/{model}/rerank", {"texts": documents}), (f"/models/{model}", {"passages": documents})]
        for path, body in bodies:
            assert (await client.post(path, json={"query": "q", **body})).status_code == status, path


async def test_choice_count_is_limited_in_chat_and_completions(client):
    for path, body in (("/v1/chat/completions", {"messages": MESSAGES}), ("/v1/completions", {"prompt": "a"})):
        assert (await client.post(path, json={**body, "n": 4})).status_code == 200
        assert (await client.post(path, json={**body, "n": 5})).status_code == 413
