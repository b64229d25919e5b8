"""Linear layers that are faster on a CPU than `F.linear`."""

import math
import warnings
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

INT7_MAX = 63  # the largest quantized weight whose products overflow on no x86-64 CPU


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with oneDNN, on weights that are not prepacked."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _CpuLayer(nn.Module):
    weight = None  # T5 reads this to decide whether to cast its activations


class OneDnnLinear(_CpuLayer):
    """A oneDNN linear layer, with the weights prepacked for its kernels."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        self.bias = bias
        self.stored_bytes = weight.nbytes
        self._linear_op = torch.ops.mkldnn._linear_pointwise.default._op  # skips a slow Python wrapper

    def forward(self, x: Tensor) -> Tensor:
        return self._linear_op(x, self.packed_weight, self.bias, "none", [], "")  # "none": no fused activation

    def forward_with_gelu(self, x: Tensor) -> Tensor:
        return self._linear_op(x, self.packed_weight, self.bias, "gelu", [], "none")


class Fp16WeightLinear(_CpuLayer):
    """FBGEMM: weights are stored in 16 bits and multiplied in float32, which halves memory traffic."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            self.packed_weight = torch.ops.quantized.linear_prepack_fp16(weight, None if bias is None else bias.clone())
        self.stored_bytes = weight.nbytes // 2
        self._linear_op = torch.ops.quantized.linear_dynamic_fp16.default._op

    @staticmethod
    def can_represent(weight: Tensor) -> bool:
        """Return whether FBGEMM is available and float16 represents `weight` exactly, as for a 16-bit checkpoint."""
        if "fbgemm" not in torch.backends.quantized.supported_engines:
            return False
        return bool((weight.half().float() - weight).norm() <= 2**-24 * weight.norm())

    def forward(self, x: Tensor) -> Tensor:
        return self._linear_op(x, self.packed_weight)


class Nf4Linear(_CpuLayer):
    """bitsandbytes' NF4 weights, multiplied by oneDNN."""

    def __init__(self, bnb_layer: Any) -> None:
        super().__init__()
        from bitsandbytes.functional import dequantize_4bit

        self._dequantize = dequantize_4bit
        self.codes = bnb_layer.weight.data
        self.quant_state = bnb_layer.weight.quant_state
        self.quant_state.dtype = torch.float32
        self.bias = None if bnb_layer.bias is None else bnb_layer.bias.float()
        self.stored_bytes = self.codes.nbytes + self.quant_state.absmax.nbytes

    def forward(self, x: Tensor) -> Tensor:
        return apply_onednn_linear(x, self._dequantize(self.codes, self.quant_state), self.bias)


