"""Implements /v1/answer: rank the documents, generate an answer from the best, and verify each of its sentences."""

import asyncio

from deployments.common.concurrency import gather_or_cancel
from deployments.common.errors import RequestTooLargeError
from deployments.config.application import AnswerConfig
from deployments.operations.answer.claims import ClaimChecker
from deployments.operations.answer.passages import WINDOW_CHARACTERS, Window, select_similar_windows, split_document
from deployments.operations.answer.sentences import ends_with_complete_sentence, split_sentences
from deployments.operations.generation.chat import Chat
from deployments.operations.registry import ModelRegistry
from deployments.operations.reranking import Reranking
from deployments.schemas.answer import Answer, AnswerRequest, Claim
from deployments.schemas.generation.chat import ChatMessage, ChatRequest
from deployments.schemas.reranking import RerankRequest

_RANKED_WINDOWS_PER_DOCUMENT = 4
_MAX_CHARACTERS_PER_INPUT = 8 * WINDOW_CHARACTERS  # times limits.inputs, for all documents of a request


class Answerer:
    def __init__(
        self, config: AnswerConfig, registry: ModelRegistry, reranking: Reranking, chat: Chat, checker: ClaimChecker
    ) -> None:
        self._config = config
        self._registry = registry
        self._reranking = reranking
        self._chat = chat
        self._checker = checker

    async def answer_query(self, request: AnswerRequest) -> Answer:
        """Generate an answer from the relevant documents, and verify each sentence. With none, `answer` is None."""
        generator = self._registry.resolve_model(request.model or self._config.generator, "generator")
        # Raise before any model runs if the verifier is unavailable.
        self._registry.resolve_model(self._config.verifier, "verifier")
        windows_by_document = await self._split_documents(request.documents)
        ranking = await self._rank_windows(request.query, windows_by_document)
        document_scores = self._select_documents(request, ranking)
        if not document_scores:
            return {"answer": None, "sources": [], "claims": [], "finish_reason": "no_relevant_document"}

        context = self._select_context([window for window, _ in ranking if window.document_index in document_scores])
        text, finish_reason = await self._generate_text(request, generator, context)
        context_documents = {window.document_index for window in context}
        source_indices = [index for index in document_scores if index in context_documents]
        source_windows = [window for index in source_indices for window in windows_by_document[index]]
        return {
            "answer": text.strip(),
            "sources": [{"index": index, "relevance_score": document_scores[index]} for index in source_indices],
            "claims": await self._check_claims(text, finish_reason, source_windows, request.alpha),
            "finish_reason": finish_reason,
        }

    async def _split_documents(self, documents: list[str]) -> list[list[Window]]:
        """Return each document's overlapping text windows. Raise if the documents exceed a count or length limit."""
        self._registry.check_count_limit(documents, "documents")
        max_characters = self._registry.limits.inputs * _MAX_CHARACTERS_PER_INPUT
        if sum(map(len, documents)) > max_characters:
            raise RequestTooLargeError(f"documents: total length is over the limit of {max_characters:,} characters")
        return await asyncio.to_thread(lambda: [split_document(index, text) for index, text in enumerate(documents)])

    async def _rank_windows(self, query: str, windows_by_document: list[list[Window]]) -> list[tuple[Window, float]]:
        """Return (window, relevance score), best first, for the windows of each document that best match `query`.

        Whole documents would be truncated by the reranker.
        """
        candidates = []
        for windows in windows_by_document:
            candidates += select_similar_windows(query, windows, _RANKED_WINDOWS_PER_DOCUMENT)
        self._registry.check_count_limit(candidates, "windows of the documents")
        texts = [window.text for window in candidates]
        result = await self._reranking.rerank(RerankRequest(query=query, documents=texts, model=self._config.reranker))
        return [(candidates[item["index"]], item["relevance_score"]) for item in result.rank_documents()]

    def _select_documents(self, request: AnswerRequest, ranking: list[tuple[Window, float]]) -> dict[int, float]:
        """Map the index of each of the `top_n` relevant documents to the score of its best window."""
        min_relevance = self._config.min_relevance if request.min_relevance is None else request.min_relevance
        max_count = request.top_n or len(request.documents)
        document_scores: dict[int, float] = {}
        for window, score in ranking:
            if score >= min_relevance and window.text.strip() and len(document_scores) < max_count:
                document_scores.setdefault(window.document_index, score)
        return document_scores

    def _select_context(self, ranked_windows: list[Window]) -> list[Window]:
        """Return the prompt's windows: each document's best, then the others by rank, up to `source_characters`.

        The first window is included even if it exceeds that limit.
        """
        best_windows: dict[int, Window] = {}
        for window in ranked_windows:
            best_windows.setdefault(window.document_index, window)
        context: list[Window] = []
        character_budget = self._config.source_characters
        for window in sorted(ranked_windows, key=lambda window: window != best_windows[window.document_index]):
            character_budget -= len(window.text)
            if character_budget >= 0 or not context:
                context.append(window)
        return context

    async def _generate_text(
        self, request: AnswerRequest, generator: str, context: list[Window]
    ) -> tuple[str, str | None]:
        """Return the answer's text and its finish reason."""
        sources = "\n\n".join(window.text for window in context)
        prompt = self._config.prompt.format(sources=sources, query=request.query)
        chat_request = ChatRequest(
            messages=[ChatMessage(role="user", content=prompt)],
            model=generator,
            temperature=0,
            max_tokens=request.max_tokens or self._config.max_tokens,
        )
        completion = await self._chat.complete(chat_request)
        choice = completion["choices"][0]
        return choice["message"]["content"] or "", choice["finish_reason"]

    async def _check_claims(
        self, text: str, finish_reason: str | None, windows: list[Window], alpha: float | None
    ) -> list[Claim]:
        """Verify each sentence of `text` against `windows`, except a last sentence that the token limit truncated."""
        sentences = split_sentences(text)
        is_truncated = finish_reason == "length" and not ends_with_complete_sentence(text)
        checks = []
        for index, sentence in enumerate(sentences):
            is_last = index == len(sentences) - 1
            checks.append(self._checker.check_claim(sentence, windows, alpha, is_truncated and is_last))
        return await gather_or_cancel(*checks)
