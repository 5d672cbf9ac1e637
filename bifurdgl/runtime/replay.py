"""Replay of a training step as a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from .private import map_only

Result = TypeVar("Result")

# These steps create what a capture cannot: optimiser state, library handles and prepared graphs.
EAGER_STEPS = 3


def replay(step: Callable[[], Result], device: torch.device | str) -> Callable[[], Result]:
    """Return a function that does what `step` does, as one CUDA graph launch.

    Each call is exactly one step: the first three run eagerly, the fourth is captured and
    replayed, and later ones only replay. Off CUDA, `step` itself is returned.

    `step` takes no arguments and may not read a tensor on the host (`.item()`, `if loss > 0`).
    Its Python runs for the last time at the capture, so give it new data with `copy_`, and create
    Adam with `capturable=True`. Tensors that it returns come back as detached copies.

    Example:
        >>> optimizer = torch.optim.Adam(model.parameters(), capturable=feat.is_cuda)
        >>> def step():
        ...     optimizer.zero_grad()
        ...     loss = torch.nn.functional.cross_entropy(model(graph, feat), labels)
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> step = replay(step, feat.device)
        >>> losses = [step() for _ in range(200)]
    """
    if not callable(step):
        raise TypeError(f"step must be a function without arguments, got {type(step).__name__}")
    device = torch.device(device)
    return _Replay(step, device) if device.type == "cuda" else step


class _Replay(Generic[Result]):
    def __init__(self, step: Callable[[], Result], device: torch.device) -> None:
        self._step = step
        self._stream = torch.cuda.Stream(device)
        self._eager_steps = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result: Any = None

    def __call__(self) -> Result:
        with torch.cuda.device(self._stream.device):
            if self._eager_steps < EAGER_STEPS:
                self._run_eagerly()
            else:
                if self._graph is None:
                    self._graph = self._capture()
                self._graph.replay()
            # The next replay overwrites the graph's own outputs.
            return map_only(torch.Tensor, torch.clone, self._result)

    def _run(self) -> None:
        self._result = map_only(torch.Tensor, torch.Tensor.detach, self._step())

    def _run_eagerly(self) -> None:
        # Autograd ties a parameter to the stream that first used it, so use the capture's stream.
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                self._run()
        finally:
            current.wait_stream(self._stream)
        self._eager_steps += 1

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        # A collection could free an earlier CUDA graph, and freeing one spoils a capture.
        gc.disable()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                self._run()
        finally:
            if collects:
                gc.enable()
        return graph
