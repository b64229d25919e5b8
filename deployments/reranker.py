"""The Serve classes of `reranker` and `llm-reranker` models."""

from typing import TYPE_CHECKING

from deployments.config.models.reranker import LlmRerankerConfig, RerankerConfig
from deployments.serving.replica import Replica

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model


class Reranker(Replica):
    def load_model(self, config: RerankerConfig, device: "Device") -> "Model":
        from deployments.models.reranking.cross_encoder import CrossEncoderModel

        return CrossEncoderModel(config, device)


class LlmReranker(Replica):
    def load_model(self, config: LlmRerankerConfig, device: "Device") -> "Model":
        from deployments.models.reranking.llm import LlmRerankingModel

        return LlmRerankingModel(config, device)
