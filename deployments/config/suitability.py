"""Validates a checkpoint for a model kind from its JSON files, before any weight is read."""

import json
from pathlib import Path
from typing import Any

from deployments.common.errors import UnsupportedCheckpointError

DECODERS = frozenset({"gemma", "gemma2", "gemma3", "gemma3_text", "llama", "mistral", "qwen2", "qwen3"})
# These model types began as remote code, and transformers has since ported them. Their checkpoints still name the
# old code under `auto_map`. On any other type, that entry means a variant that transformers does not have.
_PORTED_MODEL_TYPES = frozenset(
    {"dbrx", "deepseek_v2", "deepseek_v3", "eurobert", "falcon", "internlm3", "minicpm3", "mpt", "nomic_bert"}
    | {"phi", "phi3", "phimoe", "stablelm"}
)


def read_json(path: Path) -> Any:
    """Return the parsed file, or an empty dict if it does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UnsupportedCheckpointError(f"{path} is not valid JSON: {error}") from None


def reject_remote_code(hf_config: dict[str, Any], tokenizer_config: dict[str, Any]) -> None:
    """Raise if the checkpoint requires `trust_remote_code`."""
    has_auto_map = hf_config.get("auto_map") or tokenizer_config.get("auto_map")
    model_type = hf_config.get("model_type")
    if has_auto_map and model_type not in _PORTED_MODEL_TYPES:
        raise UnsupportedCheckpointError(
            f"it requires custom code (auto_map), which is never run; the built-in {model_type} gives different outputs"
        )


def require_classification_head(hf_config: dict[str, Any]) -> None:
    _require_architecture(hf_config, ("ForSequenceClassification",), "it lacks classifier weights")


def require_masked_lm_head(hf_config: dict[str, Any]) -> None:
    _require_architecture(hf_config, ("ForMaskedLM", "ForPreTraining"), "it lacks a masked language model's head")


def require_generation_head(hf_config: dict[str, Any]) -> None:
    suffixes = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    _require_architecture(hf_config, suffixes, "it is not a causal or encoder-decoder language model")


def _require_architecture(hf_config: dict[str, Any], suffixes: tuple[str, ...], message: str) -> None:
    """Raise if config.json lists `architectures` and none of them ends with one of `suffixes`."""
    architectures = hf_config.get("architectures")
    if architectures and not any(name.endswith(suffixes) for name in architectures):
        raise UnsupportedCheckpointError(f"{message}; the architecture in its config.json is {architectures[0]}")
