"""Replaces a transformers model's layers with the faster CPU layers of `linear.py`."""

import math
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from deployments.common.console import log_to_console
from deployments.common.errors import SetupError
from deployments.config.base import Quantization
from deployments.engine.attention.backend import ARCHITECTURES
from deployments.engine.layers.linear import (
    INT7_MAX,
    ConcatLinear,
    Fp16WeightLinear,
    FusedLinear,
    FusedLinearPart,
    Nf4Linear,
    OneDnnLinear,
    RotatedW8A8Linear,
    SimulatedW7A8Linear,
    W8A8Linear,
    apply_onednn_linear,
)

LayerFactory = Callable[[Tensor, Tensor | None], nn.Module]  # takes a weight and a bias
_UNQUANTIZED_MODULES = re.compile(r"pooler|classifier")
_FUSABLE_PROJECTIONS = [  # sibling layers that have the same input
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q_proj", "k_proj", "v_proj"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("wi_0", "wi_1"),
]
_W8A8_TOLERANCE = 0.05  # the relative error that the self-test allows


class _TanhGelu(nn.Module):
    """GELU's tanh approximation, rewritten with a sigmoid, whose CPU kernel is several times as fast."""

    def forward(self, x: Tensor) -> Tensor:
        return x.square().mul_(0.044715).add_(1).mul_(x).mul_(2 * math.sqrt(2 / math.pi)).sigmoid_().mul_(x)


def supports_cpu_layers(model: Any) -> bool:
    """Return whether `model` can use the oneDNN layers: a packed architecture, in float32, on an x86-64 CPU."""
    return (
        model.config.model_type in ARCHITECTURES
        and (model.device.type, model.dtype) == ("cpu", torch.float32)
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
    )


def patch_layers(model: Any, quantization: Quantization) -> None:
    """Fuse and replace the model's linear layers and GELUs in place, if there are faster ones for `quantization`."""
    default_factory = _select_layer_factory(model, quantization)
    if not default_factory:
        return
    exact_factory = _select_layer_factory(model, "none") or _build_plain_linear

    def get_factory(module_path: str) -> LayerFactory:
        """Return the layer factory for the module at `module_path`. Poolers and classifiers stay unquantized."""
        # T5's decoder reads one token, so 8 bits would gain little, and its products depend on the batch.
        if quantization == "w7a8" and module_path.startswith("decoder."):
            return lambda weight, bias: exact_factory(weight.half().float(), bias)
        return exact_factory if _UNQUANTIZED_MODULES.search(module_path) else default_factory

    # List only the parents, so that each old weight is freed as soon as it is replaced.
    parents = [(path, module) for path, module in model.named_modules() if list(module.children())]
    for path, parent in parents:
        for names in _FUSABLE_PROJECTIONS:
            _fuse_projections(parent, names, get_factory(path))
        for name, layer in list(parent.named_children()):
            if replacement := _build_replacement(layer, get_factory(f"{path}.{name}")):
                setattr(parent, name, replacement)
    release_weights_file(model)


def build_merged_linear(
    layers: Sequence[Any], model: Any, quantization: Quantization, rotated: bool = False
) -> nn.Module:
    """Return the fastest layer whose output is the concatenated outputs of `layers`.

    With `rotated`, an 8-bit layer is a `RotatedW8A8Linear`.
    """
    factory = _select_layer_factory(model, quantization, RotatedW8A8Linear if rotated else W8A8Linear)
    if all(type(layer) is nn.Linear for layer in layers):
        factory = factory or _build_plain_linear
        return factory(*_concat_weights(layers))
    if factory:
        layers = [_build_replacement(layer, factory) or layer for layer in layers]
    return ConcatLinear(list(layers))


def get_fast_activation(activation: Any, model: Any) -> Callable[[Tensor], Tensor]:
    """Return the fastest function that is equivalent to the module `activation`."""
    if type(activation).__name__ in ("SiLU", "SiLUActivation"):
        return nn.functional.silu
    if supports_cpu_layers(model):
        activation = _build_replacement(activation, _build_exact_linear) or activation
    return activation.forward


def fuse_activation(linear: nn.Module, activation: Any, model: Any) -> Callable[[Tensor], Tensor]:
    """Return a function that applies `linear` and then `activation`, as one kernel where oneDNN has one."""
    if isinstance(linear, OneDnnLinear) and type(activation).__name__ == "GELUActivation":
        return linear.forward_with_gelu
    project = linear.forward
    activate = get_fast_activation(activation, model)
    return lambda x: activate(project(x))


