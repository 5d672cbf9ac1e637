"""Layers of the form φ(P(A) X W + b)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import bases
from ..activations import Activation, fused_name
from ..checks import check_choice, check_int, check_number, check_tensor
from ..graph import Graph
from ..ops.aggregate import Features, operands
from ..ops.normalize import NORMS
from ..ops.route import run_layers
from ..runtime.plan import Settings, Tensors
from ..runtime.sharding import assign_

InitialCoeffs = Tensor | Sequence[float] | None


class PolyModule(nn.Module):
    """What PolyConv and PolyStack share. The stack's parameters have one more axis, in front."""

    coeffs: Tensor

    def __init__(
        self,
        shapes: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...] | None],
        order: int,
        activation: Activation,
        norm: str,
        basis: bases.Basis,
        learn_filter: bool,
        coeffs: InitialCoeffs,
    ) -> None:
        super().__init__()
        fused_name(activation)
        check_choice("norm", norm, NORMS)
        self.order = check_int("order", order)
        self.activation, self.norm, self.basis = activation, norm, basis
        self.initial_coeffs = bases.lazy_filter(order, basis)
        if coeffs is not None:
            given = torch.as_tensor(coeffs, dtype=torch.float64, device="cpu")
            check_tensor(f"coeffs, for order {order},", given, (order + 1,))
            self.initial_coeffs = [check_number("each of coeffs", c) for c in given.tolist()]
        weight_shape, filters, bias_shape = shapes
        self.weight = nn.Parameter(torch.empty(weight_shape))
        storage = torch.empty((*filters, order + 1))
        if learn_filter:
            self.coeffs = nn.Parameter(storage)
        else:
            self.register_buffer("coeffs", storage)
        self.bias = None if bias_shape is None else nn.Parameter(torch.empty(bias_shape))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Orthogonal weights, zero bias, and the initial filter."""
        weight = self.weight
        # QR has no half-precision kernels.
        dtype = torch.promote_types(weight.dtype, torch.float32)
        drawn = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for matrix in drawn.view(-1, *weight.shape[-2:]):
            nn.init.orthogonal_(matrix)
        assign_(weight, drawn)
        assign_(self.coeffs, torch.tensor(self.initial_coeffs, dtype=torch.float64, device="cpu"))
        if self.bias is not None:
            self.bias.zero_()

    def extra_repr(self) -> str:
        return (
            f"weight={tuple(self.weight.shape)}, order={self.order}, "
            f"activation={self.activation!r}, norm={self.norm!r}, basis={self.basis!r}"
        )


class PolyConv(PolyModule):
    """φ(P(A) X W + b), with P(A) = Σₖ coeffs[k] · pₖ(A).

    Holds `weight` (in_feats, out_feats), `coeffs` (order + 1,) and optionally `bias` (out_feats,).
    It starts near the critical point: W is orthogonal, and P(A) = 0.9 + 0.1 A unless `coeffs` is
    given. `bifurdgl.poly_aggregate` describes the other arguments.

    Example:
        >>> h = PolyConv(1433, 64, order=2)(graph, feat)
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        order: int = 1,
        activation: Activation = "sin",
        *,
        bias: bool = False,
        norm: str = "both",
        basis: bases.Basis = "monomial",
        learn_filter: bool = True,
        coeffs: InitialCoeffs = None,
    ) -> None:
        shape = check_int("in_feats", in_feats, 1), check_int("out_feats", out_feats, 1)
        shapes = shape, (), shape[1:] if bias else None
        super().__init__(shapes, order, activation, norm, basis, learn_filter, coeffs)
        self.in_feats, self.out_feats = shape

    def forward(self, graph: Graph, feat: Features, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ..., in_feats), or on a block may be a pair (sources, destinations)."""
        weight = self.weight
        thetas, basis = bases.native_form(self.coeffs, self.basis)
        matrix, feat, coeffs = operands(graph, feat, weight, thetas, self.norm, edge_weight)
        tensors = Tensors(feat, weight, coeffs, self.bias)
        return run_layers(matrix, tensors, Settings(1, basis, self.activation))


class PolyStack(PolyModule):
    """`num_layers` times X ← dropout(φ(P(A) X W + b)), in one native call.

    Holds `weight` (L, feats, feats), `coeffs` (L, order + 1) and optionally `bias` (L, feats). The
    first axis is 1 where the layers share: `share_weight` covers the bias too. With `checkpoint`,
    only about √L layers' activations are kept and backward recomputes the rest. The other
    arguments are PolyConv's.

    Example:
        >>> stack = PolyStack(64, num_layers=64, order=2)
        >>> bifurdgl.init.critical_(stack, graph)
        >>> h = stack(graph, feat)
    """

    def __init__(
        self,
        feats: int,
        num_layers: int,
        order: int = 1,
        activation: Activation = "sin",
        *,
        share_filter: bool = False,
        share_weight: bool = False,
        dropout: float = 0.0,
        checkpoint: bool = False,
        bias: bool = False,
        norm: str = "both",
        basis: bases.Basis = "monomial",
        learn_filter: bool = True,
        coeffs: InitialCoeffs = None,
    ) -> None:
        feats, num_layers = check_int("feats", feats, 1), check_int("num_layers", num_layers, 1)
        weights, filters = (1 if shared else num_layers for shared in (share_weight, share_filter))
        shapes = (weights, feats, feats), (filters,), (weights, feats) if bias else None
        super().__init__(shapes, order, activation, norm, basis, learn_filter, coeffs)
        self.feats, self.num_layers, self.checkpoint = feats, num_layers, checkpoint
        self.dropout = check_number("dropout", dropout, 0, 1)

    def forward(self, graph: Graph, feat: Features, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` and the result are (N, ..., feats)."""
        weight, layers = self.weight, self.num_layers
        thetas, basis = bases.native_form(self.coeffs, self.basis)
        matrix, feat, coeffs = operands(graph, feat, weight, thetas, self.norm, edge_weight, layers)
        dropout = self.dropout if self.training else 0.0
        settings = Settings(layers, basis, self.activation, dropout, bool(self.checkpoint))
        return run_layers(matrix, Tensors(feat, weight, coeffs, self.bias), settings)

    def extra_repr(self) -> str:
        return f"num_layers={self.num_layers}, {super().extra_repr()}, dropout={self.dropout}"
