"""Layers of the form φ(P(A) X W + b), and deep stacks of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import bases
from ..activations import Activation, fused_name
from ..checks import FLOAT_DTYPES, check_choice, check_int, check_number, check_tensor
from ..graph import Graph
from ..ops.aggregate import Features, operands
from ..ops.normalize import NORMS
from ..ops.route import run_layers
from ..runtime import native
from ..runtime.modes import autocast_dtype
from ..runtime.plan import Settings, Tensors
from ..runtime.sharding import assign_

InitialCoeffs = Tensor | Sequence[float] | Sequence[Sequence[float]] | None
FEATURE_NORMS = (None, "batch", "layer")
MOMENTUM = 0.1  # of the running statistics, as in torch's BatchNorm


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
        channel_filter: bool,
    ) -> None:
        super().__init__()
        fused_name(activation)
        check_choice("norm", norm, NORMS)
        self.order = check_int("order", order)
        self.activation, self.norm, self.basis = activation, norm, basis
        weight_shape, filters, bias_shape = shapes
        self.channel_filter = bool(channel_filter)
        one_filter = (order + 1, *weight_shape[-1:] * self.channel_filter)
        self.initial_coeffs: list[Any] = bases.lazy_filter(order, basis)
        if coeffs is not None:
            given = torch.as_tensor(coeffs, dtype=torch.float64, device="cpu")
            check_tensor(f"coeffs, for order {order},", given, one_filter[: max(given.dim(), 1)])
            for coefficient in given.flatten().tolist():
                check_number("each of coeffs", coefficient)
            self.initial_coeffs = given.tolist()
        self.weight = nn.Parameter(torch.empty(weight_shape))
        storage = torch.empty((*filters, *one_filter))
        if learn_filter:
            self.coeffs = nn.Parameter(storage)
        else:
            self.register_buffer("coeffs", storage)
        self.bias = None if bias_shape is None else nn.Parameter(torch.empty(bias_shape))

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
        coeffs = torch.tensor(self.initial_coeffs, dtype=torch.float64, device="cpu")
        assign_(self.coeffs, coeffs.view(self.order + 1, -1) if self.channel_filter else coeffs)
        if self.bias is not None:
            self.bias.zero_()

    def extra_repr(self) -> str:
        return (
            f"weight={tuple(self.weight.shape)}, order={self.order}, "
            f"activation={self.activation!r}, norm={self.norm!r}, basis={self.basis!r}"
            + ", channel_filter=True"
            * self.channel_filter
        )


class PolyConv(PolyModule):
    """φ(P(A) X W + b), with P(A) = Σₖ coeffs[k] · pₖ(A).

    Holds `weight` (in_feats, out_feats), `coeffs` (order + 1,) and optionally `bias` (out_feats,).
    It starts near the critical point: W is orthogonal, and P(A) = 0.9 + 0.1 A unless `coeffs` is
    given. With `channel_filter`, `coeffs` is (order + 1, out_feats), and each column of X W has a
    filter of its own. `bifurdgl.poly_aggregate` describes the other arguments.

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
        channel_filter: bool = False,
    ) -> None:
        shape = check_int("in_feats", in_feats, 1), check_int("out_feats", out_feats, 1)
        shapes = shape, (), shape[1:] if bias else None
        super().__init__(
            shapes, order, activation, norm, basis, learn_filter, coeffs, channel_filter
        )
        self.in_feats, self.out_feats = shape
        self.reset_parameters()

    def forward(self, graph: Graph, feat: Features, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ..., in_feats), or on a block may be a pair (sources, destinations)."""
        thetas, basis = bases.native_form(self.coeffs, self.basis, self.channel_filter)
        settings = Settings(1, basis, self.activation, channel_filter=self.channel_filter)
        matrix, feat, weight, coeffs = operands(
            graph, feat, self.weight, thetas, self.norm, edge_weight, settings
        )
        return run_layers(matrix, Tensors(feat, weight, coeffs, self.bias), settings)


class PolyStack(PolyModule):
    """`num_layers` general layers, in one native call. By default they are the paper's.

        Z = P(A) X W + b + field
        X ← keep · X + step · dropout(φ(feature_norm(Z)))

    Holds `weight` (L, feats, feats), `coeffs` (L, order + 1) and optionally `bias` (L, feats).

    Args:
        keep, step: keep = 1 makes a residual network, and keep = 1 − step a relaxation.
        period: the layers take turns with this many sets of parameters, in place of L sets.
        share_filter, share_weight: all layers use one set. `share_weight` covers the bias too.
        feature_norm: "batch" or "layer", as in torch, with `norm_weight` and `norm_bias`
            (L, feats). BatchNorm has `running_mean` and `running_var` for each layer.
        checkpoint: keep only about √L layers' activations, and recompute the rest in backward.
        The other arguments are PolyConv's.

    Example:
        >>> stack = PolyStack(64, num_layers=64, order=2)
        >>> bifurdgl.init.critical_(stack, graph)
        >>> h = stack(graph, feat)
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        feats: int,
        num_layers: int,
        order: int = 1,
        activation: Activation = "sin",
        *,
        keep: float = 0.0,
        step: float = 1.0,
        channel_filter: bool = False,
        period: int | None = None,
        feature_norm: str | None = None,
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
        sets = num_layers if period is None else check_int("period", period, 1)
        if sets > num_layers:
            raise ValueError(f"period must be at most num_layers, {num_layers}, got {period}")
        check_choice("feature_norm", feature_norm, FEATURE_NORMS)
        weights, filters = (1 if shared else sets for shared in (share_weight, share_filter))
        shapes = (weights, feats, feats), (filters,), (weights, feats) if bias else None
        super().__init__(
            shapes, order, activation, norm, basis, learn_filter, coeffs, channel_filter
        )
        self.feats, self.num_layers, self.checkpoint = feats, num_layers, checkpoint
        self.dropout = check_number("dropout", dropout, 0, 1)
        self.keep, self.step = check_number("keep", keep), check_number("step", step)
        self.period, self.feature_norm = period, feature_norm
        self.norm_weight, self.norm_bias = (
            nn.Parameter(torch.empty(sets, feats)) if feature_norm else None for _ in range(2)
        )
        if feature_norm == "batch":
            self.register_buffer("running_mean", torch.empty(num_layers, feats))
            self.register_buffer("running_var", torch.empty(num_layers, feats))
            self.register_buffer("num_batches_tracked", torch.empty((), dtype=torch.int64))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Resets what PolyConv does, and the norms' scales, shifts and running statistics."""
        super().reset_parameters()
        if self.norm_weight is not None and self.norm_bias is not None:
            self.norm_weight.fill_(1)
            self.norm_bias.zero_()
        if self.feature_norm == "batch":
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def forward(
        self,
        graph: Graph,
        feat: Features,
        edge_weight: Tensor | None = None,
        *,
        field: Tensor | None = None,
        all_layers: bool = False,
    ) -> Tensor:
        """`feat` and the result are (N, ..., feats).

        `field` has that shape too, or L in front of it to give each layer its own. With
        `all_layers`, the result is every layer's output, (L, N, ..., feats).
        """
        by_channel, norm = self.channel_filter, self.feature_norm or "none"
        thetas, basis = bases.native_form(self.coeffs, self.basis, by_channel)
        norm = "fixed" if norm == "batch" and not self.training else norm
        dropout = self.dropout if self.training else 0.0
        settings = Settings(
            layers=self.num_layers,
            basis=basis,
            activation=self.activation,
            dropout=dropout,
            checkpoint=bool(self.checkpoint),
            keep=float(self.keep),
            step=float(self.step),
            channel_filter=by_channel,
            feature_norm=norm,
            all_layers=bool(all_layers),
        )
        matrix, feat, weight, coeffs = operands(
            graph, feat, self.weight, thetas, self.norm, edge_weight, settings
        )
        parameters: tuple[Tensor | None, ...]
        parameters = weight, coeffs, self.bias, self.norm_weight, self.norm_bias
        if self.period is not None:
            parameters = tuple(map(self._for_each_layer, parameters))
        weight, coeffs, bias, scale, shift = parameters
        if norm == "fixed":
            assert scale is not None and shift is not None
            real = native.real_dtype(feat.dtype)
            scale = scale * (self.running_var.to(real) + native.NORM_EPSILON).rsqrt()
            shift = shift - scale * self.running_mean
        field = None if field is None else self._checked_field(field, feat)
        tensors = Tensors(
            feat, weight, coeffs, bias, field=field, norm_weight=scale, norm_bias=shift
        )
        if norm != "batch":
            return run_layers(matrix, tensors, settings)
        rows = feat.numel() // self.feats
        if rows == 1:
            raise ValueError("feat must have more than one row for BatchNorm in training, got 1")
        moments: list[Tensor] = []
        out = run_layers(matrix, tensors, settings, moments)
        self._track(moments[0], rows)
        return out

    def _for_each_layer(self, parameter: Tensor | None) -> Tensor | None:
        if parameter is None or parameter.shape[0] in (1, self.num_layers):
            return parameter
        # The layers' gradients are added up in the precision that they are computed in.
        parameter = parameter.to(native.real_dtype(parameter.dtype))
        periods = -(-self.num_layers // parameter.shape[0])
        return parameter.expand(periods, *parameter.shape).flatten(0, 1)[: self.num_layers]

    def _checked_field(self, field: Tensor, feat: Tensor) -> Tensor:
        """`field` with an axis for the layers."""
        dtypes = (feat.dtype,) if autocast_dtype(feat) is None else FLOAT_DTYPES
        check_tensor("field", field, dtypes=dtypes, device=feat.device)
        if field.dim() == feat.dim() and field.shape == feat.shape:
            return field.unsqueeze(0)
        if field.shape != (self.num_layers, *feat.shape):
            raise ValueError(
                f"field must have shape {tuple(feat.shape)} or {(self.num_layers, *feat.shape)}, "
                f"got {tuple(field.shape)}"
            )
        return field

    @torch.no_grad()
    def _track(self, moments: Tensor, rows: int) -> None:
        if rows > 0:
            mean, variance = (MOMENTUM * moments).unbind(1)
            variance = variance * rows / (rows - 1)
            # One write each, so half precision rounds once, and a failed write changes nothing.
            self.running_mean.copy_(mean.add(self.running_mean, alpha=1 - MOMENTUM))
            self.running_var.copy_(variance.add(self.running_var, alpha=1 - MOMENTUM))
        self.num_batches_tracked.add_(1)

    def extra_repr(self) -> str:
        usual = {"keep": 0, "step": 1, "period": None, "feature_norm": None}
        chosen = [f", {n}={getattr(self, n)!r}" for n in usual if getattr(self, n) != usual[n]]
        layers = f"num_layers={self.num_layers}"
        return f"{layers}, {super().extra_repr()}, dropout={self.dropout}{''.join(chosen)}"
