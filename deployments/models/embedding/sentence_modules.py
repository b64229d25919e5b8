"""Parses a sentence-transformers checkpoint's modules: its pooling, dense layers, prompts and length limit."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import load_file
from torch import nn

from deployments.common.errors import SetupError
from deployments.config.models.embedder import PoolingMode
from deployments.config.suitability import read_json

_POOLING_FLAGS = {  # in the order in which several modes are concatenated
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

_EMBEDDING_TASK = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
_SPLADE_TASK = {
    "transformer_task": "fill-mask",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
}
_SCORING_TASK = {
    "transformer_task": "sequence-classification",
    "module_output_name": "scores",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
}


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(vectors, dim=1)


@dataclass
class SentenceModules:
    """A checkpoint's sentence-transformers settings. The defaults apply if it has no modules.json."""

    pooling_modes: list[str] = field(default_factory=lambda: ["mean"])
    include_prompt: bool = True
    head: nn.Sequential = field(default_factory=nn.Sequential)
    max_length: int | None = 512  # None selects the tokenizer's model_max_length
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    dimensions: int | None = None
    double_log1p: bool = False  # for SPLADE: log1p is applied a second time


def read_dense_modules(model_directory: Path) -> SentenceModules:
    """Return the settings with which `SentenceTransformer` would run the checkpoint."""
    modules = SentenceModules()
    for class_name, module_directory in _list_modules(model_directory, "Transformer", "Pooling", "Dense", "Normalize"):
        if class_name == "Transformer":
            _apply_transformer_config(module_directory, modules, _EMBEDDING_TASK)
        elif class_name == "Pooling":
            _apply_pooling_config(module_directory, modules)
        elif class_name == "Dense":
            modules.head.extend(_load_dense_layers(module_directory))
        else:
            modules.head.append(_Normalize())
    if modules.head and isinstance(modules.head[-1], _Normalize):  # the request's `normalize` replaces a final one
        del modules.head[-1]
    _apply_model_config(model_directory, modules)
    return modules


def read_cross_encoder_modules(model_directory: Path) -> SentenceModules:
    """Return the length, lowercasing and prompts with which `CrossEncoder` would run the checkpoint."""
    modules = SentenceModules(max_length=None)
    for _, module_directory in _list_modules(model_directory, "Transformer"):
        _apply_transformer_config(module_directory, modules, _SCORING_TASK)
    _apply_model_config(model_directory, modules)
    return modules


def read_splade_modules(model_directory: Path) -> SentenceModules:
    """Return the settings with which `SparseEncoder` would run the checkpoint."""
    modules = SentenceModules(pooling_modes=["max"], max_length=None)
    supported_classes = ("MLMTransformer", "Transformer", "SpladePooling")
    for class_name, module_directory in _list_modules(model_directory, *supported_classes):
        if class_name == "SpladePooling":
            settings = read_json(module_directory / "config.json")
            modules.pooling_modes = [settings.get("pooling_strategy", "max")]
            modules.double_log1p = settings.get("activation_function") == "log1p_relu"
        else:
            _apply_transformer_config(module_directory, modules, _SPLADE_TASK)
    _apply_model_config(model_directory, modules)
    return modules


def _list_modules(model_directory: Path, *supported_classes: str) -> Iterator[tuple[str, Path]]:
    """Yield the class name and directory of each entry of modules.json. Raise SetupError for an unsupported class."""
    for module in read_json(model_directory / "modules.json"):
        package, *_, class_name = module["type"].split(".")
        if package != "sentence_transformers" or class_name not in supported_classes:
            raise SetupError(f"cannot apply its module {module['type']}")
        yield class_name, model_directory / module["path"]


def _apply_model_config(model_directory: Path, modules: SentenceModules) -> None:
    """Copy the prompts and the default dimensions from config_sentence_transformers.json to `modules`."""
    settings = read_json(model_directory / "config_sentence_transformers.json")
    modules.prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    modules.default_prompt = settings.get("default_prompt_name")
    modules.dimensions = settings.get("truncate_dim")


def _apply_transformer_config(module_directory: Path, modules: SentenceModules, task_settings: dict[str, Any]) -> None:
    """Copy the length and lowercasing to `modules`. Raise if another setting differs from `task_settings`."""
    settings = read_json(module_directory / "sentence_bert_config.json")
    modules.max_length = settings.pop("max_seq_length", None)
    modules.lowercase = settings.pop("do_lower_case", False)
    if "message" in settings.get("modality_config", {}):
        raise SetupError("cannot apply its chat template, through which sentence-transformers passes each input")
    for key, value in settings.items():
        if value and key != "unpad_inputs" and value != task_settings.get(key):
            raise SetupError(f"cannot apply {key} of its sentence_bert_config.json")


def _apply_pooling_config(module_directory: Path, modules: SentenceModules) -> None:
    """Copy a Pooling module's settings to `modules`. Raise SetupError for an unsupported mode."""
    settings = json.loads((module_directory / "config.json").read_bytes())
    modes = settings.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modules.pooling_modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    modules.include_prompt = settings.get("include_prompt", True)
    if unsupported_modes := set(modules.pooling_modes) - set(get_args(PoolingMode)):
        raise SetupError(f"cannot apply its pooling mode {unsupported_modes.pop()}")


def _load_dense_layers(module_directory: Path) -> list[nn.Module]:
    """Return the linear layer and the activation of a Dense module."""
    settings = json.loads((module_directory / "config.json").read_bytes())
    activation = settings.get("activation_function", "torch.nn.Tanh")
    has_pooled_input = settings.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if settings.get("use_residual") or not has_pooled_input or not activation.startswith("torch.nn."):
        raise SetupError(f"cannot apply its module {module_directory.name}: only plain dense layers are supported")
    safetensors_path = module_directory / "model.safetensors"
    if safetensors_path.exists():
        weights = load_file(safetensors_path)
    else:
        weights = torch.load(module_directory / "pytorch_model.bin", "cpu", weights_only=True)
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return [linear, getattr(nn, activation.split(".")[-1])()]
