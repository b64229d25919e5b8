"""Scores documents with a language model, as its recipe specifies: by a yes/no question, or by query likelihood."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from deployments.common.errors import BadRequestError, ContextLengthError
from deployments.config.models.reranker import LlmRerankerConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher
from deployments.engine.loader import get_context_length, resolve_max_length
from deployments.engine.tokenizer import TextTokenizer, TokenizedInput, check_character_count, exceeds_length
from deployments.models.batched import TokenizedRequest, stack_finite_outputs
from deployments.models.label_scoring.chat_rendering import render_for_scoring
from deployments.models.label_scoring.yes_no import YesNoScorer, get_answer_ids
from deployments.models.reranking.base import RerankerModel, truncate_documents
from deployments.models.reranking.likelihood import LikelihoodScorer
from deployments.schemas.reranking import RerankRequest, RerankResult

_ANSWER_PROBE = RerankRequest(query="What is the capital of France?", documents=["Paris is the capital of France."])
_MAX_WRAPPER_TOKENS = 1 << 16


class LlmRerankingModel(RerankerModel):
    """A prompt is the recipe's prefix, body and suffix, inside a wrapper: the chat template or the special tokens."""

    def __init__(self, config: LlmRerankerConfig, device: Device) -> None:
        super().__init__(config, device)
        recipe = config.recipe
        self._recipe = recipe
        self._placeholders = recipe.placeholders
        self.tokenizer = TextTokenizer(
            self.model_directory, templates="".join([*recipe.prefix, recipe.body, *recipe.suffix])
        )
        self._prefix_templates = list(map(self.tokenizer.mark_trusted, recipe.prefix))
        self._suffix_templates = list(map(self.tokenizer.mark_trusted, recipe.suffix))
        self._body_template = self.tokenizer.mark_trusted(recipe.body).removesuffix("{document}")
        self._wrapper_start_ids, self._wrapper_end_ids = self._encode_wrapper() if recipe.wrap else ([], [])
        dtype = config.dtype or "float32"
        self._scorer: YesNoScorer | LikelihoodScorer
        if recipe.query_likelihood:
            self._scorer = LikelihoodScorer(self.model_directory, device, dtype, config.quantization)
        else:
            answer_ids = get_answer_ids(self.tokenizer, recipe.positive, recipe.negative)
            self._scorer = YesNoScorer(self.model_directory, device, dtype, answer_ids, config.quantization)
        self.network = self._scorer.network
        position_limit = get_context_length(self.network.config)
        self.max_length = resolve_max_length(config.max_length, recipe.max_length or position_limit, position_limit)
        if isinstance(self._scorer, YesNoScorer):
            if recipe.negative is not None:  # a recipe with one answer uses its logit as a regression output
                description = f"{recipe.positive!r} and {recipe.negative!r}"
                self._scorer.check_answer_probability(self._encode_answer_probes(), answer_ids, description)
            self._scorer.release_vocabulary()
        self.worker = Batcher(self._scorer, config, device, self.max_length)

    async def rerank(self, request: RerankRequest) -> RerankResult:
        tokenized, result = await self._tokenize_and_run(request.sizes, partial(self._encode, request))
        outputs = stack_finite_outputs(result.outputs)
        # Two columns are the positive and the negative answer's logits. A single column is already the score.
        logits = outputs[:, 0] - outputs[:, 1] if outputs.shape[1] == 2 else outputs.ravel()
        return RerankResult(logits, tokenized.token_count, tokenized.truncated_indices)

    def _encode_answer_probes(self) -> Iterator[list[int]]:
        """Yield the ids of a test prompt that a usable model answers with an answer token, or nothing if too long."""
        with suppress(BadRequestError):  # for example, max_length is below the probe's length
            yield self._encode(_ANSWER_PROBE).sequences[0].ids

    def _encode_wrapper(self) -> tuple[list[int], list[int]]:
        """Return the ids before and after one user message: the chat template's, or else the special tokens."""
        if self.tokenizer.has_chat_template:
            # "\0" here, and the id -1 below, are placeholders that locate the message within the wrapper.
            rendered = render_for_scoring(self.tokenizer, [{"role": "user", "content": "\0"}])
            start_ids, end_ids = self.tokenizer.encode_untrusted(rendered.split("\0"), _MAX_WRAPPER_TOKENS)
            return start_ids, end_ids
        token_ids = self.tokenizer.add_special_tokens([-1]).ids
        text_index = token_ids.index(-1)
        return token_ids[:text_index], token_ids[text_index + 1 :]

    def _encode(self, request: RerankRequest) -> TokenizedRequest:
        """Tokenize the prompt template (the recipe), filled in with each document. Only documents are truncated."""
        request = self._resolve_truncation(request)
        values = self._get_placeholder_values(request)
        check_character_count(sum(map(len, values.values())), self.max_length, "query")
        self._check_query_encodable(request.query)
        prefix_ids = self._wrapper_start_ids + self._encode_templates(self._prefix_templates, values)
        suffix_ids = self._encode_templates(self._suffix_templates, values) + self._wrapper_end_ids
        body_start = self._body_template.format_map(values)
        bodies, truncated_indices = self._encode_bodies(request, body_start, len(prefix_ids) + len(suffix_ids))
        prompts = [prefix_ids + body_ids + suffix_ids for body_ids in bodies]
        if isinstance(self._scorer, YesNoScorer):
            sequences = self._scorer.mark_shared_prefix([TokenizedInput(prompt) for prompt in prompts])
        else:
            target_ids = self._encode_target(request.query)
            sequences = [TokenizedInput(prompt + target_ids, target_length=len(target_ids)) for prompt in prompts]
        self._check_embeddable(sequences)
        return TokenizedRequest(sequences, truncated_indices)

    def _get_placeholder_values(self, request: RerankRequest) -> dict[str, str]:
        """Return the text of {query}, {instruction} and {system}: the request's, or else the prompt recipe's.

        Raise BadRequestError if the request sets one that the recipe's templates do not contain.
        """
        values = {"query": request.query}
        for name in ("instruction", "system"):
            if getattr(request, name) and name not in self._placeholders:
                raise BadRequestError(f"{name}: this model's recipe has no {{{name}}} placeholder")
            values[name] = getattr(request, name) or getattr(self._recipe, name)
        return values

    def _encode_templates(self, templates: list[str], values: dict[str, str]) -> list[int]:
        """Fill and tokenize each template separately, and concatenate the ids."""
        texts = [template.format_map(values) for template in templates]
        encoded_texts = self.tokenizer.encode_untrusted(texts, self.max_length)
        return [token_id for token_ids in encoded_texts for token_id in token_ids]

    def _encode_bodies(
        self, request: RerankRequest, body_start: str, reserved_tokens: int
    ) -> tuple[list[list[int]], list[int]]:
        """Return the ids of `body_start` + each document, and the indices of the truncated documents.

        `reserved_tokens` of the length limit are kept for the rest of the prompt.
        """
        # A trailing space is tokenized with the document's first word.
        [start_ids] = self.tokenizer.encode_untrusted([body_start.rstrip(" ")], self.max_length)
        max_length = min(request.max_length or self.max_length, self.max_length)
        token_budget = max_length - reserved_tokens - len(start_ids)
        if token_budget < 1:
            raise ContextLengthError(f"query: with the prompt, it leaves a document no room in {max_length} tokens")
        texts = [body_start + document for document in request.documents]
        bodies = self.tokenizer.encode_untrusted(texts, len(start_ids) + token_budget)
        bodies, truncated_indices = truncate_documents(bodies, token_budget, request, max_length, len(start_ids))
        if request.truncate == "start":  # keep `body_start`, followed by the end of the document
            max_tokens = min(token_budget, request.max_tokens_per_doc or token_budget)
            long_documents = [request.documents[index] for index in truncated_indices]
            document_ends = self.tokenizer.encode_untrusted(long_documents, max_tokens, from_end=True)
            for index, end_ids in zip(truncated_indices, document_ends, strict=True):
                bodies[index] = start_ids + end_ids[-max_tokens:]
        return bodies, truncated_indices

    def _encode_target(self, query: str) -> list[int]:
        """Tokenize the query as the decoder's target for query likelihood. Raise if it exceeds `max_length`."""
        max_tokens = self.max_length - self.tokenizer.count_special_tokens(1)
        [query_ids] = self.tokenizer.encode_untrusted([query], max_tokens)
        if exceeds_length(query_ids, max_tokens):
            raise ContextLengthError(
                f"query: longer than the model's {self.max_length} tokens, and cannot be truncated"
            )
        return self.tokenizer.add_special_tokens(query_ids).ids
