"""Every private name of torch's that is used. One that is missing gets a stand-in that is safe."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, otherwise: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise


def _never(*_: object) -> bool:
    return False


def _always(*_: object) -> bool:
    return True


def _nothing(*_: object) -> None:
    return None


def _map_by_fx(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    return torch.fx.node.map_aggregate(nested, lambda x: function(x) if isinstance(x, kind) else x)


_no_change = contextlib.nullcontext

# Only for torch.compile's own tracer, which reads Python code rather than running it.
is_compiling = _find("compiler.is_dynamo_compiling", None) or _find("_utils.is_compiling", _never)
is_transforming = _find("_C._are_functorch_transforms_active", _never)
is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
count_dispatch_modes = _find("_C._len_torch_dispatch_stack", _always)
has_storage = _find("_C._has_storage", _always)
is_lazy_zero = _find("Tensor._is_zerotensor", _never)
assert_in_graph = _find("_assert_async", _nothing)
map_only = _find("utils._pytree.tree_map_only", _map_by_fx)

_is_key_included = _find("_C._dispatch_tls_is_dispatch_key_included", _never)
_PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch", None)
is_tracing_before_dispatch = (
    _never if _PRE_DISPATCH is None else functools.partial(_is_key_included, _PRE_DISPATCH)
)
_dispatch_mode = _find("_C._get_dispatch_mode", _nothing)
_FAKE, _PROXY = (_find(f"_C._TorchDispatchModeKey.{key}", None) for key in ("FAKE", "PROXY"))
_top_transform = _find("_C._functorch.peek_interpreter_stack", _nothing)
_pop_transform = _find("_C._functorch.pop_dynamic_layer_stack", _nothing)
_push_transform = _find("_C._functorch.push_dynamic_layer_stack", _nothing)
_is_batched = _find("_C._functorch.is_batchedtensor", _never)
_is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor", _never)
_unwrapped = _find("_C._functorch.get_unwrapped", _nothing)
_jit_state = _find("_C._get_tracing_state", _nothing)
_set_jit_state = _find("_C._set_tracing_state", _nothing)
_without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", _no_change)
_without_function_modes = _find("_C.DisableTorchFunction", _no_change)
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_GLOBAL_HOOKS = [_find(f"nn.modules.module._global_{name}", True) for name in _HOOKS]
_OWN_HOOKS = [f"_{name}" for name in _HOOKS]


def has_tracing_mode() -> bool:
    """Whether tensors are fake, or their ops are being written into a graph."""
    if is_tracing_before_dispatch():
        return True
    return _FAKE is not None and bool(_dispatch_mode(_FAKE) or _dispatch_mode(_PROXY))


def refuses_real_tensors() -> bool:
    mode = None if _FAKE is None else _dispatch_mode(_FAKE)
    return mode is not None and not getattr(mode, "allow_non_fake_inputs", False)


def needs_single_hops() -> bool:
    """Whether a function transform or forward-mode AD is on. The fused route supports neither."""
    return is_transforming() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` may do more than its `forward`."""
    for name, for_all in zip(_OWN_HOOKS, _GLOBAL_HOOKS, strict=True):
        if for_all or getattr(module, name, True):
            return True
    return False


def version_of(tensor: Tensor) -> object:
    """A value that changes with each write through torch. If none is kept, it is always new."""
    return object() if tensor.is_inference() else getattr(tensor, "_version", object())


def outside_transforms(tensor: Tensor) -> Tensor | None:
    """The tensor that `torch.func` has wrapped, or None if `vmap` has batched it."""
    while _is_wrapped(tensor):
        if _is_batched(tensor):
            return None
        tensor = _unwrapped(tensor)
    return tensor


def stored_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A COO matrix's indices and values, without coalescing, which assumes valid indices."""
    return matrix._indices(), matrix._values()


def without_compiled_call(state: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes, less what `module.compile()` adds, which cannot be pickled."""
    return {name: value for name, value in state.items() if name != "_compiled_call_impl"}


def direct_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply` without the handling of function transforms, which is slow."""
    return super(torch.autograd.Function, function).apply


def constant_when_compiled(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Suspends every transform, tracer and dispatch mode."""
    with contextlib.ExitStack() as undo:
        while _top_transform() is not None:
            undo.callback(_push_transform, _pop_transform())
        undo.callback(_set_jit_state, _jit_state())
        _set_jit_state(None)
        undo.enter_context(_without_dispatch_modes())
        undo.enter_context(_without_function_modes())
        yield
