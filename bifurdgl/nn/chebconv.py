"""The drop-in for DGL's ChebConv."""

import sys
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..activations import Activation
from ..checks import check_number
from ..graph import Adjacency, Graph, Matrix, is_dgl_graph
from ..ops.aggregate import graph_for
from ..ops.hop import edge_dot
from ..ops.terms import Terms
from ..runtime.modes import as_literal, can_read, constant, is_compiling
from ..runtime.private import version_of
from .dropin import as_count, as_floating, fusable_weight, spared, square_matrix, widened
from .filter_bank import through_linear

LambdaMax = Tensor | Sequence[float] | float | None


class ChebConv(nn.Module):
    """φ(Σⱼ Tⱼ(L̃) X Wⱼ + b) for j < k, with L̃ = (2 / λ)(I − S) − I, S = Din^-½ · adjacency · Din^-½.

    `linear.weight`, (out, k · in), holds the Wⱼ side by side. φ is ReLU unless given.

    Example:
        >>> conv = ChebConv(16, 8, k=3)
        >>> h = conv(graph, feat, lambda_max=2.0)  # (N, 16) to (N, 8)
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        k: int,
        activation: Activation = nn.functional.relu,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self._in_feats, self._out_feats, self._k = in_feats, out_feats, as_count("k", k, 1)
        self.activation = activation
        self.linear = nn.Linear(self._k * in_feats, out_feats, bias)

    def forward(self, graph: Graph, feat: Tensor, lambda_max: LambdaMax = None) -> Tensor:
        """`feat` is (N, ..., in). `lambda_max` is one λ > 0, or one for each graph of a batch."""
        feat, linear = as_floating(feat, self), self.linear
        weight = fusable_weight(linear)
        feat = widened(feat, lambda_max, weight)
        adjacency = graph_for(graph, feat, weight, self._k)
        matrix = square_matrix(adjacency, feat, None)
        lambdas = _checked_lambda(lambda_max, adjacency, feat.shape[-1])
        feat = spared(feat, lambdas) if isinstance(lambdas, Tensor) else feat
        matrix, scale, shift = _scaled_laplacian(graph, matrix, lambdas, feat.dim())
        terms = Terms(self._k - 1, 0, "chebyshev", scale, shift)
        return through_linear(matrix, terms, feat, linear, weight, self.activation or None)


def _checked_lambda(
    given: LambdaMax, adjacency: Adjacency, width: int
) -> Tensor | tuple[float, ...]:
    if given is None:
        if not is_compiling():
            category = getattr(sys.modules.get("dgl.base"), "DGLWarning", UserWarning)
            warnings.warn("lambda_max is not provided, so 2 is used", category, stacklevel=2)
        return (2.0,)
    if not isinstance(given, Tensor):
        listed = given.tolist() if hasattr(given, "tolist") else given
        values = listed if isinstance(listed, list | tuple) else [listed]
        # DGL also takes a list of one-item lists.
        values = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]
        return tuple([_in_single_precision(_positive(value)) for value in values])
    if given.shape[1:] not in ((), (1,), (width,)):
        raise ValueError(
            f"lambda_max must have shape (B), (B, 1) or (B, {width}), got {tuple(given.shape)}"
        )
    if can_read(given):
        # Reading a GPU tensor waits for the device, so an unchanged one is checked only once.
        known, version = adjacency.cache.get("lambda_max", (lambda: None, None))
        if given.is_cpu or known() is not given or version != version_of(given):
            for value in given.detach().flatten().cpu().double().numpy():
                _positive(value)
            adjacency.cache["lambda_max"] = weakref.ref(given), version_of(given)
    return given if given.dim() == 2 else given.reshape(-1, 1)


def _positive(value: object) -> float:
    number = check_number("lambda_max", float(value) if isinstance(value, Tensor) else value)
    if number <= 0:
        raise ValueError(f"lambda_max must be positive, got {number}")
    return number


def _in_single_precision(value: float) -> float:
    """Rounds to float32 as DGL does, by Veltkamp's split, which torch.compile can trace."""
    spread = value * (2**29 + 1)
    return spread - (spread - value)


def _scaled_laplacian(
    graph: Graph, matrix: Matrix, lambdas: Tensor | tuple[float, ...], axes: int
) -> tuple[Matrix, Tensor | float, Tensor | float]:
    """L̃ = −r S + (r − 1) I, where r = 2 / λ, as a matrix, its scale and the shift."""
    count, value = len(lambdas), matrix.value
    if count != 1:
        graphs = graph.batch_size if is_dgl_graph(graph) else 1
        if count != graphs:
            raise ValueError(
                f"lambda_max must have one value, or one for each of the {graphs} graphs in a DGL "
                f"batch, got {count}"
            )
    if isinstance(lambdas, tuple):
        if min(lambdas) == max(lambdas):
            ratio = 2 / lambdas[0]
            return matrix, -ratio, ratio - 1
        lambdas = constant(lambdas, value.dtype, value.device).unsqueeze(1)
    ratios = 2 / lambdas.to(value)
    if count == 1:
        ratios = ratios.expand(matrix.rows, -1)
    else:
        sizes = as_literal(graph.batch_num_nodes()).to(value.device)
        ratios = ratios.repeat_interleave(sizes, 0, output_size=matrix.rows)
    by_node = ratios[(slice(None), *[None] * (axes - 2))]
    if ratios.shape[1] != 1:
        return matrix, -by_node, by_node - 1
    value = value * edge_dot(matrix.pattern, ratios, torch.ones_like(ratios))
    return Matrix(matrix.pattern, value), -1.0, by_node - 1
