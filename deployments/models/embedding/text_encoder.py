"""The tokenization that the dense and sparse embedders share: sentence-transformers' prompts and truncation."""

from deployments.common.errors import BadRequestError, SetupError
from deployments.config.models.embedder import TextEncoderConfig
from deployments.engine.loader import get_context_length, get_position_offset, resolve_max_length
from deployments.engine.tokenizer import TextTokenizer, TokenizedInput
from deployments.models.batched import BatchedModel, TokenizedRequest
from deployments.models.embedding.sentence_modules import SentenceModules
from deployments.models.truncation import truncate_texts
from deployments.schemas.embedding import TextsRequest

_PROMPT_NAMES_BY_INPUT_TYPE = {"document": ["document", "passage", "corpus"]}


class TextEncoder(BatchedModel):
    def _load_tokenizer(self, config: TextEncoderConfig, modules: SentenceModules) -> None:
        """Set the tokenizer, the prompts and the length limits. `network` must already be loaded."""
        self._modules = modules
        self.prompts = modules.prompts | config.prompts
        prompt_name = modules.default_prompt if config.default_prompt is None else config.default_prompt
        if prompt_name and prompt_name not in self.prompts:
            raise SetupError(f"default_prompt must be one of the prompts {list(self.prompts)}")
        self._default_prompt = self.prompts[prompt_name] if prompt_name else ""
        self.tokenizer = TextTokenizer(self.model_directory, lowercase=modules.lowercase)
        self._position_limit = get_context_length(self.network.config) - get_position_offset(self.network)
        default_length = modules.max_length or self.tokenizer.hf_tokenizer.model_max_length
        self.max_length = resolve_max_length(config.max_length, default_length, self._position_limit)
        # A request's max_length can exceed the checkpoint's default, but not a configured max_length.
        self._max_request_length = config.max_length or self._position_limit

    def _select_prompt(self, request: TextsRequest) -> str:
        """Return the text to prepend to each input: by `prompt_name`, else by `input_type`, else the default."""
        if request.prompt_name is not None:
            return self._get_named_prompt(request.prompt_name)
        input_type = request.input_type or ""
        names = _PROMPT_NAMES_BY_INPUT_TYPE.get(input_type, [input_type])
        declared_prompts = [self.prompts[name] for name in names if name in self.prompts]
        if not declared_prompts:
            return self._default_prompt
        return next((prompt for prompt in declared_prompts if prompt), "")

    def _encode(self, request: TextsRequest) -> TokenizedRequest:
        """Prepend the model's prompt to each text, then tokenize, truncate and add the special tokens.

        Raise BadRequestError for an invalid `max_length`, or a text that has no tokens or cannot be embedded.
        """
        max_length = request.max_length or self.max_length
        special_count = self.tokenizer.count_special_tokens(1)
        if not special_count < max_length <= self._position_limit:
            raise BadRequestError(
                f"max_length: must be from {special_count + 1} to {self._position_limit} for this model"
            )
        token_budget = min(max_length, self._max_request_length) - special_count
        prompt = self._select_prompt(request)
        truncate = self.tokenizer.resolve_truncation(request.truncate)
        texts = [prompt + text for text in request.texts]
        untruncated_ids = self.tokenizer.encode_trusted(texts, token_budget, from_end=truncate == "start")
        text_ids, truncated_indices = truncate_texts(untruncated_ids, token_budget, truncate, "input")
        prompt_ids = self.tokenizer.encode_trusted([prompt], token_budget)[0] if prompt else []
        if truncated_indices and len(prompt_ids) >= token_budget:
            raise BadRequestError(f"max_length: the model's prompt alone fills {token_budget + special_count} tokens")
        # Left truncation removes the prompt. Restore it only if the request chose that side, so that the
        # checkpoint's default gives the same vectors as sentence-transformers.
        if request.truncate == "start":
            for index in truncated_indices:
                text_ids[index] = (prompt_ids + text_ids[index][len(prompt_ids) :])[:token_budget]
        sequences = [self.tokenizer.add_special_tokens(token_ids) for token_ids in text_ids]
        for index, sequence in enumerate(sequences):
            if not sequence:
                raise BadRequestError(f"input {index} has no tokens for this model")
        if prompt and not self._modules.include_prompt:
            self._exclude_prompt_from_pooling(sequences, prompt_ids)
        self._check_embeddable(sequences)
        return TokenizedRequest(sequences, truncated_indices)

    def _exclude_prompt_from_pooling(self, sequences: list[TokenizedInput], prompt_ids: list[int]) -> None:
        """Set each sequence's `pooling_offset` to the end of the prompt, keeping at least one token."""
        ids_with_special_tokens = self.tokenizer.add_special_tokens(prompt_ids).ids
        prompt_length = len(ids_with_special_tokens)
        if ids_with_special_tokens[-1] in self.tokenizer.hf_tokenizer.all_special_ids:
            prompt_length -= 1
        for sequence in sequences:
            sequence.pooling_offset = min(prompt_length, len(sequence) - 1)
