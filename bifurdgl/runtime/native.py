"""Loads the extension, and picks the backend that serves a device."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..checks import FLOAT_DTYPES, check_choice
from . import workspace
from .cuda_schedule import Schedule, cuda_schedule
from .modes import allows_tf32, lasting_tensors
from .private import constant_when_compiled

_BUILD = "run `pip install --no-build-isolation .` in bifurdgl's source folder"

try:
    extension: Any = importlib.import_module("bifurdgl._C")
except ImportError as error:
    raise ImportError(f"bifurdgl's extension is not built ({error}); {_BUILD}") from error

DTYPES = {dtype: getattr(extension.Dtype, str(dtype).split(".")[1]) for dtype in FLOAT_DTYPES}
ACTIVATIONS: dict[str, Any] = dict(extension.Activation.__members__)
BASES: dict[str, Any] = dict(extension.Basis.__members__)
FEATURE_NORMS: dict[str, Any] = dict(extension.FeatureNorm.__members__)
NORM_EPSILON: float = extension.norm_epsilon
MAX_SIZE: int = extension.max_size

CPU_BACKENDS: dict[str, Any] = dict(extension.cpu_backends())
instruction_set = os.environ.get("BIFURDGL_CPU") or list(CPU_BACKENDS)[-1]
check_choice("on this processor, BIFURDGL_CPU", instruction_set, CPU_BACKENDS)

HAS_CUDA: bool = hasattr(extension, "cuda_backend")


class Target(NamedTuple):
    backend: Any
    workers: int
    device_index: int
    stream: int
    tf32: bool = False


_cpu_target = functools.cache(Target)  # a cache lookup is faster than making the tuple


def target(device: torch.device) -> Target:
    if device.type == "cpu":
        return _cpu_target(CPU_BACKENDS[instruction_set], torch.get_num_threads(), 0, 0)
    if device.type != "cuda":
        raise ValueError(f"tensors must be on a cpu or cuda device, got {device}")
    if not HAS_CUDA:
        raise RuntimeError(
            f"got a tensor on {device}, but bifurdgl was built without CUDA; "
            f"put nvcc on PATH and {_BUILD}"
        )
    return Target(
        extension.cuda_backend(),
        _multiprocessors(device.index),
        device.index,
        torch.cuda.current_stream(device).cuda_stream,
        allows_tf32(),
    )


@functools.cache
def _multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def runs_cuda(device: torch.device) -> bool:
    return HAS_CUDA and device.type == "cuda"


def fuses_product(device: torch.device, dtype: torch.dtype, in_width: int, width: int) -> bool:
    """Whether the kernels on `device` take a weight of this shape."""
    if not (in_width and width):
        return False
    return not runs_cuda(device) or max(in_width, width) <= cuda_fused_width(device, dtype)


@constant_when_compiled
def cuda_fused_width(device: torch.device, dtype: torch.dtype) -> int:
    """The widest weight that this GPU's shared memory has room for."""
    return extension.cuda_fused_width(DTYPES[dtype], device.index)


def schedule(rowptr: torch.Tensor, col: torch.Tensor, cols: int) -> Schedule | None:
    """How the CUDA kernels divide this matrix into tiles, or None on a CPU."""
    if not runs_cuda(rowptr.device):
        return None
    _, workers, index, *_ = target(rowptr.device)
    with lasting_tensors():
        return cuda_schedule(extension, rowptr, col, cols, index, workers)


def entry(name: str, device: torch.device) -> Callable[[Any, dict[str, Any]], None]:
    """The backend's function for a call of csrc/calls.h, on the current stream.

    It takes the call, and more fields to set. Its caller has checked all of them.
    """
    backend, workers, index, stream, tf32 = target(device)
    launch = {"workers": workers, "device": index, "stream": stream, "tf32": tf32}
    run = functools.partial(
        getattr(backend, name), launch, functools.partial(workspace.borrow, device)
    )
    if device.type != "cuda" or index == torch.cuda.current_device():
        return run

    def on_device(call: Any, fields: dict[str, Any]) -> None:
        # Torch can switch back to an unused GPU without making a context on it; the runtime cannot.
        with torch.cuda.device(index):
            run(call, fields)

    return on_device


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that features of `dtype` are computed in, and that parameters are passed in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
