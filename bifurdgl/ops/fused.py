"""The fused route: one Function around a plan, and the registered ops that run the same plan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checks import check_tensor
from ..graph import Matrix
from ..runtime import native
from ..runtime.modes import can_bypass_dispatcher, is_eager, is_transforming, needs_grad
from ..runtime.plan import (
    SPECS,
    Outputs,
    Plan,
    Settings,
    Tensors,
    is_linear,
    plan_for,
    saved_fields,
    saved_slices,
)
from ..runtime.private import direct_apply
from ..runtime.registry import register
from .general import general_loop, wanted_grads

# The inputs that may have gradients are the matrix's values, and then the tensors.
_VALUE, _FEAT, _COEFFS, _BIAS = (
    ("value", *Tensors._fields).index(name) for name in ("value", "feat", "coeffs", "bias")
)
_NO_GRADS = None, None, None


def call(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> Callable[[], Outputs]:
    """The fused route for these arguments, ready to run."""
    value = None if matrix is None or matrix.is_constant else matrix.value
    trusted = matrix is None or matrix.pattern.trusted
    direct = trusted and can_bypass_dispatcher(value, *tensors)
    plan = plan_for(matrix, tensors, settings) if direct else None
    if (direct or (trusted and is_eager(value, *tensors))) and needs_grad(value, *tensors):
        return partial(_apply, plan, matrix, settings, value, *tensors)
    if plan is None:
        return lambda: _outputs(settings, *_stack_op(*_arguments(matrix), *tensors, *settings))
    return lambda: plan.forward(_fields(matrix, tensors.feat), tensors)[:2]


def _outputs(settings: Settings, out: Tensor, moments: Tensor | None) -> Outputs:
    """An op returns an empty tensor in place of None."""
    return out, moments if settings.feature_norm == "batch" else None


def _arguments(matrix: Matrix | None) -> tuple[Any, ...]:
    return Matrix.ABSENT if matrix is None else matrix.arguments()


def _fields(matrix: Matrix | None, feat: Tensor) -> dict[str, Any] | None:
    if matrix is None:
        return None
    matrix.check_fits(feat)
    return matrix.fields()


class _Fused(torch.autograd.Function):
    """Without a plan, it goes through the registered ops, which find theirs."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan | None, matrix: Matrix | None, settings: Settings, *inputs: Any
    ) -> tuple[Tensor, Tensor | None]:
        tensors, wanted = Tensors(*inputs[1:]), ctx.needs_input_grad[3:]
        saves = saved_fields(tensors, settings, wanted[_VALUE] or wanted[_COEFFS])
        ctx.call = plan is not None, matrix and matrix.held, settings, saves
        kept = () if settings.checkpoint else saves
        if plan is not None:
            out, moments, saved = plan.forward(_fields(matrix, tensors.feat), tensors, kept)
        else:
            out, moments, saved = _forward_op(
                *_arguments(matrix), *tensors, *settings, " ".join(kept)
            )
        feat: Tensor | None = tensors.feat
        # These gradients do not depend on feat, so its owner may go on to write to it.
        if is_linear(tensors, settings) and sum(wanted) == wanted[_FEAT] + wanted[_BIAS]:
            ctx.feat_shape, feat = tensors.feat.shape, None
        if moments is not None:
            ctx.mark_non_differentiable(moments)
        saved = saved if kept else None
        ctx.save_for_backward(moments, saved, inputs[_VALUE], feat, *inputs[_FEAT + 1 :])
        return out, moments

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        moments, saved, value, feat, *others = ctx.saved_tensors
        is_direct, held, settings, saves = ctx.call
        matrix = held and held.with_value(value)
        wanted, again = ctx.needs_input_grad[3:], torch.is_grad_enabled() or is_transforming()
        if feat is None:
            feat = (torch.zeros if again else torch.empty)(
                ctx.feat_shape, dtype=out_grad.dtype, device=out_grad.device
            )
        tensors = Tensors(feat, *others)
        if again:
            return *_NO_GRADS, *_general_grads(matrix, value, tensors, settings, out_grad, wanted)
        transposed = None if matrix is None else matrix.transposed()
        if is_direct and can_bypass_dispatcher(out_grad, saved):
            plan = plan_for(matrix, tensors, settings)  # anew, as a hook may have changed a tensor
            fields = _fields(matrix, feat) if wanted[_VALUE] or settings.checkpoint else None
            if saves and saved is None:
                saved = plan.forward(fields, tensors, saves)[2]
            given = fields, _fields(transposed, feat), tensors, saves, moments, saved
            return *_NO_GRADS, *plan.backward(*given, out_grad, wanted)
        arguments = *_arguments(matrix), *tensors, *settings, " ".join(saves)
        if saves and saved is None:
            saved = _forward_op(*arguments)[2]
        grads = _backward_op(*arguments, *_arguments(transposed), moments, saved, out_grad, wanted)
        return *_NO_GRADS, *[g if want else None for g, want in zip(grads, wanted, strict=True)]


_apply = direct_apply(_Fused)


