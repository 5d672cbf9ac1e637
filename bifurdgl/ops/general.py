"""The general loop, which computes the layers one by one from single hops and torch's own ops.

It handles whatever the fused route cannot, and is differentiable to any order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..activations import as_function
from ..graph import Matrix
from ..runtime import native
from ..runtime.plan import SPECS, Outputs, Settings, Tensors
from .dropout import dropped
from .hop import hop
from .polynomial import clenshaw

# Computes φ(P(A) X W + bias) for one layer, without dropout.
Layer = Callable[[Matrix | None, Tensors, Settings], Tensor]


def split_layers(tensors: Tensors, settings: Settings, length: int | None = None) -> list[Tensors]:
    """Splits the tensors into runs of `length` layers, or by default into one for each layer."""
    layers = settings.layers
    count = math.ceil(layers / (length or 1))
    columns: list[Sequence[Tensor | None]] = []
    for spec, tensor in zip(SPECS, tensors, strict=True):
        if (
            tensor is None
            or spec.axes[0] != "layers"
            or tensor.dim() < len(spec.axes_for(settings))
        ):
            columns.append([tensor] * count)
        elif tensor.shape[0] == 1:
            columns.append([tensor if length else tensor[0]] * count)
        elif tensor.shape[0] == layers:
            columns.append(tensor.split(length) if length else tensor.unbind())
        else:
            raise ValueError(f"{spec.name} must have 1 or {layers} slices, got {tensor.shape[0]}")
    return [Tensors(*row) for row in zip(*columns, strict=True)]


def plain_layer(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> Tensor:
    """`feat` is (cols, in). Only a square matrix may come with `coeffs`."""
    feat, weight, coeffs, bias = tensors.feat, tensors.weight, tensors.coeffs, tensors.bias
    bias = None if bias is None else bias.to(feat.dtype)
    if weight is not None and matrix is None and coeffs is None:
        feat, bias = torch.nn.functional.linear(feat, weight.to(feat.dtype).T, bias), None
    elif weight is not None:
        feat = feat @ weight.to(feat.dtype)
    if coeffs is not None:
        terms = [((theta * feat).to(feat.dtype), 1.0) for theta in coeffs.unbind()]
        feat = clenshaw(partial(hop, matrix), terms, settings.basis)  # type: ignore[arg-type]
    elif matrix is not None:
        feat = hop(matrix, feat)
    return as_function(settings.activation)(feat if bias is None else feat + bias)


def general_loop(
    matrix: Matrix | None, tensors: Tensors, settings: Settings, layer: Layer = plain_layer
) -> Outputs:
    """`layer` computes P(A) X W + bias, and φ too unless a field or a norm comes before that."""
    is_direct = tensors.field is None and settings.feature_norm == "none"
    activation = settings.activation if is_direct else "none"
    by_channel, bank = settings.channel_filter, settings.bank
    one = Settings(1, settings.basis, activation, channel_filter=by_channel, bank=bank)
    feat, states, moments = tensors.feat, [], []
    for part in split_layers(tensors, settings):
        new = layer(matrix, Tensors(feat, part.weight, part.coeffs, part.bias, own=part.own), one)
        if not is_direct:
            z, measured = _normalized(
                new if part.field is None else new + part.field, part, settings
            )
            new = as_function(settings.activation)(z)
            if measured is not None:
                moments.append(measured)
        if part.seeds is not None:
            new = dropped(new, part.seeds, part.row_ids, settings.dropout)
        if settings.step != 1:
            new = settings.step * new
        feat = new.add(feat, alpha=settings.keep) if settings.keep else new
        if settings.all_layers:
            states.append(feat)
    return torch.stack(states) if states else feat, torch.stack(moments) if moments else None


def _normalized(z: Tensor, part: Tensors, settings: Settings) -> Outputs:
    if part.norm_weight is None or part.norm_bias is None:
        return z, None
    wide, moments = z.to(native.real_dtype(z.dtype)), None
    if settings.feature_norm == "layer":
        wide = torch.nn.functional.layer_norm(wide, z.shape[-1:], eps=native.NORM_EPSILON)
    elif settings.feature_norm == "batch":
        variance, mean = torch.var_mean(wide.flatten(0, -2), 0, correction=0)
        wide = (wide - mean) * (variance + native.NORM_EPSILON).rsqrt()
        moments = torch.stack([mean, variance]).detach()
    return torch.addcmul(part.norm_bias, wide, part.norm_weight).to(z.dtype), moments
