"""Reads a config file into a self-contained `Config`, which needs no file on any other node."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from deployments.common.errors import (
    MissingFilesError,
    SetupError,
    UnsupportedCheckpointError,
    format_validation_errors,
)
from deployments.config.application import AnswerConfig, Config, Settings, UnavailableModel, hash_api_key
from deployments.config.base import ModelConfig, Name, Section
from deployments.config.files import Raw, read_yaml
from deployments.config.kinds import KINDS
from deployments.config.models.reranker import RERANKERS, StagedConfig
from deployments.config.models.verifier import VerifierConfig

RESERVED_NAMES = {"router", "ledger"}
Schema = TypeVar("Schema", bound=BaseModel)


class _Arguments(Section):
    config: str = "configs/default.yaml"
    release: str | float | None = None  # change it to redeploy: Serve rebuilds only when serve_config.yaml changes


class _ConfigFile(Settings):
    models: dict[Name, Raw]


def load_arguments(args: Raw, project_directory: Path) -> Config:
    """Load the config file `args["config"]`, limited to the models in `APPELLATE_ONLY` if that variable is set."""
    try:
        arguments = _parse_section(_Arguments, args)
    except SetupError as error:
        raise SetupError(f"serve_config.yaml: args: {error}") from error
    return load_config(project_directory / arguments.config, parse_model_names(os.environ.get("APPELLATE_ONLY", "")))


def parse_model_names(text: str) -> list[str]:
    """Split `text` at commas and whitespace."""
    return text.replace(",", " ").split()


def load_config(path: Path, only: Collection[str] = ()) -> Config:
    """Validate the config file, resolve its file references, and pin each Hub model to a commit.

    If `only` is not empty, load only those models and their dependencies.
    """
    config_directory = path.resolve().parent
    content = read_yaml(path)
    try:
        config_file = _parse_section(_ConfigFile, content)
        api_key_digest = _read_key_digest("api", config_file.require_api_key)
        admin_key_digest = _read_key_digest("admin", config_file.require_admin_key)
        if api_key_digest and api_key_digest == admin_key_digest:
            raise SetupError("APPELLATE_ADMIN_KEY must differ from APPELLATE_API_KEY")
        raw_models = select_models(config_file.models, only)
        models = {name: _load_model_config(name, raw, config_directory) for name, raw in raw_models.items()}
        _validate_deployment_names(models)
        _validate_staged_rerankers(models)
        if config_file.answer and not only:
            _validate_answer_config(config_file.answer, models)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    state_directory = (config_directory / Path(config_file.state_dir).expanduser()).resolve()
    settings = {**dict(config_file), "models": models, "state_dir": str(state_directory)}
    return Config(**settings, api_key_digest=api_key_digest, admin_key_digest=admin_key_digest)


def select_models(models: dict[str, Raw], only: Collection[str]) -> dict[str, Raw]:
    """Return the models named in `only` and their dependencies, or all models if `only` is empty."""
    if not models:
        raise SetupError("models: at least one model is required")
    unknown_names = [name for name in only if name not in models]
    if unknown_names:
        raise SetupError(f"no model is named {', '.join(unknown_names)}; the models are {', '.join(models)}")
    selected_names = set(only or models)
    for raw in [models[name] for name in selected_names]:
        if raw.get("kind") == "staged":
            selected_names.update(name for name in models if name in (raw.get("shortlist"), raw.get("rerank")))
    kinds = {models[name].get("kind") for name in selected_names}
    if "generator" in kinds and "embedder" not in kinds:  # beliefs use an embedder to merge paraphrases
        embedder_names = [name for name, raw in models.items() if raw.get("kind") == "embedder"]
        selected_names.update(embedder_names[:1])
    return {name: raw for name, raw in models.items() if name in selected_names}


def _read_key_digest(key_type: str, is_required: bool) -> str | None:
    """Return the hash of the `api` or `admin` key in the environment. If unset, return None, or raise if required."""
    variable = f"APPELLATE_{key_type.upper()}_KEY"
    key = os.environb.get(variable.encode(), b"").strip()
    if is_required and not key:
        raise SetupError(f"require_{key_type}_key: set {variable} in the environment of the cluster's nodes")
    return hash_api_key(key) if key else None


def _parse_section(schema: type[Schema], content: Any) -> Schema:
    """Validate `content` against `schema`, and raise pydantic's errors as a SetupError."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise SetupError(format_validation_errors(error.errors())) from error


