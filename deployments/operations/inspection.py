"""The operations that apply to every kind of model: health, model info and tokenization."""

from collections.abc import Mapping
from contextlib import suppress

from deployments.cascade.audit.ledger import Ledger
from deployments.cascade.reference.endpoint import EndpointReference
from deployments.common.context import start_request
from deployments.common.errors import BadRequestError, RequestTooLargeError, ServiceError, UnavailableError
from deployments.config.application import UnavailableModel
from deployments.config.models.reranker import StagedConfig
from deployments.config.models.verifier import get_reference_name
from deployments.operations.registry import ModelRegistry
from deployments.schemas.deployment import LEDGER, Deployment, State
from deployments.schemas.model import DecodeRequest, ModelApi, ModelInfo, TokenizeRequest, TokenSpan

_MAX_TOKENIZE_CHARACTERS = 500_000  # each token becomes an object in the response
_MAX_DECODE_TOKENS = 500_000


class Inspection:
    def __init__(self, registry: ModelRegistry, endpoints: Mapping[str, EndpointReference] | None = None) -> None:
        """`endpoints` are the reference models that the router calls over HTTP, keyed by their names in /health."""
        self._registry = registry
        self._endpoints = endpoints or {}
        self._ledger: Deployment[Ledger] | None = registry.deployments.get(LEDGER)
        self._ledger_write_error: str | None = None

    def get_states(self) -> dict[str, State]:
        """Return each deployment's last known state. This makes no remote call, so a health check never waits."""
        states = {name: deployment.state for name, deployment in self._registry.deployments.items()}
        states |= {name: endpoint.state for name, endpoint in self._endpoints.items()}
        if self._ledger_write_error and states[LEDGER].can_answer:
            states[LEDGER] = State("down", reason=f"audit_unavailable: {self._ledger_write_error}")
        for name, config in self._registry.models.items():
            if isinstance(config, UnavailableModel):
                states[name] = State("down", reason=config.reason)
        return states

    def check_model_available(self, requested_model: str | None) -> None:
        """Raise `UnavailableError` if a deployment that the model uses cannot serve requests."""
        model_name = self._registry.resolve_model(requested_model)
        config = self._registry.models[model_name]
        if isinstance(config, StagedConfig):
            deployment_names = [config.shortlist, config.rerank]
        else:
            deployment_names = list(config.get_checkpoints(model_name))
        states = self.get_states()
        for name in deployment_names:
            if not states[name].can_answer:
                raise UnavailableError(f"{name} is {states[name].name}")

    async def check_ledger(self) -> None:
        """Run a test write on the audit ledger's database, and store any error for `get_states` to report."""
        if self._ledger and self._ledger.state.can_answer:
            start_request(self._registry.limits.deadline_s)
            with suppress(ServiceError):  # the ledger is unreachable, which its state already shows
                self._ledger_write_error = await self._ledger.remote_fail_fast.find_write_error()

    def resolve_model_or_embedder(self, requested_model: str | None) -> str:
        """Return the name of the requested model, of any kind. The default is the first embedder."""
        if requested_model:
            return self._registry.resolve_model(requested_model)
        return self._registry.resolve_model(None, "embedder")

    def resolve_final_stage(self, requested_model: str) -> str:
        """Return the name of a two-stage reranker's `rerank` model, or of any other requested model itself."""
        model_name = self._registry.resolve_model(requested_model)
        config = self._registry.models[model_name]
        return self._registry.resolve_model(config.rerank) if isinstance(config, StagedConfig) else model_name

    async def get_info(self, model_name: str) -> ModelInfo:
        return await self._get_deployment(model_name).remote.get_info()

    async def tokenize(self, requested_model: str | None, request: TokenizeRequest) -> list[list[TokenSpan]]:
        self._registry.check_count_limit(request.inputs, "inputs")
        if sum(map(len, request.inputs)) > _MAX_TOKENIZE_CHARACTERS:
            raise RequestTooLargeError(
                f"inputs: the total length is over the limit of {_MAX_TOKENIZE_CHARACTERS:,} characters"
            )
        model_name = self.resolve_model_or_embedder(requested_model)
        with self._registry.observe_request(model_name):
            return await self._get_deployment(model_name).remote.tokenize(request)

    async def decode(self, requested_model: str | None, request: DecodeRequest) -> list[str]:
        self._registry.check_count_limit(request.ids, "ids")
        if sum(map(len, request.ids)) > _MAX_DECODE_TOKENS:
            raise RequestTooLargeError(f"ids: the total count is over the limit of {_MAX_DECODE_TOKENS:,} tokens")
        model_name = self.resolve_model_or_embedder(requested_model)
        with self._registry.observe_request(model_name):
            return await self._get_deployment(model_name).remote.decode(request)

    def _get_deployment(self, model_name: str) -> Deployment[ModelApi]:
        """Return the deployment that answers tokenizer and info calls for `model_name`. Raise if there is none.

        A two-stage reranker uses its `rerank` model, and a verifier with no stand-in model uses its reference model.
        """
        name = self.resolve_final_stage(model_name)
        deployments = self._registry.deployments
        deployment = deployments.get(name) or deployments.get(get_reference_name(name))
        if deployment is None:
            raise BadRequestError(f"model: {name} has no local checkpoint, since its reference is an endpoint")
        return deployment
