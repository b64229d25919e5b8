"""The config of `kind: classifier`."""

from typing import Literal

from deployments.config.base import CheckpointConfig, ModelConfig
from deployments.config.files import Raw
from deployments.config.suitability import require_classification_head


class ClassifierConfig(CheckpointConfig, ModelConfig):
    kind: Literal["classifier"] = "classifier"
    quantization: Literal["w8a8", "none"] = "none"
    classify_reply: Literal["vllm", "infinity"] = "vllm"  # both servers have /classify, and their replies differ

    def validate_checkpoint(self, hf_config: Raw) -> None:
        require_classification_head(hf_config)
