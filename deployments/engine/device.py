"""The hardware that a replica runs on, and its default dtype and batch size."""

from dataclasses import dataclass

import numpy as np
import torch

from deployments.common.errors import GpuUnusableError, SetupError
from deployments.config.base import Dtype

# The generator architectures that are numerically unstable in float16. vLLM refuses float16 for them too.
_FLOAT16_UNSAFE_MODEL_TYPES = frozenset({"gemma2", "gemma3", "gemma3_text"})


@dataclass(frozen=True)
class Device:
    threads: int
    gpus: float = 0  # a fraction of one GPU, or a number of whole GPUs; 0 selects the CPU
    cuda_graphs: bool = False
    varlen_attention: bool = False
    padded_attention: bool = False  # one masked call for many sequences, since on a GPU each call has a fixed cost

    @classmethod
    def claim(cls, threads: int, gpus: float, cuda_graphs: bool = False, varlen_attention: bool = False) -> "Device":
        """Configure torch in this process for `threads` and `gpus`, and return the device.

        Raise GpuUnusableError if `gpus` is set without CUDA, and SetupError if the GPU lacks `varlen_attention`.
        """
        torch.set_num_threads(threads)
        if not gpus:
            return cls(threads)
        if not torch.cuda.is_available():
            raise GpuUnusableError(
                f"torch {torch.__version__} finds no CUDA device; check its build and the NVIDIA driver"
            )
        torch.set_float32_matmul_precision("highest")  # no TF32, so that GPU and CPU scores agree
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan per shape, and shapes rarely repeat
        if varlen_attention and torch.cuda.get_device_capability()[0] < 8:
            raise SetupError("varlen_attention needs an Ampere GPU or a later one")
        return cls(threads, gpus, cuda_graphs, varlen_attention, padded_attention=True)

    def initialize_cuda(self) -> None:
        """Create this process's CUDA context, cap its memory and run one kernel, or raise GpuUnusableError."""
        try:
            if self.gpus < 1:
                torch.cuda.set_per_process_memory_fraction(float(self.gpus))
            torch.ones(8, device="cuda").sum().item()
        except RuntimeError as error:  # the GPU is out of memory, or too old for this build of torch
            raise GpuUnusableError(f"torch cannot use its GPU: {str(error).splitlines()[0]}") from error

    @property
    def name(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def batch_tokens(self) -> int:
        """The default token budget of a batch. A CPU reaches peak throughput on a small batch, with lower latency."""
        return 8192 if self.gpus else 1024

    @property
    def memory_bound_token_count(self) -> int:
        """The approximate token count up to which a decode step is limited by memory bandwidth."""
        return 64 if self.gpus else 8

    def get_memory_limits(self) -> list[int]:
        """Return the bytes that this replica may use on each of its GPUs."""
        gpu_count = max(int(self.gpus), 1)
        fraction = min(self.gpus, 1)
        return [int(torch.cuda.get_device_properties(index).total_memory * fraction) for index in range(gpu_count)]

    def get_generation_dtype(self, model_type: str | None = None) -> Dtype:
        """Return the default dtype of a `model_type` generator. GPUs before Ampere have no native bfloat16."""
        if not self.gpus:
            return "float32"
        if torch.cuda.get_device_capability()[0] >= 8:
            return "bfloat16"
        return "float32" if model_type in _FLOAT16_UNSAFE_MODEL_TYPES else "float16"


def to_device(values: np.ndarray | list[int], device: torch.device) -> torch.Tensor:
    """Copy `values` to `device` without blocking. `torch.tensor`, or indexing with a list, would synchronize."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)
