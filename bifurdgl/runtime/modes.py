"""The modes that torch may be in, asked about in one way on every supported version."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from . import private
from .private import is_compiling, is_transforming
from .private import needs_single_hops as needs_single_hops

# Before 2.4, torch.compile crashes on DGL's index object, and on building a matrix.
OLD_COMPILER = torch.__version__ < "2.4"
_NEW_AUTOCAST = hasattr(torch, "get_autocast_dtype")
_ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def is_watched() -> bool:
    """Whether a compiler, a tracer or a dispatch mode expects to see every op."""
    return bool(
        is_compiling()
        or private.count_dispatch_modes()
        or private.is_jit_tracing()
        or private.is_tracing_before_dispatch()
    )


def is_tracing() -> bool:
    """Whether tensors are placeholders in a trace that cannot be left to read their values."""
    if is_compiling():
        return _is_exporting()
    return private.is_jit_tracing() or private.has_tracing_mode()


def is_symbolic() -> bool:
    """Whether a compiler or a tracer is on. Under any other dispatch mode, tensors are real."""
    return is_compiling() or is_tracing()


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether the kernels can read each tensor's values straight from its memory."""
    for t in tensors:
        if t is not None and (
            type(t) not in _ORDINARY_TYPES
            or not private.has_storage(t)
            or private.is_lazy_zero(t)
            or t.is_neg()
        ):
            return False
    return True


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def can_read(tensor: Tensor) -> bool:
    """Whether Python may look at the values: not in a trace, under vmap or in a CUDA graph."""
    if is_symbolic() or is_transforming():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a product on the tensor's device, or None while it is off."""
    if _NEW_AUTOCAST:
        kind = "cuda" if tensor.is_cuda else "cpu"
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if tensor.is_cuda:
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def allows_tf32() -> bool:
    """Whether torch's own float32 products on CUDA may round their operands to TF32."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading the older switch raises once the newer one has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


def lasting_tensors() -> AbstractContextManager[None]:
    """Makes tensors that can be kept: real ones, tied to no trace, transform or inference mode."""
    plain = not (is_watched() or is_transforming() or torch.is_inference_mode_enabled())
    return nullcontext() if plain else _outside_modes()


@contextmanager
def _outside_modes() -> Iterator[None]:
    enabled = torch.is_grad_enabled()  # leaving inference mode would turn it on
    with private.without_modes(), torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def refuses_lasting_tensors() -> bool:
    """Whether a fake mode is on that takes a real tensor only through `as_literal`."""
    return not is_compiling() and private.count_dispatch_modes() and private.refuses_real_tensors()


def as_literal(value: Any) -> Any:
    """`value`, turned into a constant of the fake mode if that mode refuses real tensors."""
    lifts = refuses_lasting_tensors() and type(value) is Tensor
    return torch.ops.aten.lift_fresh_copy(value) if lifts else value


@functools.lru_cache(maxsize=1024)
def _uploaded(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with lasting_tensors():
        return torch.tensor(values, dtype=dtype, device=device)


def constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` as a read-only tensor, uploaded once, as a copy to a GPU would wait for it."""
    if is_watched() and is_symbolic():
        return torch.tensor(values, dtype=dtype, device=device)
    return _uploaded(values, dtype, device)