def _general_grads(
    matrix: Matrix | None,
    value: Tensor | None,
    tensors: Tensors,
    settings: Settings,
    out_grad: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    inputs: list[Any] = [value, *tensors]
    with torch.enable_grad(), torch.autocast(out_grad.device.type, enabled=False):
        for i in (i for i, want in enumerate(wanted) if want):
            # Fresh views, or a tensor that is also another's ancestor would be counted twice.
            given = inputs[i]
            inputs[i] = given.view_as(given) if given.requires_grad else given.requires_grad_()
        matrix = None if matrix is None else matrix.held.with_value(inputs[_VALUE])
        out = general_loop(matrix, Tensors(*inputs[1:]), settings)[0]
        return wanted_grads([out], [out_grad], inputs, wanted, create_graph)


_SCHEMA_TYPES = {int: "int", float: "float", str: "str", bool: "bool"}
_SCHEMA = ", ".join(
    [Matrix.SCHEMA.format("")]
    + [f"Tensor{'?' * (name != 'feat')} {name}" for name in Tensors._fields]
    + [f"{_SCHEMA_TYPES[type(value)]} {name}" for name, value in Settings()._asdict().items()]
)
_MATRIX = len(Matrix.ABSENT)
_TENSORS = _MATRIX + len(Tensors._fields)
_SETTINGS = _TENSORS + len(Settings._fields)


def _matrix(args: Sequence[Any]) -> Matrix | None:
    return None if args[0] is None else Matrix.of_arguments(args[:_MATRIX])


def _parsed(args: Sequence[Any]) -> tuple[Matrix | None, Tensors, Settings]:
    return _matrix(args), Tensors(*args[_MATRIX:_TENSORS]), Settings(*args[_TENSORS:_SETTINGS])


def _checked_fields(matrix: Matrix | None, feat: Tensor) -> dict[str, Any] | None:
    check_tensor("feat", feat, (None, None))
    return _fields(matrix and matrix.checked(), feat)


def _saves(names: str, tensors: Tensors, settings: Settings) -> tuple[str, ...]:
    saves, possible = tuple(names.split()), saved_fields(tensors, settings, True)
    if saves != possible[: len(saves)]:
        raise ValueError(f"saves must be the start of {' '.join(possible)!r}, got {names!r}")
    return saves


def _forward_kernel(*args: Any) -> tuple[Tensor, ...]:
    matrix, tensors, settings = _parsed(args)
    fields, saves = _checked_fields(matrix, tensors.feat), _saves(args[-1], tensors, settings)
    out, *others = plan_for(matrix, tensors, settings).forward(fields, tensors, saves)
    return out, *[out.new_empty(0) if tensor is None else tensor for tensor in others]


def _forward_meta(*args: Any) -> tuple[Tensor, ...]:
    _, (feat, weight, *_), settings = _parsed(args)
    shape = feat.shape[0], (feat if weight is None else weight).shape[-1]
    layers, saves, moments = settings.layers, args[-1].split(), feat.new_empty(0)
    if settings.feature_norm == "batch":
        moments = feat.new_empty((layers, 2, shape[1]), dtype=native.real_dtype(feat.dtype))
    saved = feat.new_empty((saved_slices(saves, layers), *shape) if saves else 0)
    return feat.new_empty((layers, *shape) if settings.all_layers else shape), moments, saved


def _backward_kernel(*args: Any) -> tuple[Tensor, ...]:
    (matrix, tensors, settings), wanted = _parsed(args), args[-1]
    feat, transposed = tensors.feat, _matrix(args[_SETTINGS + 1 :])
    inputs = [None if matrix is None else matrix.value, *tensors]
    if len(wanted) != len(inputs) or any(
        want and (t is None or not t.is_floating_point())
        for t, want in zip(inputs, wanted, strict=True)
    ):
        raise ValueError(
            f"wanted must have a flag for each input that has a gradient, got {wanted}"
        )
    if (matrix is None) != (transposed is None):
        raise ValueError("the matrix and its transpose must come together, got only one")
    transposed_fields = _checked_fields(transposed, feat)
    fields = _checked_fields(matrix, feat) if wanted[_VALUE] else None
    plan, saves = plan_for(matrix, tensors, settings), tuple(args[_SETTINGS].split())
    needed = saved_fields(tensors, settings, wanted[_VALUE] or wanted[_COEFFS])
    if saves != needed:
        raise ValueError(f"saves must be {' '.join(needed)!r}, got {args[_SETTINGS]!r}")
    grads = plan.backward(fields, transposed_fields, tensors, saves, *args[-4:])
    return tuple([feat.new_empty(0) if grad is None else grad for grad in grads])


def _backward_meta(*args: Any) -> tuple[Tensor, ...]:
    inputs, feat = (args[0], *args[_MATRIX:_TENSORS]), args[_MATRIX]
    real = native.real_dtype(feat.dtype)
    dtypes = real, *[feat.dtype if spec.name == "feat" else real for spec in SPECS]
    return tuple(
        feat.new_empty(tensor.shape, dtype=dtype) if want else feat.new_empty(0)
        for tensor, dtype, want in zip(inputs, dtypes, args[-1], strict=True)
    )


def _stack_autograd(*args: Any) -> tuple[Tensor, ...]:
    matrix, tensors, settings = _parsed(args)
    if needs_grad(args[0], *tensors):
        return _Fused.apply(None, matrix, settings, args[0], *tensors)
    return _forward_op(*args, "")[:2]


_forward_op = register(
    f"stack_forward({_SCHEMA}, str saves) -> (Tensor, Tensor, Tensor)",
    _forward_kernel,
    _forward_meta,
)
_backward_op = register(
    f"stack_backward({_SCHEMA}, str saves, {Matrix.SCHEMA.format('back_')}, Tensor? moments, "
    "Tensor? saved, Tensor out_grad, bool[] wanted) "
    f"-> ({', '.join(['Tensor'] * (1 + len(SPECS)))})",
    _backward_kernel,
    _backward_meta,
)
_stack_op = register(
    f"stack({_SCHEMA}) -> (Tensor, Tensor)",
    lambda *args: _forward_kernel(*args, "")[:2],
    lambda *args: _forward_meta(*args, "")[:2],
    _stack_autograd,
)
