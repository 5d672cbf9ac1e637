"""The fused route: one Function around a plan, and the registered ops that run the same plan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checks import check_tensor
from ..graph import Matrix
from ..runtime import native
from ..runtime.modes import are_plain, is_symbolic, is_transforming, is_watched, needs_grad
from ..runtime.plan import (
    FEATURES,
    Csr,
    Plan,
    Settings,
    Tensors,
    plan_for,
    result_shapes,
    saved_fields,
)
from ..runtime.private import direct_apply
from ..runtime.registry import register
from .general import general_loop, plain_layer
from .terms import Terms

# The inputs that may have gradients are the matrix's values, and then the tensors.
_INPUTS = "value", *Tensors._fields
_VALUE, _FEAT, _COEFFS, _BIAS, _OWN = map(_INPUTS.index, ("value", "feat", "coeffs", "bias", "own"))
_NO_GRADS = None, None, None, None


def call(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> Callable[[], Any]:
    """The fused route for these arguments, ready to run. Its results start with the `Outputs`.

    If it runs as a registered op, a missing byproduct is an empty tensor instead of None.
    """
    value = None if matrix is None or matrix.is_constant else matrix.value
    watched, trusted = is_watched(), matrix is None or matrix.pattern.trusted
    is_real = trusted and not (watched and is_symbolic()) and are_plain(value, *tensors)
    plan = plan_for(matrix, tensors, settings) if is_real and not watched else None
    # A dispatch mode must not change what is saved, as `checkpoint` may run this again without it.
    if is_real and needs_grad(value, *tensors):
        return partial(_apply, plan, matrix, tensors, settings, value, *tensors)
    if plan is None:
        return partial(_stack_op, *op_arguments(matrix, tensors, settings))
    return partial(plan.forward, None if matrix is None else matrix.fields(tensors.feat), tensors)


class _Fused(torch.autograd.Function):
    """Runs `plan`, or if that is None the registered ops, which look up their own plan.

    A bank saves its terms instead of `feat`. They are a differentiable output, so that second
    derivatives can reach `feat` through them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan | None,
        matrix: Matrix | None,
        tensors: Tensors,
        settings: Settings,
        *inputs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        wanted, is_bank = ctx.needs_input_grad[4:], settings.bank is not None
        learns_filter, keeps = wanted[_VALUE] or wanted[_COEFFS], not settings.checkpoint
        saves = saved_fields(tensors, settings, learns_filter)
        if plan is not None:
            fields = None if matrix is None else matrix.fields(tensors.feat)
            out, byproduct, saved = plan.forward(fields, tensors, saves if keeps else ())
        else:
            arguments = op_arguments(matrix, tensors, settings)
            out, byproduct, saved = _forward_op(*arguments, keeps, learns_filter)
            byproduct = byproduct if is_bank or settings.feature_norm == "batch" else None
            saved = saved if keeps and saves else None
        if byproduct is not None:
            ctx.set_materialize_grads(False)
            if not is_bank:
                ctx.mark_non_differentiable(byproduct)
        kept, unsaved = list(inputs), {}
        is_linear = not saves and sum(wanted) == wanted[_FEAT] + wanted[_BIAS]
        if is_linear or (is_bank and keeps and not wanted[_VALUE]):
            # These gradients do not need the features, so the caller is free to overwrite them.
            for i in (_FEAT, _OWN):
                if (tensor := kept[i]) is not None:
                    kept[i], unsaved[i] = None, (tensor.shape, tensor.dtype, tensor.device)
        ctx.call = plan is not None, matrix and matrix.held, settings, saves, unsaved
        ctx.save_for_backward(byproduct, saved, *kept)
        return out, byproduct

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (byproduct, saved, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        is_direct, held, settings, saves, unsaved = ctx.call
        (out_grad, terms_grad), is_bank = grads, settings.bank is not None
        # The kernels give neither second derivatives nor the gradient of a bank's matrix.
        again = torch.is_grad_enabled() or is_transforming() or (is_bank and wanted[_VALUE])
        again = again or out_grad is None or terms_grad is not None
        for i, (shape, dtype, device) in unsaved.items():
            blank = torch.zeros if again else torch.empty
            inputs[i] = blank(() if is_bank else shape, dtype=dtype, device=device).expand(shape)
        if again:
            terms = byproduct if is_bank and unsaved else None
            return *_NO_GRADS, *_general_grads(held, inputs, settings, terms, grads, wanted)
        matrix, tensors = held and held.with_value(inputs[_VALUE]), Tensors(*inputs[_FEAT:])
        transposed = matrix and matrix.transposed() if wanted[_FEAT] or not is_bank else None
        others = byproduct, saved, out_grad, wanted
        if is_direct and not is_watched() and are_plain(byproduct, saved, out_grad):
            plan = plan_for(matrix, tensors, settings)  # anew, as a hook may have changed a tensor
            is_read = matrix is not None and (wanted[_VALUE] or (saves and saved is None))
            fields = matrix.fields(tensors.feat) if is_read else None
            back = transposed and transposed.fields(tensors.feat)
            return *_NO_GRADS, *plan.backward(fields, back, tensors, saves, *others)
        arguments = *op_arguments(matrix, tensors, settings), *_matrix_arguments(transposed)
        found = _backward_op(*arguments, *others)
        return *_NO_GRADS, *[g if want else None for g, want in zip(found, wanted, strict=True)]


_apply = direct_apply(_Fused)


def _general_grads(
    held: Any,
    inputs: list[Any],
    settings: Settings,
    terms: Tensor | None,
    grads: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Gradients that can be differentiated again. With a bank's `terms`, the features are zeros."""
    used = [i for i, grad in enumerate(grads) if grad is not None]
    if not used:
        return [None] * len(wanted)
    create_graph, leaves = torch.is_grad_enabled(), []
    with torch.enable_grad(), torch.autocast(inputs[_FEAT].device.type, enabled=False):
        for i in (i for i, want in enumerate(wanted) if want):
            # Fresh views, or a tensor that is also another's ancestor would be counted twice.
            given = inputs[i]
            inputs[i] = given.view_as(given) if given.requires_grad else given.requires_grad_()
            leaves.append(inputs[i])
        matrix, tensors = held and held.with_value(inputs[_VALUE]), Tensors(*inputs[_FEAT:])
        if settings.bank is None:
            outputs: Any = general_loop(matrix, tensors, settings)
        else:
            # The terms are linear in the features, so those of zeros have the same derivatives.
            formed = torch.stack(settings.bank.of(matrix, tensors.feat, tensors.own))
            terms = formed if terms is None else terms + formed
            joined = Tensors(torch.cat(terms.unbind(), 1), tensors.weight, bias=tensors.bias)
            outputs = plain_layer(None, joined, settings), terms
        ends, probes = ([each[i] for i in used] for each in (outputs, grads))
        found = iter(
            torch.autograd.grad(ends, leaves, probes, create_graph=create_graph, allow_unused=True)
        )
    return [next(found) if want else None for want in wanted]


# An op takes the matrix, the tensors and the settings, with `bank` spread out into its fields.
_NO_BANK = Terms(order=0)
_PLAIN_VALUES = [
    *zip(Settings._fields[:-1], Settings(), strict=False),
    *[(f"bank_{name}", value) for name, value in _NO_BANK._asdict().items()],
]
_SCHEMA = ", ".join(
    [Matrix.SCHEMA.format("")]
    + [f"Tensor{'?' * (name != 'feat')} {name}" for name in Tensors._fields]
    + [f"{type(value).__name__} {name}" for name, value in _PLAIN_VALUES]
)
_MATRIX = len(Matrix.ABSENT)
_TENSORS = _MATRIX + len(Tensors._fields)
_END = _TENSORS + len(_PLAIN_VALUES)


def op_arguments(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> tuple[Any, ...]:
    bank = _NO_BANK if settings.bank is None else settings.bank
    return *_matrix_arguments(matrix), *tensors, *settings[:-1], *bank


def _matrix_arguments(matrix: Matrix | None) -> tuple[Any, ...]:
    return Matrix.ABSENT if matrix is None else matrix.arguments()


def _matrix(args: Sequence[Any]) -> Matrix | None:
    return None if args[0] is None else Matrix.of_arguments(args[:_MATRIX])


def _parsed(args: Sequence[Any]) -> tuple[Matrix | None, Tensors, Settings]:
    start = _END - len(_NO_BANK)
    bank = Terms(*args[start:_END])
    settings = Settings._make((*args[_TENSORS:start], bank if bank.order else None))
    return _matrix(args), Tensors(*args[_MATRIX:_TENSORS]), settings


def _checked_fields(matrix: Matrix | None, feat: Tensor) -> Csr:
    check_tensor("feat", feat, (None, None))
    return None if matrix is None else matrix.checked().fields(feat)


def _for_op(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op returns an empty tensor in place of None."""
    return tuple([like.new_empty(0) if tensor is None else tensor for tensor in results])


def _forward_kernel(*args: Any) -> tuple[Tensor, ...]:
    (matrix, tensors, settings), (keeps, learns_filter) = _parsed(args), args[_END:]
    fields = _checked_fields(matrix, tensors.feat)
    saves = saved_fields(tensors, settings, learns_filter) if keeps else ()
    results = plan_for(matrix, tensors, settings).forward(fields, tensors, saves)
    return _for_op(results, tensors.feat)


def _forward_meta(*args: Any) -> tuple[Tensor, ...]:
    (matrix, tensors, settings), (keeps, learns_filter) = _parsed(args), args[_END:]
    feat, saves = tensors.feat, saved_fields(tensors, settings, learns_filter) if keeps else ()
    rows = feat.shape[0] if matrix is None or settings.bank is None else matrix.rows
    out, byproduct, saved = result_shapes(tensors, settings, rows, saves)
    dtype = native.real_dtype(feat.dtype) if settings.feature_norm == "batch" else feat.dtype
    return (
        feat.new_empty(out),
        feat.new_empty(byproduct or 0, dtype=dtype),
        feat.new_empty(saved or 0),
    )


def _backward_kernel(*args: Any) -> tuple[Tensor, ...]:
    (matrix, tensors, settings), transposed = _parsed(args), _matrix(args[_END:])
    feat, (_, saved, _, wanted), is_bank = tensors.feat, args[-4:], settings.bank is not None
    inputs = [None if matrix is None or is_bank else matrix.value, *tensors]
    if len(wanted) != len(inputs) or any(
        want and (t is None or not t.is_floating_point())
        for t, want in zip(inputs, wanted, strict=True)
    ):
        raise ValueError(
            f"wanted must have a flag for each input that has a gradient, got {wanted}"
        )
    if (matrix is None) != (transposed is None) and (wanted[_FEAT] or not is_bank):
        raise ValueError("the matrix and its transpose must come together, got only one")
    back = _checked_fields(transposed, feat)
    saves = saved_fields(tensors, settings, wanted[_VALUE] or wanted[_COEFFS])
    fields = _checked_fields(matrix, feat) if wanted[_VALUE] or (saves and saved is None) else None
    grads = plan_for(matrix, tensors, settings).backward(fields, back, tensors, saves, *args[-4:])
    return _for_op(grads, feat)


def _backward_meta(*args: Any) -> tuple[Tensor, ...]:
    inputs, feat = (args[0], *args[_MATRIX:_TENSORS]), args[_MATRIX]
    dtypes = [feat.dtype if name in FEATURES else native.real_dtype(feat.dtype) for name in _INPUTS]
    return tuple(
        feat.new_empty(tensor.shape, dtype=dtype) if want else feat.new_empty(0)
        for tensor, dtype, want in zip(inputs, dtypes, args[-1], strict=True)
    )


def _stack_autograd(*args: Any) -> tuple[Tensor, ...]:
    matrix, tensors, settings = _parsed(args)
    if needs_grad(args[0], *tensors):
        outputs = _Fused.apply(None, matrix, tensors, settings, args[0], *tensors)
        return _for_op(outputs, tensors.feat)
    return _forward_op(*args, False, False)[:2]


_forward_op = register(
    f"stack_forward({_SCHEMA}, bool keeps, bool learns_filter) -> (Tensor, Tensor, Tensor)",
    _forward_kernel,
    _forward_meta,
)
_backward_op = register(
    f"stack_backward({_SCHEMA}, {Matrix.SCHEMA.format('back_')}, Tensor? byproduct, Tensor? saved, "
    f"Tensor out_grad, bool[] wanted) -> ({', '.join(['Tensor'] * len(_INPUTS))})",
    _backward_kernel,
    _backward_meta,
)
_stack_op = register(
    f"stack({_SCHEMA}) -> (Tensor, Tensor)",
    lambda *args: _forward_kernel(*args, False, False)[:2],
    lambda *args: _forward_meta(*args, False, False)[:2],
    _stack_autograd,
)
