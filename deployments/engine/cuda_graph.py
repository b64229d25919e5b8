"""CUDA graphs: a forward pass is captured once for each input shape, and then replayed without running Python."""

import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deployments.common.errors import SetupError
from deployments.engine.device import to_device


class GraphRecorder:
    """Captures CUDA graphs. They share one memory pool, so only one may replay at a time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._memory_pool = torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Any]) -> Callable[[], None]:
        """Capture the kernels that `function` launches, and return a function that replays them."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # warm-up: libraries initialize a stream on first use, and that must not be captured
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            function()
        return graph.replay


class _CapturedGraph(NamedTuple):
    static_input: Tensor
    static_output: Tensor
    replay: Callable[[], None]


class CudaGraphs:
    """One model's CUDA graphs, each captured on first use."""

    def __init__(self, model: Any) -> None:
        if any(re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))) for module in model.modules()):
            raise SetupError("cuda_graphs does not support a model whose rope_type is dynamic or longrope")
        self._device = model.device
        self._recorder = GraphRecorder()
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._static_outputs: dict[torch.Size, Tensor] = {}  # logits are large, so graphs share their output buffers

    def run(self, forward: Callable[[Tensor], Tensor], inputs: np.ndarray, variant: Hashable = None) -> Tensor:
        """Return `forward(inputs)` by replaying a graph. `variant` must identify all else that `forward` depends on."""
        key = (inputs.shape, variant)
        if key not in self._graphs:
            self._graphs[key] = self._capture_graph(forward, to_device(inputs.copy(), self._device))
        graph = self._graphs[key]
        graph.static_input.copy_(torch.from_numpy(inputs), non_blocking=True)
        graph.replay()
        return graph.static_output.clone()

    def _capture_graph(self, forward: Callable[[Tensor], Tensor], static_input: Tensor) -> _CapturedGraph:
        """Capture `forward(static_input)` as a graph that writes to the output buffer shared by its output shape."""
        output = forward(static_input)
        static_output = self._static_outputs.setdefault(output.shape, output.clone())
        replay = self._recorder.capture(lambda: static_output.copy_(forward(static_input)))
        return _CapturedGraph(static_input, static_output, replay)


def round_up_to_bucket(size: int, min_size: int = 1) -> int:
    """Round `size` up to a power of two, and to at least `min_size`, so that few shapes need a graph."""
    return max(1 << (size - 1).bit_length(), min_size)