def _load_model_config(name: str, raw: Raw, config_directory: Path) -> ModelConfig:
    """Parse one entry of `models`. Return an UnavailableModel if its checkpoint is missing or unsupported."""
    kind = raw.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        raise SetupError(f"models.{name}.kind: must be one of {', '.join(KINDS)}")
    config_class = KINDS[kind].config
    try:
        return _parse_section(config_class, config_class.resolve_files(raw, config_directory)).pin_checkpoints()
    except (MissingFilesError, UnsupportedCheckpointError) as error:
        return UnavailableModel(kind=kind, aliases=_collect_aliases(raw), reason=str(error), cause=type(error))
    except SetupError as error:
        raise SetupError(f"models.{name}: {error}") from error


def _collect_aliases(raw: Raw) -> list[str]:
    """Return the aliases and checkpoint names by which a request may refer to this unvalidated entry."""
    aliases = raw.get("aliases")
    names = list(aliases) if isinstance(aliases, list) else []
    names.append(raw.get("certa"))
    for section in (raw, raw.get("stand_in"), raw.get("reference")):
        if isinstance(section, dict):
            names.append(section.get("model"))
    return [name for name in names if isinstance(name, str)]


def _validate_deployment_names(models: dict[str, ModelConfig]) -> None:
    """Raise if a deployment name is reserved or duplicated."""
    deployment_names = [deployment for name, model in models.items() for deployment in model.get_checkpoints(name)]
    for name in deployment_names:
        if name in RESERVED_NAMES or deployment_names.count(name) > 1:
            raise SetupError(f"models.{name}: another deployment has that name")


def _validate_staged_rerankers(models: dict[str, ModelConfig]) -> None:
    """Raise unless each two-stage reranker's `shortlist` and `rerank` name models of a supported kind."""
    for name, model in models.items():
        if isinstance(model, StagedConfig):
            _require_kind(models, f"models.{name}.shortlist", model.shortlist, "embedder", "reranker", "llm-reranker")
            _require_kind(models, f"models.{name}.rerank", model.rerank, "reranker", "llm-reranker")


def _validate_answer_config(answer: AnswerConfig, models: dict[str, ModelConfig]) -> None:
    """Raise unless the models and the verifier task that `answer` names exist and are of the right kind."""
    _require_kind(models, "answer.reranker", answer.reranker, *RERANKERS)
    _require_kind(models, "answer.generator", answer.generator, "generator")
    _require_kind(models, "answer.verifier", answer.verifier, "verifier")
    verifier_names = (name for name, model in models.items() if model.kind == "verifier")
    verifier = models.get(answer.verifier or next(verifier_names, ""))
    if isinstance(verifier, VerifierConfig):
        task = verifier.tasks.get(answer.task)
        if task is None or task.labels or set(task.fields) != {"source", "sentence"}:
            raise SetupError(f"answer.task: the verifier needs a task {answer.task} with {{source}} and {{sentence}}")


def _require_kind(models: dict[str, ModelConfig], config_key: str, model_name: str | None, *kinds: str) -> None:
    """Raise unless `model_name` is None or names a model of one of `kinds`."""
    valid_names = [name for name, model in models.items() if model.kind in kinds]
    if model_name is not None and model_name not in valid_names:
        raise SetupError(f"{config_key}: must be one of {valid_names}")