def release_weights_file(module: nn.Module) -> None:
    """Copy the module's CPU parameters out of the mmap. One tensor left in it keeps the whole weights file mapped."""
    for parameter in module.parameters():
        if parameter.is_cpu:
            parameter.data = parameter.data.clone()


def _select_layer_factory(
    model: Any, quantization: Quantization, int8_class: type[W8A8Linear] = W8A8Linear
) -> LayerFactory | None:
    """Return the factory of linear layers for `quantization`, or None if the model should keep its own layers.

    Raise SetupError for w8a8 if the model does not support the CPU layers.
    """
    is_supported = supports_cpu_layers(model)
    if quantization == "w7a8":
        if is_supported and _passes_self_test(_build_w8a8_linear, _W8A8_TOLERANCE):
            return partial(_build_int8_linear, int8_class, INT7_MAX)
        return SimulatedW7A8Linear
    if quantization == "w8a8":
        if not is_supported:
            raise SetupError("w8a8 needs float32 on an x86-64 CPU and a packed architecture; on a GPU, set dtype")
        if _passes_self_test(_build_w8a8_linear, _W8A8_TOLERANCE):
            return partial(_build_int8_linear, int8_class, _get_max_weight_code())
    return _build_exact_linear if is_supported else None


def _concat_weights(layers: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias of `layers`, concatenated along the output dimension."""
    if len(layers) == 1:  # no copy: an LM head may share its weight with the embeddings
        return layers[0].weight.data, layers[0].bias
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.cat([layer.weight for layer in layers]), bias


def _build_exact_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Return the fastest CPU layer that does not round `weight`."""
    if Fp16WeightLinear.can_represent(weight) and _passes_self_test(Fp16WeightLinear):
        return Fp16WeightLinear(weight, bias)
    return OneDnnLinear(weight, bias) if _passes_self_test(OneDnnLinear) else _build_plain_linear(weight, bias)


def _build_plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Return an `nn.Linear` that uses `weight` and `bias` without copying them."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return layer


def _build_int8_linear(int8_class: type[W8A8Linear], max_code: int, weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Return an `int8_class` layer, or an unquantized layer if the input width is not a multiple of 4."""
    # A row's scale and offset follow its codes, and can be read in place only at 4-byte alignment.
    if weight.shape[1] % 4:
        return _build_exact_linear(weight, bias)
    return int8_class(weight, bias, max_code)


_get_max_weight_code = cache(W8A8Linear.get_max_weight_code)


def _build_w8a8_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    return W8A8Linear(weight, bias, _get_max_weight_code())


def _build_unpacked_linear(weight: Tensor, bias: Tensor | None) -> Any:
    """Return the oneDNN product that `Nf4Linear` uses, as a callable for `_passes_self_test`."""
    return partial(apply_onednn_linear, weight=weight, bias=bias)


@cache
def _passes_self_test(factory: LayerFactory, tolerance: float = 1e-5) -> bool:
    """Return whether a layer from `factory` matches `F.linear` within the relative `tolerance`. Log a mismatch.

    The layers call private operators, which any torch release may change.
    """
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(48, 64, generator=generator).half().float()
    bias = torch.randn(48, generator=generator)
    x = torch.randn(1, 5, 64, generator=generator)
    expected = nn.functional.linear(x, weight, bias)
    with suppress(Exception):
        if (factory(weight, bias)(x) - expected).norm() <= tolerance * expected.norm():
            return True
    name = factory.__name__.removeprefix("_build_")
    log_to_console(f"{name} does not work on torch {torch.__version__}; falling back to a slower, exact layer")
    return False


def _build_replacement(layer: Any, factory: LayerFactory) -> nn.Module | None:
    """Return a faster equivalent of the linear layer or activation `layer`, or None if there is none."""
    match type(layer).__name__:
        case "Linear":
            return factory(layer.weight.data, layer.bias)
        case "Linear4bit" if _passes_self_test(_build_unpacked_linear):
            return Nf4Linear(layer)
        case "NewGELUActivation" | "GELUTanh":
            return _TanhGelu()
    return None


def _fuse_projections(parent: nn.Module, names: tuple[str, ...], factory: LayerFactory) -> None:
    """Replace the children `names` of `parent` with parts of one `FusedLinear`, if all are `nn.Linear` layers."""
    layers: list[Any] = [getattr(parent, name, None) for name in names]
    if not all(type(layer) is nn.Linear for layer in layers):
        return
    if len({layer.bias is None for layer in layers}) > 1:  # only some have a bias
        return
    fused_linear = FusedLinear(factory(*_concat_weights(layers)), [layer.out_features for layer in layers])
    for index, name in enumerate(names):
        setattr(parent, name, FusedLinearPart(fused_linear, index))
