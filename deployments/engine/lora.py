"""Merges a LoRA adapter into a model's weights. Only a checkpoint that has an adapter imports this module, and peft."""

from collections import Counter
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from deployments.common.errors import SetupError

_PEFT_PREFIX = "base_model.model."


def merge_adapter(model: PreTrainedModel, adapter_directory: Path) -> tuple[set[str], set[str]]:
    """Merge the adapter into `model` in place. Return the names of its loaded weights, and of its ignored ones."""
    try:
        adapter_config: Any = peft.LoraConfig.from_pretrained(str(adapter_directory))
        adapter_config.task_type = None  # the model's class is already chosen, and may differ from the trained one
        if not isinstance(adapter_config.target_modules, str):  # a string is a regex
            adapter_config.target_modules = {
                _rename_module(name, model) for name in adapter_config.target_modules or ()
            }
        weights = {
            _PEFT_PREFIX + _rename_module(key.removeprefix(_PEFT_PREFIX), model): weight
            for key, weight in peft.load_peft_weights(str(adapter_directory), device="cpu").items()
        }
        peft_model = peft.PeftModel(model, adapter_config)
        # peft only warns about missing weights, and would then merge its random initialization or zeros.
        expected_keys = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False).keys()
        if missing_keys := sorted(expected_keys - weights.keys()):
            raise SetupError(f"cannot merge its LoRA adapter: missing weights {', '.join(missing_keys[:3])}")
        load_result: Any = peft.set_peft_model_state_dict(peft_model, weights)
        _untie_adapted_weights(model)
        peft_model.merge_and_unload(safe_merge=True)
    except SetupError:
        raise
    except Exception as error:  # peft, safetensors and torch raise many types for a damaged or mismatched adapter
        raise SetupError(f"cannot merge its LoRA adapter: {' '.join(str(error).split())[:300]}") from error
    unexpected_names = {key.removeprefix(_PEFT_PREFIX) for key in load_result.unexpected_keys}
    return {key.removeprefix(_PEFT_PREFIX) for key in weights} - unexpected_names, unexpected_names


def _rename_module(name: str, model: PreTrainedModel) -> str:
    """Return the adapter's module path `name` with `base_model_prefix` added or removed to match `model`.

    An adapter may have been trained with or without a task head.
    """
    prefix = f"{model.base_model_prefix}."
    first_module = name.partition(".")[0]
    if first_module in dict(model.named_children()):
        return name
    if "." in name and first_module in dict(model.base_model.named_children()):
        return prefix + name
    return name.removeprefix(prefix)


def _untie_adapted_weights(model: PreTrainedModel) -> None:
    """Clone each adapted weight that is tied, so that merging does not change the other layers that share it."""
    use_counts = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if isinstance(module, LoraLayer) and use_counts[id(module.get_base_layer().weight)] > 1:
            base_layer: Any = module.get_base_layer()
            base_layer.weight = torch.nn.Parameter(base_layer.weight.detach().clone(), requires_grad=False)
