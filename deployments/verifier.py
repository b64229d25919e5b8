"""A verifier's deployments: one for its stand-in, one for its reference, and the cluster's ledger."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.cascade.audit.ledger import Ledger
from deployments.common.context import start_request
from deployments.common.errors import ServiceError
from deployments.config.models.verifier import LabelScorerConfig, VerifierConfig
from deployments.schemas.deployment import LEDGER, Deployment
from deployments.schemas.verification.messages import Role
from deployments.serving.background import start_periodic_task
from deployments.serving.client import DeploymentClient
from deployments.serving.replica import Replica, RpcServer

if TYPE_CHECKING:
    from deployments.engine.device import Device
    from deployments.models.base import Model

_REGISTRATION_INTERVAL_S = 5
_REGISTRATION_TIMEOUT_S = 10


class LabelScorerReplica(Replica):
    async def __init__(  # type: ignore[misc]
        self,
        config: LabelScorerConfig,
        require_gpu: bool,
        name: str,
        verifier: VerifierConfig,
        ledger: DeploymentHandle,
    ) -> None:
        self._verifier_name = name
        self._verifier_config = verifier
        self._ledger: Deployment[Ledger] = DeploymentClient(LEDGER, ledger, asyncio.Event())
        await super().__init__(config, require_gpu)
        await self._register_model()
        self._registration_task = start_periodic_task(self._register_model, _REGISTRATION_INTERVAL_S)

    def load_model(self, config: LabelScorerConfig, device: "Device") -> "Model":
        from deployments.models.label_scoring.model import LabelScoringModel

        self._scoring_model = LabelScoringModel(config, device, self._verifier_config)
        return self._scoring_model

    async def _register_model(self) -> None:
        """Send the model's fingerprints to the audit ledger, so that routers can detect a stale certificate.

        A failed call is ignored, since this runs periodically.
        """
        role: Role = "stand_in" if serve.get_replica_context().deployment == self._verifier_name else "reference"
        start_request(_REGISTRATION_TIMEOUT_S)
        with suppress(ServiceError):
            await self._ledger.remote.register_model(self._verifier_name, role, self._scoring_model.loaded)


class LedgerReplica(RpcServer):
    def __init__(self, state_directory: str, verifiers: dict[str, VerifierConfig]) -> None:
        super().__init__(Ledger(Path(state_directory), verifiers))
