"""LiteLLM, LangChain and LlamaIndex, with their defaults, against the service at APPELLATE_URL.

This runs in a separate virtual environment, since these packages' pins conflict with the project's.
"""

import asyncio
import json
import os
from typing import Literal

import litellm
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.prompts import PromptTemplate
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.jinaai.base import _JinaAPICaller
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.cohere_rerank import CohereRerank
from llama_index.postprocessor.jinaai_rerank import JinaRerank
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference
from pydantic import BaseModel

URL = os.environ["APPELLATE_URL"]
KEY = os.environ["APPELLATE_API_KEY"]
V1_OPTIONS = {"api_base": f"{URL}/v1", "api_key": KEY}
QUERY = "What is the capital of France?"
WEATHER_QUERY = "What is the weather in Paris?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Lyon is in France."]
GREEDY_OPTIONS = {"temperature": 0}  # for deterministic replies


class City(BaseModel):
    """A city."""

    name: Literal["Paris", "Rome"]
    is_capital: bool


@pytest.fixture
def calls():
    return []


@pytest.fixture
def get_weather(calls):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        calls.append(city)
        return "Sunny, 31 degrees"

    return get_weather


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm_chat(provider):
    def create_completion(content, history=(), **options):
        messages = [{"role": "user", "content": content}, *history]
        return litellm.completion(f"{provider}/generator", messages, **V1_OPTIONS, **GREEDY_OPTIONS, **options)

    assert "Paris" in create_completion(QUERY).choices[0].message.content
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in create_completion(QUERY, stream=True))
    assert (
        City.model_validate_json(create_completion(QUERY, response_format=City).choices[0].message.content).name
        == "Paris"
    )
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [
        {
            "type": "function",
            "function": {"name": "get_weather", "description": "Get the weather in a city.", "parameters": parameters},
        }
    ]
    message = create_completion(WEATHER_QUERY, tools=tools).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny, 31 degrees"}
    assert "31" in create_completion(WEATHER_QUERY, [message, result], tools=tools).choices[0].message.content
    with pytest.raises(litellm.ContextWindowExceededError):
        create_completion("a " * 9000)


@pytest.mark.parametrize(
    ("provider", "base_path"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("infinity", ""), ("jina_ai", "/v1")]
)
def test_litellm_embeddings(provider, base_path):
    reply = litellm.embedding(f"{provider}/embedder", DOCUMENTS, api_base=URL + base_path, api_key=KEY)
    assert [len(item["embedding"]) for item in reply.data] == [384] * 3


@pytest.mark.parametrize(
    ("provider", "base_path"),
    [("cohere", ""), ("jina_ai", ""), ("infinity", ""), ("huggingface", ""), ("hosted_vllm", "/v1")],
)
def test_litellm_rerank(provider, base_path):
    reply = litellm.rerank(f"{provider}/reranker", QUERY, DOCUMENTS, top_n=2, api_base=URL + base_path, api_key=KEY)
    assert [result["index"] for result in reply.results] == [1, 2]
    assert reply.results[0].get("document", {"text": DOCUMENTS[1]}) == {"text": DOCUMENTS[1]}


def test_langchain(get_weather, calls):
    model = ChatOpenAI(model="generator", base_url=f"{URL}/v1", api_key=KEY, **GREEDY_OPTIONS)
    assert "Paris" in model.invoke(QUERY).content
    assert "Paris" in "".join(chunk.content for chunk in model.stream(QUERY))
    for options in ({}, {"method": "function_calling"}):
        assert model.with_structured_output(City, **options).invoke(QUERY).name == "Paris"
    messages = create_agent(model, [get_weather]).invoke({"messages": [WEATHER_QUERY]}, {"recursion_limit": 8})[
        "messages"
    ]
    assert calls == ["Paris"]
    assert "31" in messages[-1].content
    embeddings = OpenAIEmbeddings(model="embedder", base_url=f"{URL}/v1", api_key=KEY, check_embedding_ctx_length=False)
    assert len(embeddings.embed_query(QUERY)) == 384


def test_llamaindex_chat(get_weather, calls):
    assert (
        "Paris"
        in OpenAILike(model="generator", **V1_OPTIONS, **GREEDY_OPTIONS).complete("The capital of France is").text
    )
    model = OpenAILike(
        model="generator", is_chat_model=True, is_function_calling_model=True, **V1_OPTIONS, **GREEDY_OPTIONS
    )
    assert "Paris" in model.chat([ChatMessage(content=QUERY)]).message.content
    assert model.structured_predict(City, PromptTemplate(QUERY)).name == "Paris"

    async def run_agent():
        return await FunctionAgent(tools=[get_weather], llm=model).run(WEATHER_QUERY, max_iterations=4)

    assert "31" in str(asyncio.run(run_agent()))
    assert calls == ["Paris"]


def test_llamaindex_embeddings():
    tei = TextEmbeddingsInference("embedder", base_url=URL, auth_token=KEY)
    vectors = [model.get_text_embedding(QUERY) for model in (OpenAILikeEmbedding("embedder", **V1_OPTIONS), tei)]
    # Its public class has no setting for the URL.
    vectors += _JinaAPICaller("embedder", f"{URL}/v1", KEY).get_embeddings([QUERY], task="text-matching")
    assert all(vector == pytest.approx(vectors[0], abs=1e-5) for vector in vectors)


@pytest.mark.parametrize(
    "create_reranker",
    [
        lambda: CohereRerank(model="reranker", api_key=KEY, base_url=URL),
        lambda: JinaRerank(model="reranker", api_key=KEY, base_url=f"{URL}/v1"),
        lambda: TextEmbeddingInference(base_url=URL, auth_token=f"Bearer {KEY}"),
    ],
)
def test_llamaindex_rerank(create_reranker):
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in DOCUMENTS]
    assert create_reranker().postprocess_nodes(nodes, query_str=QUERY)[0].node.text == DOCUMENTS[1]
