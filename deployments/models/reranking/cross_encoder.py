"""Scores a query against each document with a sequence classifier."""

from functools import partial

from deployments.common.errors import BadRequestError, ContextLengthError, SetupError
from deployments.config.models.reranker import RerankerConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher
from deployments.engine.loader import resolve_max_length
from deployments.engine.tokenizer import TextTokenizer, exceeds_length
from deployments.models.batched import TokenizedRequest, stack_finite_outputs
from deployments.models.embedding.sentence_modules import read_cross_encoder_modules
from deployments.models.reranking.base import RerankerModel, truncate_documents
from deployments.models.sequence_scorer import SequenceScorer
from deployments.models.truncation import split_token_budget, truncate_ids
from deployments.schemas.reranking import RerankRequest, RerankResult


class CrossEncoderModel(RerankerModel):
    def __init__(self, config: RerankerConfig, device: Device) -> None:
        super().__init__(config, device)
        modules = read_cross_encoder_modules(self.model_directory)
        self._prompt = modules.prompts.get(modules.default_prompt or "", "")
        self.tokenizer = TextTokenizer(self.model_directory, lowercase=modules.lowercase, templates=self._prompt)
        if self.tokenizer.has_chat_template and not (self.model_directory / "modules.json").exists():
            raise SetupError("cannot apply its chat template, through which sentence-transformers passes each pair")
        scorer = SequenceScorer(self.model_directory, device, config.dtype, config.quantization)
        self.network = scorer.network
        default_length = modules.max_length or self.tokenizer.hf_tokenizer.model_max_length
        self.max_length = resolve_max_length(config.max_length, default_length, scorer.position_limit)
        self.worker = Batcher(scorer, config, device, self.max_length)

    async def rerank(self, request: RerankRequest) -> RerankResult:
        if request.instruction or request.system:
            raise BadRequestError("instruction: not supported by a cross-encoder; use an LLM reranker")
        tokenized, result = await self._tokenize_and_run(request.sizes, partial(self._encode, request))
        label_logits = stack_finite_outputs(result.outputs)
        # With two labels, the softmax probability of the second is the sigmoid of the difference.
        logits = label_logits[:, 1] - label_logits[:, 0] if label_logits.shape[1] == 2 else label_logits.ravel()
        return RerankResult(logits, tokenized.token_count, tokenized.truncated_indices)

    def _encode(self, request: RerankRequest) -> TokenizedRequest:
        """Tokenize each (query, document) pair. The query is truncated only if the request lowers `max_length`."""
        request = self._resolve_truncation(request)
        pair_budget = self.max_length - self.tokenizer.count_special_tokens(2)
        query = self.tokenizer.mark_trusted(self._prompt) + request.query
        [query_ids] = self.tokenizer.encode_untrusted([query], pair_budget, from_end=request.truncate == "start")
        if self.tokenizer.hf_tokenizer.unk_token_id in query_ids:
            self._check_query_encodable(request.query)
        if request.max_length and request.max_length < self.max_length and request.truncate != "none":
            tokenized = self._encode_longest_first(query_ids, request, request.max_length)
        else:
            tokenized = self._encode_with_full_query(query_ids, request, pair_budget)
        self._check_embeddable(tokenized.sequences)
        return tokenized

    def _encode_with_full_query(
        self, query_ids: list[int], request: RerankRequest, pair_budget: int
    ) -> TokenizedRequest:
        """Build pairs of at most `pair_budget` text tokens, truncating only the documents."""
        if exceeds_length(query_ids, pair_budget - 1):
            raise ContextLengthError(
                f"query: must be under {pair_budget} tokens, so that a document fits in max_length={self.max_length}"
            )
        token_budget = pair_budget - len(query_ids)
        from_end = request.truncate == "start"
        untruncated_ids = self.tokenizer.encode_untrusted(request.documents, token_budget, from_end=from_end)
        documents, truncated_indices = truncate_documents(untruncated_ids, token_budget, request, self.max_length)
        sequences = [self.tokenizer.add_special_tokens(query_ids, document_ids) for document_ids in documents]
        return TokenizedRequest(sequences, truncated_indices)

    def _encode_longest_first(self, query_ids: list[int], request: RerankRequest, max_length: int) -> TokenizedRequest:
        """Build pairs of at most `max_length` tokens, truncating the longer of the query and the document first."""
        pair_budget = max_length - self.tokenizer.count_special_tokens(2)
        if pair_budget < 2:
            raise BadRequestError(f"max_length: {max_length} is too small for the query and a document")
        from_end = request.truncate == "start"
        documents = self.tokenizer.encode_untrusted(request.documents, self.max_length, from_end=from_end)
        sequences = []
        truncated_indices = []
        for index, document_ids in enumerate(documents):
            capped_length = min(len(document_ids), request.max_tokens_per_doc or len(document_ids))
            query_length, document_length = split_token_budget([len(query_ids), capped_length], pair_budget)
            if exceeds_length(query_ids, query_length) or exceeds_length(document_ids, document_length):
                truncated_indices.append(index)
            kept_query_ids = truncate_ids(query_ids, query_length, from_end)
            kept_document_ids = truncate_ids(document_ids, document_length, from_end)
            sequences.append(self.tokenizer.add_special_tokens(kept_query_ids, kept_document_ids))
        return TokenizedRequest(sequences, truncated_indices)
