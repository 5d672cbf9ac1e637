"""φ(Σₖ Tₖ Wₖ + b), aggregating first: a `Bank` of csrc/calls.h, or single hops and a product."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..activations import Activation, as_function, fused_name
from ..checks import check_tensor, checked_array
from ..graph import Matrix
from ..runtime import native, workspace
from ..runtime.modes import (
    can_bypass_dispatcher,
    is_eager,
    is_transforming,
    needs_grad,
    needs_single_hops,
)
from ..runtime.plan import Settings, Tensors
from ..runtime.private import direct_apply
from .general import plain_layer, wanted_grads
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
    """`weight`, (terms · in, out), has the Wₖ below each other, and `feat` fits the matrix.

    Backward reads neither `feat` nor `own`, unless the matrix or `terms` is learned.
    """
    if isinstance(terms.shift, Tensor) and terms.first == terms.order == 1:
        own = (terms.shift * (feat[: matrix.rows] if own is None else own)).to(feat.dtype)
        terms = terms._replace(shift=1.0)
    value = None if matrix.is_constant else matrix.value
    if not (is_eager(value, feat, own, weight, bias) and _fuses(matrix, terms, feat, weight)):
        each = terms.of(matrix, feat, own)
        joined = each[0] if len(each) == 1 and terms.order else torch.cat(each, -1)
        return dense(joined, weight, bias, activation)
    name = fused_name(activation)
    described = weight.shape, weight.device, None if bias is None else (bias.shape, bias.device)
    plan = _plan(terms, name or "none", feat.shape[1], feat.dtype, feat.device, *described)
    if own is not None:
        shape = matrix.rows, plan.in_width
        check_tensor("the destinations' feat", own, shape, (feat.dtype,), feat.device)
    weight, bias = plan.parameter(weight), None if bias is None else plan.parameter(bias)
    if needs_grad(feat, own, weight, bias):
        out = _apply(plan, matrix, value, feat, own, weight, bias)[0]
    else:
        out = plan.forward(matrix, feat, own, weight, bias, False)[0]
    return out if name else as_function(activation)(out)


def _fuses(matrix: Matrix, terms: Terms, feat: Tensor, weight: Tensor) -> bool:
    if not terms.are_numbers or feat.dim() != 2:
        return False
    if needs_single_hops() or needs_grad(matrix.value) or not matrix.pattern.trusted:
        return False
    widths = feat.shape[1], weight.shape[1]
    return (
        min(terms.order, matrix.rows, matrix.cols) > 0
        and native.fuses_product(feat.device, feat.dtype, *widths)
        and not is_for_blas(feat, *widths)
    )


class _Plan:
    """The checked calls for one set of settings, widths and dtypes, on a graph of any size."""

    def __init__(
        self,
        terms: Terms,
        activation: str,
        in_width: int,
        dtype: torch.dtype,
        device: torch.device,
        weight_shape: torch.Size,
        weight_device: torch.device,
        bias: tuple[torch.Size, torch.device] | None,
    ) -> None:
        self.terms, self.activation, self.dtype, self.device = terms, activation, dtype, device
        self.in_width, self.width, self.real = in_width, weight_shape[1], native.real_dtype(dtype)
        self.count = terms.order - terms.first + 1
        self.weight_shape = self.count * in_width, self.width
        for name, given, shape in (
            ("weight", (weight_shape, weight_device), self.weight_shape),
            ("bias", bias, (self.width,)),
        ):
            if given not in (None, (shape, device)):
                raise ValueError(f"{name} must have shape {shape} on {device}, got {given}")
        stack = {
            "dtype": native.DTYPES[dtype],
            "basis": native.BASES[terms.basis],
            "activation": native.ACTIVATIONS[activation],
            "bank": {"first": terms.first, "scale": terms.scale, "shift": terms.shift},
        }
        stack |= {"layers": 1, "order": terms.order, "in_width": in_width, "width": self.width}
        self._forward = native.extension.ForwardCall(stack=stack)
        self._backward = native.extension.BackwardCall(stack=stack)
        row_bytes = max(in_width, self.width) * dtype.itemsize
        self._forward_work, self._backward_work = (
            native.extension.bank_work_buffers(terms.order, terms.first, backward) * row_bytes
            for backward in (False, True)
        )

    def parameter(self, tensor: Tensor) -> Tensor:
        return (tensor if tensor.dtype == self.real else tensor.to(self.real)).contiguous()

    def _saved_sizes(self, rows: int, saves: bool = True) -> tuple[int, int]:
        """How many numbers the terms have, and after them the activation's input."""
        has_pre = saves and self.activation != "none"
        return self.count * rows * self.in_width, has_pre * rows * self.width

    def terms_in(self, saved: Tensor, rows: int) -> Tensor:
        return saved[: self._saved_sizes(rows)[0]].view(self.count, rows, self.in_width)

    def forward(
        self,
        matrix: Matrix,
        feat: Tensor,
        own: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        saves: bool,
    ) -> tuple[Tensor, Tensor]:
        """The output, and in one buffer the terms and what else backward needs, if it `saves`."""
        matrix.check_fits(feat)
        rows, device = matrix.rows, self.device
        terms, pre = self._saved_sizes(rows, saves)
        saved = workspace.empty((terms + pre,), self.dtype, device)
        stack = {
            "matrix": matrix.fields(),
            "feat": feat.contiguous(),
            "weight": weight,
            "bias": bias,
            "pre": saved.data_ptr() + terms * self.dtype.itemsize if pre else None,
            "work": self._forward_work and workspace.borrow(device, self._forward_work * rows),
            "bank": {"terms": saved, "own": None if own is None else own.contiguous()},
        }
        out = feat.new_empty((rows, self.width))
        native.entry("forward", device)(self._forward, {"stack": stack, "out": out})
        return out, saved

    def backward(
        self,
        matrix: Matrix,
        has_own: bool,
        saved: Tensor,
        weight: Tensor,
        out_grad: Tensor,
        wanted: tuple[bool, ...],
    ) -> Iterable[Tensor | None]:
        """The `wanted` gradients, of `feat`, `own`, `weight` and `bias`."""
        rows, device, in_width = matrix.rows, self.device, self.in_width
        terms, pre = self._saved_sizes(rows)
        # A hook may have changed what was saved.
        saved = checked_array("saved", saved, (terms + pre,), self.dtype, device)
        weight = checked_array("weight", weight, self.weight_shape, self.real, device)
        transposed: dict[str, Any] = {"rows": matrix.cols, "cols": rows}
        if wanted[0]:
            matrix.check_fits(out_grad)
            transposed = matrix.transposed().fields()
        stack = {
            "matrix": transposed,
            "weight": weight,
            "pre": saved.data_ptr() + terms * self.dtype.itemsize if pre else None,
            "work": workspace.borrow(device, self._backward_work * rows),
            # Backward only asks whether `own` has an address.
            "bank": {"terms": saved, "own": saved if has_own else None},
        }
        grads = {
            "feat_grad": saved.new_empty((matrix.cols, in_width)) if wanted[0] else None,
            "own_grad": saved.new_empty((rows, in_width)) if wanted[1] else None,
            "weight_grad": torch.empty_like(weight) if wanted[2] else None,
            "bias_grad": weight.new_empty(self.width) if wanted[3] else None,
        }
        fields = {"stack": stack, "out_grad": out_grad.contiguous(), **grads}
        native.entry("backward", device)(self._backward, fields)
        return grads.values()


