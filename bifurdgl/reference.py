"""The plain PyTorch equivalent of every op. The tests compare the kernels with it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import bases
from .activations import Activation, as_function
from .checks import check_choice
from .graph import Graph, read_edges


class Matrix:
    """A graph's normalised matrix A as one value for each edge, so that `A @ feat` works.

    Example:
        >>> feat = torch.tensor([1.0, 2.0, 3.0])
        >>> Matrix(torch.tensor([[0, 1], [1, 2]]), feat) @ feat  # 0 → 1 and 1 → 2
        tensor([0., 1., 2.])
    """

    def __init__(
        self, graph: Graph, feat: Tensor, norm: str = "both", edge_weight: Tensor | None = None
    ) -> None:
        check_choice("norm", norm, ("both", "right", "left", "none"))
        edges = read_edges(graph, feat.shape[0])
        self.src, self.dst = edges.src.long().to(feat.device), edges.dst.long().to(feat.device)
        self.rows = edges.num_dst
        weight = feat.new_ones(len(self.src))
        for factor in (edges.weight, edge_weight):
            if factor is not None:
                weight = weight * factor.to(feat).flatten()

        def degree_at(ids: Tensor, count: int) -> Tensor:
            size = torch.where(weight < 0, -weight, weight)
            degree = feat.new_zeros(count).index_add(0, ids, size)
            return torch.where(degree == 0, 1, degree)[ids]

        power = 0.5 if norm == "both" else 1
        self.value = weight
        if norm in ("both", "right"):
            self.value = self.value / degree_at(self.dst, edges.num_dst) ** power
        if norm in ("both", "left"):
            self.value = self.value / degree_at(self.src, edges.num_src) ** power

    def __matmul__(self, feat: Tensor) -> Tensor:
        messages = self.value.view(-1, *[1] * (feat.dim() - 1)) * feat[self.src]
        return feat.new_zeros((self.rows, *feat.shape[1:])).index_add(0, self.dst, messages)


def poly_aggregate(
    graph: Graph,
    feat: Tensor,
    coeffs: Tensor | Sequence[float],
    activation: Activation = None,
    *,
    norm: str = "both",
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    basis: bases.Basis = "monomial",
    channel_filter: bool = False,
) -> Tensor:
    """What `bifurdgl.poly_aggregate` computes.

    Example:
        >>> expected = poly_aggregate(graph, feat, [0.9, 0.1])
        >>> torch.testing.assert_close(bifurdgl.poly_aggregate(graph, feat, [0.9, 0.1]), expected)
    """
    matrix = Matrix(graph, feat, norm, edge_weight)
    thetas = torch.as_tensor(coeffs, dtype=feat.dtype, device=feat.device)
    axes = 2 if channel_filter else 1
    if thetas.dim() != axes:
        expected = "(order + 1, feats)" if channel_filter else "(order + 1,)"
        raise ValueError(f"coeffs must have shape {expected}, got {tuple(thetas.shape)}")
    thetas, basis = bases.native_form(thetas.movedim(0, -1), basis)
    thetas = thetas.movedim(-1, 0)
    powers = [feat]
    for k in range(1, len(thetas)):
        power = matrix @ powers[-1]
        powers.append(2 * power - powers[-2] if basis == "chebyshev" and k > 1 else power)
    # On a block, the destinations are the first of the sources.
    terms = [theta * power[: matrix.rows] for theta, power in zip(thetas, powers, strict=True)]
    out = sum(terms[1:], terms[0])
    return as_function(activation)(out if bias is None else out + bias)


def poly_stack(
    graph: Graph,
    feat: Tensor,
    weight: Tensor,
    coeffs: Tensor,
    activation: Activation = "sin",
    *,
    num_layers: int | None = None,
    norm: str = "both",
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    basis: bases.Basis = "monomial",
    keep: float = 0.0,
    step: float = 1.0,
    feature_norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    field: Tensor | None = None,
    all_layers: bool = False,
) -> Tensor:
    """What a `PolyStack` computes without dropout. With one layer, it is also a `PolyConv`.

        Z = P(A) X W + b + field
        X ← keep · X + step · φ(norm(Z))

    The layers take a parameter's entries in turn, and start again when they run out. So its length
    is the number of layers, the period, or 1. `coeffs` with three axes has a filter for each
    column. BatchNorm's running statistics have an entry for every layer, updated if `training`.

    Example:
        >>> stack = bifurdgl.nn.PolyStack(16, num_layers=4)
        >>> expected = poly_stack(graph, feat, stack.weight, stack.coeffs)
        >>> torch.testing.assert_close(stack(graph, feat), expected)
    """
    check_choice("feature_norm", feature_norm, (None, "batch", "layer"))
    if field is not None and field.dim() == feat.dim():
        field = field[None]
    states = []
    for layer in range(num_layers or max(len(weight), len(coeffs))):
        z = poly_aggregate(
            graph,
            feat @ weight[layer % len(weight)],
            coeffs[layer % len(coeffs)],
            norm=norm,
            edge_weight=edge_weight,
            bias=_entry(bias, layer),
            basis=basis,
            channel_filter=coeffs.dim() == 3,
        )
        if field is not None:
            z = z + field[layer % len(field)]
        affine = _entry(norm_weight, layer), _entry(norm_bias, layer)
        if feature_norm == "layer":
            z = functional.layer_norm(z, z.shape[-1:], *affine)
        elif feature_norm == "batch":
            running = _entry(running_mean, layer), _entry(running_var, layer)
            z = functional.batch_norm(z.flatten(0, -2), *running, *affine, training).view_as(z)
        update = step * as_function(activation)(z)
        feat = keep * feat[: len(z)] + update if keep else update
        if all_layers:
            states.append(feat)
    return torch.stack(states) if all_layers else feat


def _entry(tensor: Tensor | None, layer: int) -> Tensor | None:
    return None if tensor is None else tensor[layer % len(tensor)]
