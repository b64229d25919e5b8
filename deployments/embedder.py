"""The Serve class of an `embedder` model."""

from typing import TYPE_CHECKING

from deployments.config.models.embedder import EmbedderConfig
from deployments.serving.replica import Replica

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model


class Embedder(Replica):
    def load_model(self, config: EmbedderConfig, device: "Device") -> "Model":
        from deployments.models.embedding.dense import EmbeddingModel

        return EmbeddingModel(config, device)
