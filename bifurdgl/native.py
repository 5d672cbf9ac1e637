"""Loads the extension, and picks the backend that serves a device."""

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import workspace
from .checks import FLOAT_DTYPES, check_choice
from .cuda_schedule import Schedule, cuda_schedule
from .modes import allows_tf32, lasting_tensors

_BUILD = "run `pip install --no-build-isolation .` in bifurdgl's source folder"

try:
    extension: Any = importlib.import_module("bifurdgl._C")
except ImportError as error:
    raise ImportError(f"bifurdgl's extension is not built ({error}); {_BUILD}") from error

# These follow the enums in csrc/calls.h.
DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}
ACTIVATION_CODES = {"none": 0, "sin": 1, "tanh": 2, "fisher_tanh": 3, "relu": 4}
BASIS_CODES = {"monomial": 0, "chebyshev": 1}

CPU_BACKENDS: dict[str, Any] = dict(extension.cpu_backends())
instruction_set = os.environ.get("BIFURDGL_CPU") or list(CPU_BACKENDS)[-1]
check_choice("on this processor, BIFURDGL_CPU", instruction_set, CPU_BACKENDS)

HAS_CUDA: bool = hasattr(extension, "cuda_backend")
CUDA_FUSED_WIDTH: int = extension.cuda_max_fused_width if HAS_CUDA else 0


class Target(NamedTuple):
    backend: Any
    workers: int
    device_index: int
    stream: int
    tf32: bool = False


def target(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(CPU_BACKENDS[instruction_set], torch.get_num_threads(), 0, 0)
    if device.type != "cuda":
        raise ValueError(f"tensors must be on a cpu or cuda device, got {device}")
    if not HAS_CUDA:
        raise RuntimeError(
            f"got a tensor on {device}, but bifurdgl was built without CUDA; "
            f"put nvcc on PATH and {_BUILD}"
        )
    return Target(
        extension.cuda_backend(),
        torch.cuda.get_device_properties(device).multi_processor_count,
        device.index,
        torch.cuda.current_stream(device).cuda_stream,
        allows_tf32(),
    )


def runs_cuda(device: torch.device) -> bool:
    return HAS_CUDA and device.type == "cuda"


def fuses_product(device: torch.device, in_width: int, width: int) -> bool:
    """Whether the kernels on `device` take a weight of this shape."""
    return not runs_cuda(device) or max(in_width, width) <= CUDA_FUSED_WIDTH


def schedule(rowptr: torch.Tensor) -> Schedule | None:
    """How the backend that serves `rowptr` divides its matrix, if it needs to be told."""
    if not runs_cuda(rowptr.device):
        return None
    with lasting_tensors():
        return cuda_schedule(rowptr, target(rowptr.device).workers)


def runner(entry: str, device: torch.device) -> Callable[[tuple[float, ...]], None]:
    """Runs calls of csrc/calls.h, whose fields the caller has checked, on the current stream.

    Its calls share their scratch memory, so they must come one after another.
    """
    backend, workers, index, stream, tf32 = target(device)
    call, scratches = getattr(backend, entry), {}

    def allocate(size: int) -> torch.Tensor:
        if size not in scratches:
            scratches[size] = workspace.empty((size,), torch.uint8, device)
        return scratches[size]

    def on_cpu(fields: tuple[float, ...]) -> None:
        call(fields, workers, index, stream, tf32, allocate)

    def on_cuda(fields: tuple[float, ...]) -> None:
        # Torch can switch back to an unused GPU without making a context on it; the runtime cannot.
        with torch.cuda.device(index):
            call(fields, workers, index, stream, tf32, allocate)

    return on_cuda if device.type == "cuda" else on_cpu


def run(entry: str, device: torch.device, fields: tuple[float, ...]) -> None:
    runner(entry, device)(fields)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that features of `dtype` are computed in, and that parameters are passed in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
