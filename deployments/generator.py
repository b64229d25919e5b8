"""The Serve class of a `generator` model."""

from typing import TYPE_CHECKING

from deployments.config.models.generator import GeneratorConfig
from deployments.serving.replica import Replica

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model


class Generator(Replica):
    def load_model(self, config: GeneratorConfig, device: "Device") -> "Model":
        from deployments.models.generation.model import GenerationModel

        return GenerationModel(config, device)
