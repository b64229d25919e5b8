"""`appellate init` and `appellate check`."""

import platform
import re
from argparse import Namespace
from pathlib import Path

from deployments.common.errors import SetupError, UnsupportedCheckpointError
from deployments.config import hub
from deployments.config.application import UnavailableModel
from deployments.config.base import ModelConfig
from deployments.config.files import PACKAGE_ROOT, read_yaml
from deployments.config.loader import load_arguments, parse_model_names, select_models
from deployments.config.ports import require_free_ports

_MODEL_CONFIG_FILES = ("default.yaml", "production.yaml")


def run_init(options: Namespace) -> None:
    """Copy the packaged serve_config.yaml and configs/ to a project directory. Never overwrite a changed file."""
    config_paths = [path for path in (PACKAGE_ROOT / "configs").rglob("*") if path.is_file()]
    files = {}
    for source_path in [PACKAGE_ROOT / "serve_config.yaml", *config_paths]:
        target_path = options.project_directory / source_path.relative_to(PACKAGE_ROOT)
        files[target_path] = _render_file(source_path, parse_model_names(options.only))
    for path, text in files.items():
        if path.exists() and path.read_text("utf-8") != text:
            raise SetupError(f"{path} exists with other content, so nothing was written; choose another directory")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    print(f"Wrote serve_config.yaml and configs/. In {options.project_directory}, run: serve run serve_config.yaml")


def _render_file(source_path: Path, model_names: list[str]) -> str:
    """Return a packaged file's text without the unselected models, and without HAProxy except on Linux."""
    text = source_path.read_text("utf-8")
    if source_path.name in _MODEL_CONFIG_FILES:
        models = read_yaml(source_path)["models"]
        for name in models.keys() - select_models(models, model_names).keys():
            # Edit the text, since a YAML round trip would drop the comments.
            text = re.sub(rf"(?m)^  {re.escape(name)}:.*\n(?:    .*\n)*\n?", "", text)
    if platform.system() != "Linux":
        text = re.sub(r"(?m)^.*HA_PROXY.*\n", "", text)
    return text


def run_check(options: Namespace) -> None:
    """Load each config that a serve_config.yaml names, and print each model's status. Raise if one is unsupported."""
    serve_config = read_yaml(options.file)
    applications = serve_config.get("applications") if isinstance(serve_config, dict) else None
    applications = [entry for entry in applications or [] if entry.get("import_path") == "graph:build"]
    if not applications:
        raise SetupError(f"{options.file}: no application has the import_path graph:build")
    if options.free_ports:
        require_free_ports((serve_config.get("http_options") or {}).get("port", 8000))
    unsupported_names = []
    for application in applications:
        config = load_arguments(application.get("args") or {}, options.file.parent)
        for name, model in config.models.items():
            print(f"{name}: {_describe_model_status(name, model)}")
            if isinstance(model, UnavailableModel) and model.cause is UnsupportedCheckpointError:
                unsupported_names.append(name)
    if unsupported_names:
        raise SetupError(f"{', '.join(unsupported_names)} cannot be served")


def _describe_model_status(name: str, model: ModelConfig) -> str:
    """Return "ok", or why the model is unavailable or could not be checked."""
    if isinstance(model, UnavailableModel):
        return model.reason
    for checkpoint in model.get_checkpoints(name).values():
        if checkpoint.outage:
            return f"not checked, since {checkpoint.outage.reason}"
        if hub.is_local(checkpoint.model) and not (Path(checkpoint.model) / "config.json").exists():
            return f"not checked, since this machine has no {checkpoint.model}/config.json"
    return "ok"
