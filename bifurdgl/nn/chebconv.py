"""The drop-in for DGL's ChebConv."""

import sys
import warnings
import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..activations import Activation
from ..checks import check_int, check_number
from ..graph import Adjacency, Graph, Matrix, is_dgl_graph
from ..ops.hop import Addend, edge_dot, hop
from ..ops.polynomial import Operator
from ..runtime.modes import (
    as_literal,
    can_read,
    constant,
    is_compiling,
    needs_grad,
)
from ..runtime.private import version_of
from .dropin import as_floating, square_matrix
from .filter_bank import FilterBank

LambdaMax = Tensor | Sequence[float] | float | None


class ChebConv(nn.Module):
    """φ(Σⱼ Tⱼ(L̃) X Wⱼ + b) for j < k, with L̃ = (2 / λ)(I − S) − I, S = Din^-½ · adjacency · Din^-½.

    `linear.weight`, (out, k · in), holds the Wⱼ side by side. φ is ReLU unless given.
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
        self._in_feats, self._out_feats, self._k = in_feats, out_feats, check_int("k", k, 1)
        self.activation = activation
        self.linear = nn.Linear(self._k * in_feats, out_feats, bias)

    def forward(self, graph: Graph, feat: Tensor, lambda_max: LambdaMax = None) -> Tensor:
        """`feat` is (N, ..., in). `lambda_max` is one λ > 0, or one for each graph of a batch."""
        feat, bank = as_floating(feat, self), FilterBank(self.linear, self._k - 1, "chebyshev")
        adjacency = bank.adjacency(graph, feat)
        matrix = square_matrix(adjacency, feat, None)
        lambdas = _checked_lambda(lambda_max, adjacency)
        if isinstance(lambdas, Tensor) and needs_grad(lambdas):
            feat = feat.clone()  # backward reads it, and its owner may go on to write to it
        operator = _scaled_laplacian(graph, matrix, lambdas)
        return bank.apply(matrix, operator, feat, self.activation or None)


def _checked_lambda(given: LambdaMax, adjacency: Adjacency) -> Tensor | tuple[float, ...]:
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
    if given.shape[1:] not in ((), (1,)):
        raise ValueError(f"lambda_max must have shape (B) or (B, 1), got {tuple(given.shape)}")
    if can_read(given):
        # Looking again at a tensor that has not changed would wait for its device.
        known, version = adjacency.cache.get("lambda_max", (lambda: None, None))
        if given.is_cpu or known() is not given or version != version_of(given):
            for value in given.detach().flatten().cpu().double().numpy():
                _positive(value)
            adjacency.cache["lambda_max"] = weakref.ref(given), version_of(given)
    return given.flatten()


def _positive(value: object) -> float:
    number = check_number("lambda_max", float(value) if isinstance(value, Tensor) else value)
    if number <= 0:
        raise ValueError(f"lambda_max must be positive, got {number}")
    return number


def _in_single_precision(value: float) -> float:
    """Rounds as DGL does. Veltkamp's split is plain arithmetic, which torch.compile can follow."""
    spread = value * (2**29 + 1)
    return spread - (spread - value)


def _scaled_laplacian(
    graph: Graph, matrix: Matrix, lambdas: Tensor | tuple[float, ...]
) -> Operator:
    """L̃ = (r − 1) I − r S, where r = 2 / λ."""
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
            return partial(_shifted_hop, matrix, -ratio, ratio - 1)
        lambdas = constant(lambdas, value.dtype, value.device)
    ratios = 2 / lambdas.to(value).unsqueeze(1)
    if count == 1:
        ratios = ratios.expand(matrix.rows, 1)
    else:
        sizes = as_literal(graph.batch_num_nodes()).to(value.device)
        ratios = ratios.repeat_interleave(sizes, 0, output_size=matrix.rows)
    value = value * edge_dot(matrix.pattern, ratios, torch.ones_like(ratios))
    return partial(_shifted_hop, Matrix(matrix.pattern, value), -1, ratios - 1)


def _shifted_hop(
    matrix: Matrix,
    factor: float,
    diagonal: Tensor | float,
    source: Tensor,
    scale: float,
    *addends: Addend,
) -> Tensor:
    """A hop with factor · A + diag(diagonal)."""
    if isinstance(diagonal, Tensor):
        addends = (*addends, ((diagonal * source).to(source.dtype), scale))
    elif diagonal:
        addends = (*addends, (source, scale * diagonal))
    if len(addends) == 3:
        (first, first_scale), (second, second_scale), own = addends
        addends = (first.add(second, alpha=second_scale / first_scale), first_scale), own
    return hop(matrix, source, float(factor * scale), *addends)
