"""SPLADE text embeddings that match those of sentence-transformers' `SparseEncoder`."""

from functools import partial
from typing import Any

from transformers import AutoModelForMaskedLM

from deployments.common.errors import RequestTooLargeError
from deployments.config.models.embedder import SparseEmbedderConfig
from deployments.engine.device import Device
from deployments.engine.encode.batcher import Batcher, check_finite
from deployments.engine.encode.embedding import SpladeBackend
from deployments.engine.loader import load_model
from deployments.models.embedding.sentence_modules import read_splade_modules
from deployments.models.embedding.text_encoder import TextEncoder
from deployments.schemas.embedding import RaggedArrays, SparseEmbedderApi, TextsRequest

_MAX_REPLY_ENTRIES = 1 << 20
_MAX_DEFAULT_BATCH_TOKENS = 2048  # each token's logits span the whole vocabulary


class SparseEmbeddingModel(TextEncoder, SparseEmbedderApi):
    def __init__(self, config: SparseEmbedderConfig, device: Device) -> None:
        super().__init__(config, device)
        modules = read_splade_modules(self.model_directory)
        self.network = load_model(self.model_directory, AutoModelForMaskedLM, device, config.dtype or "float32")
        [pooling_mode] = modules.pooling_modes
        backend = SpladeBackend(self.network, device, config.quantization, pooling_mode, modules.double_log1p)
        self._load_tokenizer(config, modules)
        batch_tokens = config.batch_tokens or min(device.batch_tokens, _MAX_DEFAULT_BATCH_TOKENS)
        batcher_config = config.model_copy(update={"batch_tokens": batch_tokens})
        self.worker = Batcher(backend, batcher_config, device, self.max_length)

    async def probe(self) -> None:
        await self.embed_sparse(TextsRequest(texts=["a"]))

    async def embed_sparse(self, request: TextsRequest) -> RaggedArrays:
        character_counts = list(map(len, request.texts))
        tokenized, result = await self._tokenize_and_run(character_counts, partial(self._encode, request))
        entry_count = sum(vector.shape[1] for vector in result.outputs)
        if entry_count > _MAX_REPLY_ENTRIES:
            raise RequestTooLargeError(
                f"inputs: their vectors have {entry_count:,} entries, over the limit of {_MAX_REPLY_ENTRIES:,}"
            )
        check_finite(result.outputs)
        return RaggedArrays(result.outputs, tokenized.truncated_indices)

    def _get_info_details(self) -> dict[str, Any]:
        return {"tei_model_type": {"embedding": {"pooling": "splade"}}}
