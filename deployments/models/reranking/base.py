"""The base class of the cross-encoder and the LLM reranker, and their document truncation."""

from typing import Any

from deployments.common.errors import ContextLengthError
from deployments.engine.tokenizer import exceeds_length, is_within_character_limit
from deployments.models.batched import BatchedModel
from deployments.models.truncation import truncate_texts
from deployments.models.unencodable_text import check_encodable
from deployments.schemas.reranking import RerankerApi, RerankRequest


class RerankerModel(BatchedModel, RerankerApi):
    async def probe(self) -> None:
        await self.rerank(RerankRequest(query="a", documents=["b"]))

    def _check_query_encodable(self, query: str) -> None:
        """Raise UnencodableTextError if most words of `query` have unknown tokens, which makes scores meaningless."""
        if is_within_character_limit(
            len(query), self.max_length
        ):  # a longer query is rejected or truncated without a full scan
            check_encodable(self.tokenizer, query, "query")

    def _resolve_truncation(self, request: RerankRequest) -> RerankRequest:
        """Return a copy of the request whose `truncate` defaults to the checkpoint's truncation side."""
        return request.model_copy(update={"truncate": self.tokenizer.resolve_truncation(request.truncate)})

    def _get_info_details(self) -> dict[str, Any]:
        return {"tei_model_type": {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}}


def truncate_documents(
    documents: list[list[int]], token_budget: int, request: RerankRequest, max_length: int, prefix_length: int = 0
) -> tuple[list[list[int]], list[int]]:
    """Return each document's ids limited to `prefix_length + token_budget`, and the indices of the truncated ones.

    Raise ContextLengthError if one must be truncated and `token_budget` is under a quarter of `max_length`, because
    documents truncated to a few tokens all get similar scores. `request.max_tokens_per_doc` lowers both limits.
    """
    min_tokens = min(max_length // 4, request.max_tokens_per_doc or max_length)
    if token_budget < min_tokens and any(exceeds_length(ids, prefix_length + token_budget) for ids in documents):
        raise ContextLengthError(
            f"query: it leaves a document only {token_budget} of the model's {max_length} tokens, and a truncated "
            f"document must keep at least {min_tokens}; shorten the query"
        )
    max_tokens = min(token_budget, request.max_tokens_per_doc or token_budget)
    parameter = "with the query, document" if prefix_length else "document"
    return truncate_texts(documents, prefix_length + max_tokens, request.truncate, parameter)