_plan = functools.lru_cache(maxsize=1024)(_Plan)


class _Bank(torch.autograd.Function):
    """The terms are in a second output, so that second derivatives reach `feat` unsaved."""

    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, matrix: Matrix, value: Tensor | None, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        feat, own, weight, bias = inputs
        out, saved = plan.forward(matrix, feat, own, weight, bias, True)
        ctx.call = plan, matrix.held, own is not None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(value, saved, weight, bias)
        return out, saved

    @staticmethod
    def backward(ctx: Any, out_grad: Any, saved_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (value, saved, weight, bias), (plan, held, has_own) = ctx.saved_tensors, ctx.call
        matrix, wanted = held.with_value(value), ctx.needs_input_grad[3:]
        again = torch.is_grad_enabled() or is_transforming() or saved_grad is not None
        if again or out_grad is None or not can_bypass_dispatcher(out_grad, saved, weight):
            given = saved, weight, bias, (out_grad, saved_grad), wanted
            return *_NO_GRADS, *_general_grads(plan, matrix, has_own, *given)
        return *_NO_GRADS, *plan.backward(matrix, has_own, saved, weight, out_grad, wanted)


_NO_GRADS = None, None, None
_apply = direct_apply(_Bank)


def _general_grads(
    plan: _Plan,
    matrix: Matrix,
    has_own: bool,
    saved: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    grads: tuple[Tensor | None, Tensor | None],
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """Gradients that can be differentiated again."""
    if grads[0] is None and grads[1] is None:
        return [None] * len(wanted)
    create_graph = torch.is_grad_enabled()
    grads = grads[0], None if grads[1] is None else plan.terms_in(grads[1], matrix.rows)
    with torch.enable_grad(), torch.autocast(plan.device.type, enabled=False):
        # The terms are linear in the features, so those of zeros have the same derivatives.
        feat, own = (
            saved.new_zeros((rows, plan.in_width), requires_grad=True)
            for rows in (matrix.cols, matrix.rows)
        )
        of_zeros = torch.stack(plan.terms.of(matrix, feat, own if has_own else None))
        stacked = plan.terms_in(saved, matrix.rows) + of_zeros
        # Fresh views, or a tensor that is also the features' ancestor would be counted twice.
        weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)
        tensors = Tensors(torch.cat(stacked.unbind(), 1), weight, bias=bias)
        out = plain_layer(None, tensors, Settings(activation=plan.activation))
        return wanted_grads((out, stacked), grads, (feat, own, weight, bias), wanted, create_graph)
