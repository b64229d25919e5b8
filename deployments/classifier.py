"""The Serve class of a `classifier` model."""

from typing import TYPE_CHECKING

from deployments.config.models.classifier import ClassifierConfig
from deployments.serving.replica import Replica

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model


class Classifier(Replica):
    def load_model(self, config: ClassifierConfig, device: "Device") -> "Model":
        from deployments.models.classification import ClassificationModel

        return ClassificationModel(config, device)
