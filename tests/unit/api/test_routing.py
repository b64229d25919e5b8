"""The route class in process: lenient validation, admission slots and unexpected errors."""

import asyncio

import httpx2
import pytest

from deployments.api.admission import AdmissionController
from deployments.api.app import build_http_app
from deployments.config.application import Config
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.operations.registry import ModelRegistry
from deployments.operations.wiring import Operations
from deployments.schemas.generation.output import Output
from tests.support.fakes import FakeDeployment, FakeObserver

MESSAGE = {"role": "user", "content": "hi"}


class FakeModel:
    """A stream pauses after its first output until `resume` is set. `embed` raises an error that quotes its input."""

    def __init__(self):
        self.paused = asyncio.Event()
        self.resume = asyncio.Event()

    async def complete(self, _request):
        return [Output(0, "hello", "stop")]

    async def stream_outputs(self, _request):
        yield [Output(0, "hel", None)]
        self.paused.set()
        await self.resume.wait()
        yield [Output(0, "lo", "stop")]

    async def embed(self, request):
        raise KeyError(request.texts[0])


@pytest.fixture
def model():
    return FakeModel()


@pytest.fixture
def client(model):
    models = {"embedder": EmbedderConfig(model="org/e"), "generator": GeneratorConfig(model="org/g", instruction="")}
    config = Config(models=models, limits={"open_requests": 1})
    registry = ModelRegistry(config, {name: FakeDeployment(model) for name in models}, FakeObserver())
    app = build_http_app(config, Operations(config, registry), AdmissionController(config.limits))
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test")


async def test_nested_unknown_field_is_ignored_only_on_lenient_route(client):
    body = {"messages": [{**MESSAGE, "mood": 1}]}
    response = await client.post("/v1/chat/completions", json=body)
    assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "mood")
    response = await client.post("/v1/verify", json=body)
    assert response.status_code == 400
    assert "messages.0.mood: unknown" in response.json()["error"]
    response = await client.post("/v1/chat/completions", json={"messages": [MESSAGE]})
    assert "x-ignored-fields" not in response.headers


async def test_stream_holds_admission_slot_until_it_ends(client, model):
    stream = asyncio.create_task(client.post("/v1/chat/completions", json={"messages": [MESSAGE], "stream": True}))
    await asyncio.wait_for(model.paused.wait(), 10)
    assert (await client.get("/v1/models")).status_code == 429
    assert (await client.get("/health")).status_code == 200
    model.resume.set()
    assert (await stream).text.endswith("data: [DONE]\n\n")
    assert (await client.get("/v1/models")).status_code == 200


async def test_unexpected_error_does_not_expose_prompt(client, caplog):
    prompt = "confidential text"
    response = await client.post("/embed", json={"inputs": prompt})
    assert (response.status_code, response.json()["error_type"]) == (500, "Backend")
    assert prompt not in response.text + caplog.text
