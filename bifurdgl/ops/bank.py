"""φ(Σₖ Tₖ Wₖ + b), aggregating first: a `Bank` of csrc/calls.h, or single hops and a product."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..activations import Activation, as_function, fused_name
from ..checks import check_tensor
from ..graph import Matrix
from ..runtime import native, workspace
from ..runtime.modes import can_bypass_dispatcher, is_transforming, needs_grad, needs_single_hops
from .route import dense, is_for_blas
from .terms import Terms


def run_bank(
    matrix: Matrix,
    terms: Terms,
    feat: Tensor,
    own: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
) -> Tensor:
    """`weight`, (terms · in, out), has the Wₖ below each other.

    The caller has checked that all fit together. Backward reads neither `feat` nor `own`, unless
    the matrix or `terms` is learned.
    """
    if isinstance(terms.shift, Tensor) and terms.first == terms.order == 1:
        own = (terms.shift * (feat[: matrix.rows] if own is None else own)).to(feat.dtype)
        terms = terms._replace(shift=1.0)
    value = None if matrix.is_constant else matrix.value
    if not (
        can_bypass_dispatcher(value, feat, own, weight, bias)
        and _fuses(matrix, terms, feat, weight)
    ):
        each = terms.of(matrix, feat, own)
        joined = each[0] if len(each) == 1 and terms.order else torch.cat(each, -1)
        return dense(joined, weight, bias, activation)
    name, real = fused_name(activation), native.real_dtype(feat.dtype)
    weight = weight.to(real).contiguous()
    bias = None if bias is None else bias.to(real).contiguous()
    if needs_grad(feat, own, weight, bias):
        out = _apply(matrix, terms, name or "none", value, feat, own, weight, bias)[0]
    else:
        out = _forward(matrix, terms, name or "none", feat, own, weight, bias, False)[0]
    return out if name else as_function(activation)(out)


def _fuses(matrix: Matrix, terms: Terms, feat: Tensor, weight: Tensor) -> bool:
    if isinstance(terms.scale, Tensor) or isinstance(terms.shift, Tensor) or feat.dim() != 2:
        return False
    if needs_single_hops() or needs_grad(matrix.value) or not matrix.pattern.trusted:
        return False
    widths = feat.shape[1], weight.shape[1]
    return (
        min(terms.order, matrix.rows, matrix.cols) > 0
        and native.fuses_product(feat.device, feat.dtype, *widths)
        and not is_for_blas(feat, *widths)
    )


@functools.lru_cache(maxsize=1024)
def _calls(
    terms: Terms, activation: str, dtype: torch.dtype, in_width: int, width: int
) -> tuple[Any, Any, int]:
    """The forward and the backward call, and the bytes of work that they need for each row."""
    stack = {
        "dtype": native.DTYPES[dtype],
        "basis": native.BASES[terms.basis],
        "activation": native.ACTIVATIONS[activation],
        "bank": {"first": terms.first, "scale": terms.scale, "shift": terms.shift},
    }
    stack |= {"layers": 1, "order": terms.order, "in_width": in_width, "width": width}
    extension = native.extension
    work = extension.bank_work_buffers(terms.order) * max(in_width, width) * dtype.itemsize
    return extension.ForwardCall(stack=stack), extension.BackwardCall(stack=stack), work


def _forward(
    matrix: Matrix,
    terms: Terms,
    activation: str,
    feat: Tensor,
    own: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    saves: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the terms, and if it `saves` and there is an activation, that one's input."""
    dtype, device, rows = feat.dtype, feat.device, matrix.rows
    count, in_width, width = terms.order - terms.first + 1, feat.shape[1], weight.shape[1]
    matrix.check_fits(feat)
    check_tensor("weight", weight, (count * in_width, width), device=device)
    if bias is not None:
        check_tensor("bias", bias, (width,), device=device)
    if own is not None:
        check_tensor("the destinations' feat", own, (rows, in_width), (dtype,), device)
    call, _, work = _calls(terms, activation, dtype, in_width, width)
    stacked = workspace.empty((count, rows, in_width), dtype, device)
    pre = workspace.empty((rows, width), dtype, device) if saves and activation != "none" else None
    stack = {"matrix": matrix.fields(), "feat": feat.contiguous(), "weight": weight, "bias": bias}
    stack["bank"] = {"terms": stacked, "own": None if own is None else own.contiguous()}
    stack["pre"], stack["work"] = pre, workspace.borrow(device, work * rows)
    out = feat.new_empty((rows, width))
    native.entry("forward", device)(call, {"stack": stack, "out": out})
    return out, stacked, pre


