"""The Serve class of a `sparse-embedder` model."""

from typing import TYPE_CHECKING

from deployments.config.models.embedder import SparseEmbedderConfig
from deployments.serving.replica import Replica

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model


class SparseEmbedder(Replica):
    def load_model(self, config: SparseEmbedderConfig, device: "Device") -> "Model":
        from deployments.models.embedding.sparse import SparseEmbeddingModel

        return SparseEmbeddingModel(config, device)
