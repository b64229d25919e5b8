"""The files of a PEFT adapter that is saved beside a checkpoint's base weights."""

from pathlib import Path

from deployments.common.errors import UnsupportedCheckpointError
from deployments.config.suitability import read_json

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ["adapter_model.safetensors", "adapter_model.bin"]  # in order of preference
ADAPTER_FILES = [ADAPTER_CONFIG_FILE, *ADAPTER_WEIGHT_FILES]


def has_adapter(model_directory: Path) -> bool:
    """Return whether `model_directory` contains any PEFT adapter file, even if the adapter is incomplete."""
    return any((model_directory / name).exists() for name in ADAPTER_FILES)


def validate_adapter(model_directory: Path) -> None:
    """Raise unless the directory contains a complete LoRA adapter."""
    if not (model_directory / ADAPTER_CONFIG_FILE).exists():
        raise UnsupportedCheckpointError(f"{model_directory} has adapter weights, but no {ADAPTER_CONFIG_FILE}")
    if not any((model_directory / name).exists() for name in ADAPTER_WEIGHT_FILES):
        raise UnsupportedCheckpointError(
            f"{model_directory} has {ADAPTER_CONFIG_FILE}, but no {ADAPTER_WEIGHT_FILES[0]}"
        )
    peft_type = read_json(model_directory / ADAPTER_CONFIG_FILE).get("peft_type")
    if peft_type != "LORA":
        raise UnsupportedCheckpointError(
            f"{ADAPTER_CONFIG_FILE}: peft_type is {peft_type}; only LORA adapters can be merged"
        )
