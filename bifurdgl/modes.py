"""The modes that torch may be in, asked about in one way on every supported version."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

is_compiling = getattr(torch.compiler, "is_compiling", torch._utils.is_compiling)
# It crashes on DGL's index object, and on building a matrix.
OLD_COMPILER = torch.__version__ < "2.4"


def is_transforming() -> bool:
    """Whether this runs under `torch.func.grad`, `vmap` or another function transform."""
    return torch._C._are_functorch_transforms_active()


def needs_single_hops() -> bool:
    """Whether a function transform or forward-mode AD is on. The fused stack supports neither."""
    return is_transforming() or torch.autograd.forward_ad._current_level >= 0


def is_differentiating(*tensors: torch.Tensor | None) -> bool:
    """Whether any kind of derivative or function transform may be following these tensors."""
    if needs_single_hops():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def can_read(tensor: torch.Tensor) -> bool:
    """Whether Python may look at the values: not under compilation, vmap or CUDA graph capture."""
    if is_compiling() or is_transforming():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives a matrix product on `device`, or None while it is off."""
    if hasattr(torch, "get_autocast_dtype"):
        enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if enabled else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def allows_tf32() -> bool:
    """Whether torch's own float32 products on CUDA may round their operands to TF32."""
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading the older switch raises once the newer one has been set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """Make tensors that can be cached: not tied to inference mode or to a function transform."""
    if torch.is_inference_mode_enabled() or is_transforming():
        with ExitStack() as undone:
            while torch._C._functorch.peek_interpreter_stack() is not None:
                undone.enter_context(temporarily_pop_interpreter_stack())
            with torch.inference_mode(False):
                yield
    else:
        yield
