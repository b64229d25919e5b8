"""Constructs the operations, which the HTTP routes and the router's handle methods share."""

from functools import partial
from typing import Any

from deployments.common.errors import BadRequestError, NotFoundError
from deployments.config.application import Config
from deployments.config.models.classifier import ClassifierConfig
from deployments.operations import handlers
from deployments.operations.answer.answerer import Answerer
from deployments.operations.answer.claims import ClaimChecker
from deployments.operations.beliefs import Beliefs
from deployments.operations.classification import Classification
from deployments.operations.embedding import Embedding
from deployments.operations.generation.chat import Chat
from deployments.operations.generation.completion import TextCompletions
from deployments.operations.handlers import Handler
from deployments.operations.inspection import Inspection
from deployments.operations.registry import ModelRegistry
from deployments.operations.reranking import Reranking
from deployments.operations.sparse_embedding import SparseEmbedding
from deployments.operations.verification import Verification
from deployments.schemas.answer import Answer, AnswerRequest


class Operations:
    def __init__(self, config: Config, registry: ModelRegistry) -> None:
        self._config = config
        self.registry = registry
        self.verification = Verification(registry)
        self.inspection = Inspection(registry, self.verification.endpoints)
        self.embedding = Embedding(registry)
        self.reranking = Reranking(registry, self.embedding)
        self.sparse_embedding = SparseEmbedding(registry)
        self.chat = Chat(registry)
        self.completions = TextCompletions(registry)
        self.beliefs = Beliefs(registry, self.embedding)
        self.classification = Classification(registry)
        self._handlers_by_kind: dict[str, Handler] = {
            "embedder": partial(handlers.invoke_embedder, self.embedding),
            "sparse-embedder": self.sparse_embedding.handle_payload,
            "reranker": partial(handlers.invoke_reranker, self.reranking),
            "llm-reranker": partial(handlers.invoke_llm_reranker, self.reranking),
            "staged": partial(handlers.invoke_staged_reranker, self.reranking),
            "generator": partial(handlers.invoke_generator, self.beliefs, self.inspection),
            "verifier": partial(handlers.invoke_verifier, self.verification),
            "classifier": self.classification.handle_payload,
        }

    async def invoke_handler(self, requested_model: Any, payload: Any) -> Any:
        """Pass an unvalidated `payload` to the `POST /models/{name}` handler of the model's kind."""
        if not isinstance(requested_model, str) or not requested_model:
            raise BadRequestError("name: must be a model's name")
        model_name = self.registry.resolve_model(requested_model)
        handler = self._handlers_by_kind[self.registry.models[model_name].kind]
        return await handler(model_name, payload)

    async def answer_query(self, request: AnswerRequest) -> Answer:
        """Generate an answer from the request's documents, and check each of its sentences against them."""
        config = self._config.answer
        if config is None:
            raise NotFoundError("the config has no `answer` section")
        has_nli_model = isinstance(self.registry.models.get(config.nli), ClassifierConfig)
        nli = self.classification if has_nli_model else None
        checker = ClaimChecker(config, self.reranking, self.verification, nli)
        return await Answerer(config, self.registry, self.reranking, self.chat, checker).answer_query(request)
