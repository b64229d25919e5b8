"""Dense text embeddings that match those of sentence-transformers."""

from functools import partial
from typing import Any

import numpy as np
from transformers import AutoModel, AutoModelForTextEncoding

from deployments.common.errors import BadRequestError, RequestTooLargeError
from deployments.config.models.embedder import EmbedderConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher, check_finite
from deployments.engine.encode.embedding import DenseEmbeddingBackend
from deployments.engine.loader import load_model, read_config
from deployments.models.batched import TokenizedRequest, stack_finite_outputs
from deployments.models.embedding.sentence_modules import read_dense_modules
from deployments.models.embedding.text_encoder import TextEncoder
from deployments.schemas.embedding import EmbedderApi, Embeddings, EmbedRequest, RaggedArrays, TextsRequest

_MAX_TOKEN_STATE_VALUES = 1 << 24  # in one `embed_all` reply


class EmbeddingModel(TextEncoder, EmbedderApi):
    def __init__(self, config: EmbedderConfig, device: Device) -> None:
        super().__init__(config, device)
        modules = read_dense_modules(self.model_directory)
        self._pooling_modes: list[str] = [config.pooling] if config.pooling else modules.pooling_modes
        is_t5 = read_config(self.model_directory).model_type in ("t5", "mt5")
        auto_class = AutoModelForTextEncoding if is_t5 else AutoModel
        self.network = load_model(self.model_directory, auto_class, device, config.dtype or "float32")
        backend = DenseEmbeddingBackend(self.network, device, config.quantization, self._pooling_modes, modules.head)
        self._load_tokenizer(config, modules)
        self._dimensions = 0  # 0 until the first `probe` call measures it
        self.worker = Batcher(backend, config, device, self.max_length)

    async def probe(self) -> None:
        """Embed one minimal text as a health check, and record the embedding size in `_dimensions`."""
        embeddings = await self.embed(EmbedRequest(texts=["a"]))
        self._dimensions = embeddings.vectors.shape[1]

    async def embed(self, request: EmbedRequest) -> Embeddings:
        if self._dimensions and (request.dimensions or 0) > self._dimensions:
            raise BadRequestError(f"dimensions: must be at most {self._dimensions} for this model")
        character_counts = list(map(len, request.texts))
        tokenized, result = await self._tokenize_and_run(character_counts, partial(self._encode, request))
        vectors = stack_finite_outputs(result.outputs)[:, : request.dimensions or self._modules.dimensions]
        if request.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        token_counts = list(map(len, tokenized.sequences))
        return Embeddings(np.ascontiguousarray(vectors), token_counts, tokenized.truncated_indices)

    async def embed_all(self, request: TextsRequest) -> RaggedArrays:
        """Return the hidden state of every token of each text, without pooling."""
        character_counts = list(map(len, request.texts))
        tokenized, result = await self._tokenize_and_run(character_counts, partial(self._encode_unpooled, request))
        check_finite(result.outputs)
        return RaggedArrays(result.outputs, tokenized.truncated_indices)

    def _encode_unpooled(self, request: TextsRequest) -> TokenizedRequest:
        """Tokenize the texts of an `embed_all` request. Raise RequestTooLargeError if its reply would be too large."""
        tokenized = self._encode(request)
        max_tokens = _MAX_TOKEN_STATE_VALUES // self.network.config.get_text_config().hidden_size
        if tokenized.token_count > max_tokens:
            raise RequestTooLargeError(
                f"inputs: {tokenized.token_count:,} tokens are over the limit of {max_tokens:,} for one request"
            )
        for sequence in tokenized.sequences:
            sequence.return_token_states = True
        return tokenized

    def _get_info_details(self) -> dict[str, Any]:
        pooling = self._pooling_modes[0].replace("lasttoken", "last_token")
        return {"tei_model_type": {"embedding": {"pooling": pooling}}}
