"""The linear hop and the inner product along edges.

The derivatives of each are written with these same two ops, so they work to any order and under
every function transform.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checks import check_tensor
from ..graph import Matrix, Pattern
from ..runtime import native
from ..runtime.modes import are_plain, is_tracing, is_watched, needs_grad, needs_single_hops
from ..runtime.private import is_compiling, is_transforming
from ..runtime.registry import register_differentiable

Addend = tuple[Tensor, float]
_ABSENT = None, 0.0
_HOP, _EDGE_DOT = native.extension.HopCall(), native.extension.EdgeDotCall()


def hop(matrix: Matrix, source: Tensor, scale: float = 1.0, *addends: Addend) -> Tensor:
    """scale · A source + Σ s · u, for up to two addends (u, s). One whose s is 0 is not read.

    `source` is (cols, ...), and the addends and the result are (rows, ...), in one dtype.
    """
    if len(addends) > 2:
        raise ValueError(f"a hop takes at most 2 addends, got {len(addends)}")
    if source.dim() != 2:
        flat = [(as_matrix(addend), factor) for addend, factor in addends]
        return hop(matrix, as_matrix(source), scale, *flat).view(matrix.rows, *source.shape[1:])
    first, second = (*addends, _ABSENT, _ABSENT)[:2]
    terms, watched = (source, scale, *first, *second), is_watched()
    if watched and _takes_op():
        return _hop_op(*matrix.arguments(), *terms)
    if needs_single_hops() or needs_grad(matrix.value, source, first[0], second[0]):
        return _Hop.apply(matrix.held, matrix.value, *terms, watched)
    return _Hop.forward(matrix.held, matrix.value, *terms, watched)


def edge_dot(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """⟨left[row], right[col]⟩ for each entry."""
    if (watched := is_watched()) and _takes_op():
        return _edge_dot_op(*pattern.arguments(), left, right)
    return _EdgeDot.apply(pattern, left, right, watched)


def as_matrix(feat: Tensor) -> Tensor:
    return feat if feat.dim() == 2 else feat.reshape(feat.shape[0], math.prod(feat.shape[1:]))


def _takes_op() -> bool:
    """Whether to call the registered op. Tracers need it, but transforms need the Function."""
    return is_compiling() or (is_tracing() and not is_transforming())


def _run_hop(
    matrix: Matrix,
    source: Tensor,
    scale: float,
    first: Tensor | None,
    first_scale: float,
    second: Tensor | None,
    second_scale: float,
) -> Tensor:
    check_tensor("source", source, (matrix.cols, None))
    csr, out = matrix.fields(source), source.new_empty((matrix.rows, source.shape[1]))
    for addend in (first, second):
        if addend is not None:
            check_tensor("addend", addend, out.shape, (out.dtype,), out.device)
    if out.numel():
        fields = {
            "dtype": native.DTYPES[source.dtype],
            "matrix": csr,
            "width": source.shape[1],
            "source": source.contiguous(),
            "scale": scale,
            "first": None if first is None else first.contiguous(),
            "first_scale": first_scale,
            "second": None if second is None else second.contiguous(),
            "second_scale": second_scale,
            "out": out,
        }
        native.entry("hop", source.device)(_HOP, fields)
    return out


def _run_edge_dot(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    check_tensor("right", right, (pattern.cols, None), device=pattern.col.device)
    check_tensor("left", left, (pattern.rows, right.shape[1]), (right.dtype,), right.device)
    out = left.new_empty(pattern.entries, dtype=native.real_dtype(left.dtype))
    if not (pattern.entries and left.shape[1]):
        return out.zero_()
    fields = {"dtype": native.DTYPES[left.dtype], "matrix": pattern.fields(), "out": out}
    fields |= {"width": left.shape[1], "left": left.contiguous(), "right": right.contiguous()}
    native.entry("edge_dot", left.device)(_EDGE_DOT, fields)
    return out


def map_over_batch(
    call: Callable[..., Tensor], size: int, in_dims: tuple[int | None, ...], args: tuple[Any, ...]
) -> tuple[Tensor, int]:
    """A rule for vmap that takes one sample at a time."""

    def sample(i: int) -> list[Any]:
        return [
            a if dim is None else a.select(dim, i) for a, dim in zip(args, in_dims, strict=True)
        ]

    return torch.stack([call(*sample(i)) for i in range(size)]), 0


class _Hop(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> Tensor:
        held, value, *terms, watched = args
        matrix = held.with_value(value)
        if not watched and matrix.pattern.trusted and are_plain(value, *terms[::2]):
            return _run_hop(matrix, *terms)
        return _hop_forward_op(*matrix.arguments(), *terms)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.held, value, source, ctx.scale = inputs[:4]
        ctx.addend_scales = inputs[5], inputs[7]
        if isinstance(ctx.held, Pattern):
            ctx.save_for_backward(value, source if ctx.needs_input_grad[1] else None)
        ctx.save_for_forward(value, source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, source = ctx.saved_tensors or (None, grad)
        matrix, needed = ctx.held.with_value(value), ctx.needs_input_grad
        grads: list[Tensor | None] = [None] * len(needed)
        if needed[1]:
            dots = edge_dot(matrix.pattern, grad, source)
            grads[1] = dots if ctx.scale == 1 else ctx.scale * dots
        if needed[2]:
            grads[2] = hop(matrix.transposed(), grad, ctx.scale)
        for i, scale in zip((4, 6), ctx.addend_scales, strict=True):
            if needed[i]:
                grads[i] = grad if scale == 1 else scale * grad
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        value, source = ctx.saved_tensors
        addends = zip((tangents[4], tangents[6]), ctx.addend_scales, strict=True)
        present = [(tangent, scale) for tangent, scale in addends if tangent is not None]
        out = hop(ctx.held.with_value(value), tangents[2], ctx.scale, *present)
        if isinstance(ctx.held, Matrix):
            return out
        return hop(Matrix(ctx.held, tangents[1]), source, ctx.scale, (out, 1.0))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        if in_dims[1] is not None:
            return map_over_batch(_Hop.apply, info.batch_size, in_dims, args)
        # With one matrix for the whole batch, the samples are just more columns.
        folded = list(args)
        for i in (2, 4, 6):
            if args[i] is not None:
                dim = in_dims[i]
                samples = args[i].unsqueeze(1) if dim is None else args[i].movedim(dim, 1)
                width = samples.shape[2]
                folded[i] = samples.expand(-1, info.batch_size, -1).flatten(1)
        return _Hop.apply(*folded).unflatten(1, (info.batch_size, width)), 1


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(*args: Any) -> Tensor:
        pattern, left, right, watched = args
        if not watched and pattern.trusted and are_plain(left, right):
            return _run_edge_dot(pattern, left, right)
        return _edge_dot_forward_op(*pattern.arguments(), left, right)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern = inputs[0]
        ctx.save_for_backward(*inputs[1:3])
        ctx.save_for_forward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), needed = ctx.saved_tensors, ctx.needs_input_grad
        matrix = Matrix(ctx.pattern, grad)
        left_grad = hop(matrix, right) if needed[1] else None
        return None, left_grad, hop(matrix.transposed(), left) if needed[2] else None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        left, right = ctx.saved_tensors
        return edge_dot(ctx.pattern, tangents[1], right) + edge_dot(ctx.pattern, left, tangents[2])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        return map_over_batch(_EdgeDot.apply, info.batch_size, in_dims, args)


# Function.apply inspects forward's signature on every call, unless it finds one ready.
for _forward in (_Hop.forward, _EdgeDot.forward):
    _forward.__signature__ = inspect.signature(_forward)  # type: ignore[attr-defined]


_hop_op, _hop_forward_op = register_differentiable(
    f"hop({Matrix.SCHEMA.format('')}, Tensor source, float scale, "
    "Tensor? first, float first_scale, Tensor? second, float second_scale) -> Tensor",
    lambda *args: _run_hop(Matrix.of_arguments(args[:-6]).checked(), *args[-6:]),
    lambda value, rowptr, *args: args[-6].new_empty((rowptr.shape[0] - 1, args[-6].shape[1])),
    lambda *args: _Hop.apply(Pattern.of_arguments(args[1:-6]), args[0], *args[-6:], True),
)
_edge_dot_op, _edge_dot_forward_op = register_differentiable(
    f"edge_dot({Pattern.SCHEMA.format('')}, Tensor left, Tensor right) -> Tensor",
    lambda *args: _run_edge_dot(Pattern.of_arguments(args[:-2]).checked(), *args[-2:]),
    lambda _, col, *args: col.new_empty(col.shape, dtype=native.real_dtype(args[-1].dtype)),
    lambda *args: _EdgeDot.apply(Pattern.of_arguments(args[:-2]), *args[-2:], True),
)