class _Bank(torch.autograd.Function):
    """The terms are a second output, so that second derivatives reach `feat` without saving it."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Matrix, terms: Terms, activation: str, value: Tensor | None, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        feat, own, weight, bias = inputs
        out, stacked, pre = _forward(matrix, terms, activation, feat, own, weight, bias, True)
        ctx.call = matrix.held, terms, activation, own is not None, stacked.shape, out.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(value, stacked, pre, weight, bias)
        return out, stacked

    @staticmethod
    def backward(ctx: Any, out_grad: Any, terms_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        value, stacked, pre, weight, bias = ctx.saved_tensors
        held, terms, activation, has_own, shape, dtype = ctx.call
        matrix, wanted = held.with_value(value), ctx.needs_input_grad[4:]
        again = torch.is_grad_enabled() or is_transforming() or terms_grad is not None
        if again or out_grad is None or not can_bypass_dispatcher(out_grad, stacked, pre, weight):
            given = stacked, has_own, weight, bias, (out_grad, terms_grad), wanted
            return *_NO_GRADS, *_general_grads(matrix, terms, activation, *given)

        # A hook may have changed what was saved.
        (count, rows, in_width), width, device = shape, out_grad.shape[1], out_grad.device
        check_tensor("the saved terms", stacked, shape, (dtype,), device)
        real = native.real_dtype(dtype)
        check_tensor("weight", weight, (count * in_width, width), (real,), device)
        if activation != "none":
            check_tensor("the saved input of activation", pre, (rows, width), (dtype,), device)
            pre = pre.contiguous()
        transposed, stacked = matrix.transposed() if wanted[0] else None, stacked.contiguous()
        if transposed is None:
            fields = {"rows": matrix.cols, "cols": rows}
        else:
            transposed.check_fits(out_grad)
            fields = transposed.fields()
        _, call, work = _calls(terms, activation, dtype, in_width, width)
        stack = {"matrix": fields, "weight": weight.contiguous(), "pre": pre}
        # Backward only asks whether `own` has an address.
        stack["bank"] = {"terms": stacked, "own": stacked if has_own else None}
        stack["work"] = workspace.borrow(device, work * rows)
        grads = {
            "feat_grad": stacked.new_empty((matrix.cols, in_width)) if wanted[0] else None,
            "own_grad": stacked.new_empty((rows, in_width)) if wanted[1] else None,
            "weight_grad": weight.new_empty(weight.shape) if wanted[2] else None,
            "bias_grad": weight.new_empty(width) if wanted[3] else None,
        }
        fields = {"stack": stack, "out_grad": out_grad.contiguous(), **grads}
        native.entry("backward", device)(call, fields)
        return *_NO_GRADS, *grads.values()


_NO_GRADS = (None,) * 4
# Function.apply only adds the handling of function transforms, which never come this way.
_apply = super(torch.autograd.Function, _Bank).apply


def _general_grads(
    matrix: Matrix,
    terms: Terms,
    activation: str,
    stacked: Tensor,
    has_own: bool,
    weight: Tensor,
    bias: Tensor | None,
    grads: tuple[Tensor | None, Tensor | None],
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    if grads[0] is None and grads[1] is None:
        return [None] * len(wanted)
    create_graph, in_width = torch.is_grad_enabled(), stacked.shape[2]
    with torch.enable_grad(), torch.autocast(stacked.device.type, enabled=False):
        # The terms are linear in the features, so those of zeros have the same derivatives.
        feat, own = (
            stacked.new_zeros((rows, in_width), requires_grad=True)
            for rows in (matrix.cols, matrix.rows)
        )
        stacked = stacked + torch.stack(terms.of(matrix, feat, own if has_own else None))
        # Fresh views, or a tensor that is also the features' ancestor would be counted twice.
        weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)
        out = torch.cat(stacked.unbind(), 1) @ weight.to(stacked.dtype)
        out = as_function(activation)(out if bias is None else out + bias.to(out.dtype))
        pairs = [pair for pair in zip((out, stacked), grads, strict=True) if pair[1] is not None]
        outputs, probes = zip(*pairs, strict=True)
        leaves: Any = [t for t, want in zip((feat, own, weight, bias), wanted, strict=True) if want]
        options = {"create_graph": create_graph, "allow_unused": True}
        found = iter(torch.autograd.grad(outputs, leaves, probes, **options))
    return [next(found) if want else None for want in wanted]
