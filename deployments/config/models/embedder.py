"""The config of `kind: embedder` and `kind: sparse-embedder`."""

from typing import Literal

from deployments.config.base import CheckpointConfig, ModelConfig
from deployments.config.files import Raw
from deployments.config.suitability import require_masked_lm_head

PoolingMode = Literal["mean", "cls", "lasttoken", "max"]


class TextEncoderConfig(CheckpointConfig, ModelConfig):
    quantization: Literal["w8a8", "none"] = "none"
    prompts: dict[str, str] = {}
    default_prompt: str | None = None


class EmbedderConfig(TextEncoderConfig):
    kind: Literal["embedder"] = "embedder"
    pooling: PoolingMode | None = None


class SparseEmbedderConfig(TextEncoderConfig):
    kind: Literal["sparse-embedder"] = "sparse-embedder"

    def validate_checkpoint(self, hf_config: Raw) -> None:
        require_masked_lm_head(hf_config)
