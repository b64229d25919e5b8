"""Loads a transformers model onto a device, with our attention and linear layers where they apply."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from transformers import AutoConfig, BitsAndBytesConfig, PretrainedConfig, PreTrainedModel
from transformers.utils import logging

from deployments.common.errors import GpuUnusableError, SetupError
from deployments.config.adapter import ADAPTER_FILES, has_adapter, validate_adapter
from deployments.config.base import Dtype, Quantization
from deployments.engine.attention.backend import ARCHITECTURES, register_attention
from deployments.engine.device import Device
from deployments.engine.networks.t5 import patch_t5

# Weights that a checkpoint may hold and a model may ignore: the heads of other tasks, and stored constants.
_UNUSED_WEIGHTS = re.compile(
    r"^(cls|lm_head|classifier|pre_classifier|classification_head|score|qa_outputs|head|decoder|vocab_[a-z_]+)\."
    r"|^[a-z]+_predictions\.|\b(pooler|vision_tower|multi_modal_projector)\."
    r"|\b(position_ids|token_type_ids|inv_freq|masked_bias|attn\.bias|_weight)$"
    r"|^deberta\.embeddings\.position_embeddings\."
)
_QUANTIZED_WEIGHT_BYTES = {"nf4": 0.52, "int8": 1}


def read_config(model_directory: Path) -> PretrainedConfig:
    """Load the checkpoint's config.json as a transformers config, without remote code."""
    if not (model_directory / "config.json").exists():
        raise SetupError(f"{model_directory} has no config.json")
    config = AutoConfig.from_pretrained(model_directory, trust_remote_code=False)
    # Gemma 1's published configs say "gelu" and mean its tanh form. Only some versions of transformers correct that.
    if config.model_type == "gemma" and config.hidden_act == "gelu":
        config.hidden_act = "gelu_pytorch_tanh"
    return config


def load_model(
    model_directory: Path,
    auto_class: Any,
    device: Device,
    dtype: Dtype,
    quantization: Quantization = "none",
    *,
    packed: bool = True,
    kv_cache_bytes: float = 0,
    one_decoder_step: bool = True,
) -> PreTrainedModel:
    """Load a checkpoint for inference, merging any LoRA adapter.

    `packed` selects our attention for packed batches, if the architecture supports it. `kv_cache_bytes` is included
    in the GPU memory check. `one_decoder_step` optimizes T5's decoder for scoring a few tokens.
    """
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    config = read_config(model_directory)
    options: dict[str, Any] = {"config": config, "dtype": getattr(torch, dtype), "device_map": {"": device.name}}
    if packed and config.model_type in ARCHITECTURES:
        options["attn_implementation"] = register_attention()
    options |= _build_quantization_options(config, quantization, dtype)
    if device.gpus:
        check_gpu_memory(model_directory, auto_class, dtype, quantization, device.get_memory_limits(), kv_cache_bytes)
        device.initialize_cuda()
    if device.gpus > 1:
        options |= {"device_map": "auto", "max_memory": dict(enumerate(device.get_memory_limits()))}
    try:
        if has_adapter(model_directory):
            model = _load_with_adapter(model_directory, auto_class, options)
        else:
            model = _load_weights(model_directory, auto_class, options)
    except torch.OutOfMemoryError as error:  # other processes exceed their share of the GPU's memory
        raise GpuUnusableError("its GPU ran out of memory while the weights were loading") from error
    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            # bitsandbytes would compute in the saved dtype, or in bfloat16 on some CPUs, which changes the logits.
            layer.compute_dtype = model.dtype
            layer.support_avx512bf16_for_cpu = False
    if packed and config.model_type == "t5":
        patch_t5(model, one_decoder_step)
    return model.eval().requires_grad_(False)


def check_gpu_memory(
    model_directory: Path,
    auto_class: Any,
    dtype: Dtype,
    quantization: Quantization,
    memory_limits: list[int],
    kv_cache_bytes: float = 0,
) -> None:
    """Raise if the weights and the KV cache exceed the sum of `memory_limits`, in bytes. No weight is read.

    The error is GpuUnusableError if the model would fit in host memory instead, and otherwise SetupError.
    """
    with torch.device("meta"):
        meta_model = auto_class.from_config(read_config(model_directory))
    dtype_bytes = getattr(torch, dtype).itemsize
    lm_head = meta_model.get_output_embeddings()
    quantizable_count = sum(
        module.weight.numel()
        for module in meta_model.modules()
        if type(module) is torch.nn.Linear and module is not lm_head
    )
    parameter_count = meta_model.num_parameters()
    quantized_bytes = quantizable_count * _QUANTIZED_WEIGHT_BYTES.get(quantization, dtype_bytes)
    weight_bytes = (parameter_count - quantizable_count) * dtype_bytes + quantized_bytes
    available_bytes = sum(memory_limits)
    if weight_bytes + kv_cache_bytes <= available_bytes:
        return
    cache_description = f", its KV cache {kv_cache_bytes / 1e9:.1f} GB," if kv_cache_bytes else ""
    fits_host_memory = torch.float32.itemsize * parameter_count < psutil.virtual_memory().available / 2
    error_class = GpuUnusableError if fits_host_memory else SetupError
    raise error_class(
        f"too large for its GPUs: the weights need {weight_bytes / 1e9:.1f} GB{cache_description} and its share is "
        f"{available_bytes / 1e9:.1f} GB; raise `gpu` or choose a larger accelerator_type"
    )