class W8A8Linear(_CpuLayer):
    """8-bit weights and activations. Each channel and each token has its own scale, so tokens are independent."""

    def __init__(self, weight: Tensor, bias: Tensor | None, max_code: int) -> None:
        super().__init__()
        codes, self.scales = _quantize_weight(weight, max_code)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.weight_sums = codes.sum(1) * self.scales
        # torch's row quantizer appends 8 bytes of scale and offset to each input row. Zero weights skip over them.
        padded_codes = nn.functional.pad(codes, (0, 8)).to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(padded_codes, None)
        self.bias = bias
        self.stored_bytes = weight.numel()
        self._field_widths = (weight.shape[1] // 4, 1, 1)  # a quantized row's codes, scale and offset, in float32s
        self._quantize = torch.ops.quantized.embedding_bag_byte_prepack.default._op
        self._linear_op = torch.ops.onednn.qlinear_pointwise.default._op

    @classmethod
    def get_max_weight_code(cls) -> int:
        """Return the largest quantized weight that does not overflow on this CPU: 127, or 63 without VNNI.

        Without VNNI, oneDNN sums pairs of products in 16 bits.
        """
        # Each row has one 0 and 63 ones, which quantize to the largest code. Without overflow, every output is 63.
        x = torch.ones(64, 64).index_fill_(1, torch.tensor(0), 0)
        return 127 if cls(torch.ones(64, 64), None, 127)(x).min() > 62 else INT7_MAX

    def forward(self, x: Tensor) -> Tensor:
        rows = self._quantize(x)  # x is approximately code * scale + offset
        _, scale, offset = rows.view(torch.float32).split_with_sizes(self._field_widths, -1)
        weight = self.packed_weight
        output = self._linear_op(
            rows, 1.0, 0, weight, self.scales, self.zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        output = output.mul_(scale) if self.bias is None else torch.addcmul(self.bias, output, scale, out=output)
        return output.addcmul_(offset, self.weight_sums)


class RotatedW8A8Linear(W8A8Linear):
    """Rotates each block of input channels by a Hadamard matrix, and the weights to match.

    In exact arithmetic the result is unchanged. The rotation spreads a language model's outlier channels over their
    block, so that they no longer set a scale at which the other channels round to zero.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, max_code: int) -> None:
        block_size = math.gcd(weight.shape[1], 64)
        rotation = torch.from_numpy(hadamard(block_size) / math.sqrt(block_size)).float()
        super().__init__((weight.reshape(-1, block_size) @ rotation).view_as(weight), bias, max_code)
        self._rotation = rotation
        self._block_size = block_size

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, self._block_size).mm(self._rotation).view_as(x))


class SimulatedW7A8Linear(nn.Linear):
    """Simulates `W8A8Linear` with 7-bit weights in floating point: its rounding on any device, but no speedup."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        codes, scales = _quantize_weight(weight, INT7_MAX)
        self.weight = nn.Parameter(codes * scales[:, None], requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))

    def forward(self, x: Tensor) -> Tensor:
        minimum, maximum = x.aminmax(dim=-1, keepdim=True)
        codes = (x - minimum).mul_(255 / (maximum - minimum + 1e-8)).round_()
        return super().forward(torch.addcmul(minimum, codes, (maximum - minimum) / 255))


def _quantize_weight(weight: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Return integer codes within ±`max_code`, and the scale of each output channel."""
    scales = weight.abs().amax(1).clamp_min(1e-30) / max_code
    return (weight / scales[:, None]).round(), scales


class ConcatLinear(nn.Module):
    """Concatenates the outputs of several projections of one input, whose quantized weights cannot be fused."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self.layers], -1)


class FusedLinear(nn.Module):
    """Several projections of one input, such as Q, K and V, as one matrix product."""

    def __init__(self, linear: nn.Module, widths: list[int]) -> None:
        super().__init__()
        self.linear = linear
        self._widths = widths
        self._pending_outputs: dict[int, tuple[Tensor, Tensor]] = {}  # by projection index: (input, output)

    def project(self, index: int, x: Tensor) -> Tensor:
        """Return projection `index` of `x`. The first call for an input computes all, and caches the others."""
        if index not in self._pending_outputs or self._pending_outputs[index][0] is not x:
            outputs = self.linear(x).split_with_sizes(self._widths, -1)
            self._pending_outputs.update(enumerate((x, output) for output in outputs))
        return self._pending_outputs.pop(index)[1]


class FusedLinearPart(_CpuLayer):
    """Replaces one of the layers that a `FusedLinear` computes."""

    def __init__(self, fused_linear: FusedLinear, index: int) -> None:
        super().__init__()
        self.fused_linear = fused_linear
        self._index = index

    def forward(self, x: Tensor) -> Tensor:
        return self.fused_linear.project(self._index, x)


def has_integer_layers(model: nn.Module) -> bool:
    """Return whether any layer of `model` quantizes its activations to 8-bit integers."""
    return any(isinstance(module, W8A8Linear) for module in model.modules())


def count_weight_bytes(model: nn.Module) -> int:
    """Return the size of the model's parameters and of its prepacked weights, which are not parameters."""
    packed_bytes = sum(getattr(module, "stored_bytes", 0) for module in model.modules())
    return packed_bytes + sum(parameter.nbytes for parameter in model.parameters())
