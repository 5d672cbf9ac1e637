"""A filter bank, φ(Σₖ pₖ(M) X Wₖ + b), has a weight for each term. Most drop-ins are one."""

from functools import partial

import torch
from torch import Tensor, nn

from ..activations import Activation, as_function, fused_name
from ..graph import Matrix
from ..ops.aggregate import Coeffs, as_tensor
from ..ops.polynomial import clenshaw
from ..ops.route import aggregates_first, dense, for_product, run_layers
from ..ops.terms import Terms
from ..runtime.modes import needs_grad
from ..runtime.plan import Settings, Tensors
from .dropin import spared, spared_for_product


def filter_bank(
    matrix: Matrix,
    terms: Terms,
    feat: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation = None,
    own: Tensor | None = None,
) -> Tensor:
    """`weight`, (terms · in, out), stacks the Wₖ. They come before the hops if that is cheaper."""
    width, is_learned = weight.shape[1], not matrix.is_constant and needs_grad(matrix.value)
    # At equal cost, aggregate first. The exception is a power of a matrix with learned values:
    # the kernels for a stack can give that matrix's gradient, but those for a bank cannot.
    ties = not (is_learned and terms.is_power)
    is_bank = isinstance(terms.scale, Tensor) or aggregates_first(matrix, feat, width, ties=ties)
    if is_bank and terms.order:
        feat, name = spared(feat, matrix.value) if is_learned else feat, fused_name(activation)
        if isinstance(terms.shift, Tensor) and terms.first == terms.order == 1:
            own = terms.shift * (feat[: matrix.rows] if own is None else own)
            terms = terms._replace(shift=1.0)
        settings = Settings(activation=name or "none", bank=terms)
        out = run_layers(matrix, Tensors(feat, weight, bias=bias, own=own), settings)
        return out if name else as_function(activation)(out)
    feat = spared_for_product(for_product(feat), weight)
    own = own if own is None or own.dtype == feat.dtype else own.to(feat.dtype)
    if not terms.order:
        return dense(feat, weight, bias, activation)
    if terms.first < terms.order:
        return as_function(activation)(_side_by_side(matrix, terms, feat, weight, bias, own))
    if not terms.is_power:
        own = None if own is None else dense(own, weight)
        (out,) = terms.of(matrix, dense(feat, weight), own)
        return as_function(activation)(out if bias is None else out + bias.to(out.dtype))
    power = None if terms.order == 1 else as_tensor((0,) * terms.order + (1,), feat)
    return run_layers(matrix, Tensors(feat, weight, power, bias), Settings(activation=activation))


def _side_by_side(
    matrix: Matrix,
    terms: Terms,
    feat: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    own: Tensor | None,
) -> Tensor:
    """Forms every X Wₖ, then runs Clenshaw's recurrence. As p₀ = 1, the bias is added to X W₀."""
    count, width = terms.order + 1, weight.shape[1]
    by_term = weight.unflatten(0, (count, feat.shape[-1]))
    if own is not None or not matrix.pattern.is_square:
        own = feat[: matrix.rows] if own is None else own
        parts = dense(own, by_term[0], bias), dense(feat, by_term[1])
        return terms.hop(matrix, parts[1], 1.0, (parts[0], 1.0))
    bias = None if bias is None else nn.functional.pad(bias, (0, (count - 1) * width))
    projected = dense(feat, by_term.transpose(0, 1).flatten(1), bias)
    addends = [(part, 1.0) for part in projected.unflatten(-1, (count, width)).unbind(-2)]
    return clenshaw(partial(terms.hop, matrix), addends, terms.basis)


def propagate(matrix: Matrix, feat: Tensor, coeffs: Coeffs) -> Tensor:
    """Σₖ coeffs[k] · Aᵏ X, with no weight."""
    tensors = Tensors(spared(feat, matrix.value), coeffs=as_tensor(coeffs, feat))
    return run_layers(matrix, tensors, Settings())


def through_linear(
    matrix: Matrix,
    terms: Terms,
    feat: Tensor,
    linear: nn.Linear,
    weight: Tensor | None,
    activation: Activation,
) -> Tensor:
    """Applies `linear` to the concatenated terms. It is fused if its `weight` is given."""
    if weight is not None:
        return filter_bank(matrix, terms, feat, weight, linear.bias, activation)
    joined = torch.cat(terms.of(matrix, spared(for_product(feat), matrix.value)), -1)
    return as_function(activation)(linear(joined))