def get_context_length(config: PretrainedConfig) -> int:
    """Return the model's maximum number of positions. T5 has no position embeddings, and was trained on 512."""
    text_config = config if config.is_encoder_decoder else config.get_text_config()
    return getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "n_positions", 512)


def resolve_max_length(configured_length: int | None, default_length: int, position_limit: int) -> int:
    """Return `configured_length` if set, and otherwise `default_length` capped at `position_limit`.

    Raise SetupError if `configured_length` exceeds `position_limit`.
    """
    if configured_length and configured_length > position_limit:
        raise SetupError(f"max_length={configured_length} exceeds the model's limit of {position_limit} tokens")
    return configured_length or min(default_length, position_limit)


def get_position_offset(model: PreTrainedModel) -> int:
    """Return the position id of a sequence's first token: `padding_idx` + 1 for RoBERTa's family, otherwise 0."""
    embeddings = getattr(model.base_model, "embeddings", None)
    position_embeddings = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def _load_weights(
    model_directory: Path, auto_class: Any, options: dict[str, Any], adapter_directory: Path | None = None
) -> PreTrainedModel:
    """Load the weights and merge any adapter. Raise if a weight is missing or would be ignored."""
    model, loading_info = auto_class.from_pretrained(
        model_directory, trust_remote_code=False, output_loading_info=True, **options
    )
    missing_keys = set(loading_info["missing_keys"])
    unexpected_keys = set(loading_info["unexpected_keys"])
    if adapter_directory:
        with suppress(ImportError):
            _import_bitsandbytes()  # before peft does
        from deployments.engine.lora import merge_adapter

        loaded_keys, ignored_keys = merge_adapter(model, adapter_directory)
        missing_keys -= loaded_keys  # an adapter can supply a whole task head
        unexpected_keys |= ignored_keys
    # A base model's pooler is never read. Any other missing weight would be random.
    optional_prefixes = ("pooler.",) if model.base_model is model else ()
    error_prefix = f"cannot load the checkpoint as {type(model).__name__}"
    if missing_names := sorted(key for key in missing_keys if not key.startswith(optional_prefixes)):
        raise SetupError(f"{error_prefix}: it lacks {', '.join(missing_names[:3])}")
    if ignored_names := sorted(key for key in unexpected_keys if not _UNUSED_WEIGHTS.search(key)):
        raise SetupError(f"{error_prefix}: that would ignore its {', '.join(ignored_names[:3])}")
    return model


def _load_with_adapter(model_directory: Path, auto_class: Any, options: dict[str, Any]) -> PreTrainedModel:
    """Load the base weights, merge the LoRA adapter, and then apply any quantization in `options`."""
    validate_adapter(model_directory)
    if getattr(options["config"], "quantization_config", None):
        raise SetupError("cannot merge its LoRA adapter into quantized weights; save the base weights unquantized")
    with _link_base_files(model_directory) as base_directory:
        if "quantization_config" not in options:
            return _load_weights(base_directory, auto_class, options, model_directory)
        # Merging into quantized weights would round most of the update away, so merge first. transformers
        # quantizes only while it reads a checkpoint.
        cpu_options = {"config": options["config"], "dtype": options["dtype"]}
        with TemporaryDirectory() as merged_directory:
            _load_weights(base_directory, auto_class, cpu_options, model_directory).save_pretrained(merged_directory)
            return _load_weights(Path(merged_directory), auto_class, options)


@contextmanager
def _link_base_files(model_directory: Path) -> Iterator[Path]:
    """Yield a directory of symlinks to all files but the adapter's.

    If transformers finds an adapter, it attaches it unmerged and no longer reports missing base weights.
    """
    with TemporaryDirectory() as base_directory:
        for path in model_directory.iterdir():
            if path.name not in ADAPTER_FILES:
                Path(base_directory, path.name).symlink_to(path.absolute())
        yield Path(base_directory)


def _build_quantization_options(config: PretrainedConfig, quantization: Quantization, dtype: Dtype) -> dict[str, Any]:
    """Return the bitsandbytes arguments of `from_pretrained`. Raise if the weights are saved with another method."""
    saved_config = getattr(config, "quantization_config", None)
    if saved_config:
        four_bit_type = saved_config.get("load_in_4bit") and saved_config.get("bnb_4bit_quant_type")
        saved_method = "int8" if saved_config.get("load_in_8bit") else four_bit_type or saved_config.get("quant_method")
        if saved_method != quantization:
            raise SetupError(f"its weights are saved as {saved_method}, but its quantization is set to {quantization}")
    if quantization in ("none", "w8a8", "w7a8"):
        return {}
    _import_bitsandbytes()
    if saved_config:
        return {}
    if quantization == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    nf4_config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": nf4_config}


def _import_bitsandbytes() -> None:
    """Import bitsandbytes with the `kernels` package hidden. On some CPUs it would download an unused kernel."""
    kernels = sys.modules.get("kernels")
    # A None entry in `sys.modules` makes `import kernels` raise ImportError.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.get_logger("bitsandbytes").setLevel(logging.ERROR)
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
