"""Initialisation at the bifurcation point (Corollary 5.2)."""

import math
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .activations import Activation
from .checks import check_choice, check_number, check_tensor
from .graph import Graph, adjacency_of
from .nn.poly import PolyModule
from .ops.normalize import reweighted
from .runtime.sharding import assign_, whole
from .spectrum import Filter, Spectrum
from .theory.activation import AssumptionError, expand_activation, slope_at_rest

SCHEMES = ("orthogonal", "identity", "ginibre")


class Setting(NamedTuple):
    """How a module's weights were set. `radius` and `gain` have one value for each matrix."""

    scheme: str
    alpha: float
    radius: tuple[float, ...]  # ρ(P(A))
    gain: tuple[float, ...]  # ρ(W)


class Report(NamedTuple):
    """By module name: what `critical_` set, and why it left the other modules with parameters."""

    set: dict[str, Setting]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for name, setting in self.set.items():
            gains = " to ".join(dict.fromkeys(f"{end(setting.gain):.4g}" for end in (min, max)))
            lines.append(f"set {name}: {setting.scheme}, gain {gains}")
        return "\n".join(lines + [f"skipped {name}: {why}" for name, why in self.skipped.items()])


class _Layer(NamedTuple):
    weight: Tensor
    filters: list[Filter]
    activation: Activation
    norm: str
    counts_degrees: bool  # GraphConv's degrees ignore edge weights


def _is_graph_conv(module: nn.Module) -> bool:
    """Whether this is a GraphConv, DGL's or ours. By name, so that DGL is never imported."""
    return hasattr(module, "_norm") and any(c.__name__ == "GraphConv" for c in type(module).__mro__)


def _layer(module: Any) -> _Layer | str:
    """The layer that `module` is, or why it cannot be set."""
    if not (isinstance(module, PolyModule) or _is_graph_conv(module)):
        return f"a {type(module).__name__} is not a PolyConv, PolyStack or GraphConv"
    if not isinstance(module.weight, nn.Parameter) or not module.weight.numel():
        return "it has no weight parameter of its own"
    if not isinstance(module, PolyModule):
        return _Layer(module.weight, [Filter((0.0, 1.0))], module._activation, module._norm, True)
    rows = [tuple(row) for row in torch.atleast_2d(whole(module.coeffs)).tolist()]
    filters = {row: Filter.of(row, module.basis) for row in set(rows)}
    ordered = [filters[row] for row in rows]
    return _Layer(module.weight, ordered, module.activation, module.norm, False)


def _radii(
    layers: list[_Layer], graph: Graph, edge_weight: Tensor | None, num_nodes: int | None
) -> list[list[float]]:
    """ρ(P(A)) for each layer's filters, each distinct one solved once."""
    adjacency, device = adjacency_of(graph, num_nodes), layers[0].weight.device
    keys = [(layer.norm, layer.counts_degrees and edge_weight is not None) for layer in layers]
    wanted: dict[tuple[str, bool], list[Filter]] = {}
    for key, layer in zip(keys, layers, strict=True):
        wanted.setdefault(key, []).extend(layer.filters)
    solved = {}
    for (norm, counts_degrees), filters in wanted.items():
        if counts_degrees and edge_weight is not None:
            # GraphConv multiplies its normalised matrix by the weights afterwards.
            check_tensor("edge_weight", edge_weight)
            matrix = Spectrum(adjacency, norm, device=device).matrix
            spectrum = Spectrum.of(reweighted(adjacency, matrix, edge_weight.to(device)))
        else:
            spectrum = Spectrum(adjacency, norm, edge_weight, device)
        solved[norm, counts_degrees] = spectrum.radii(filters)
    return [
        [solved[key][f] for f in layer.filters] for key, layer in zip(keys, layers, strict=True)
    ]


def _draw(scheme: str, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    """(count, in, out) matrices of spectral radius, or for Ginibre of expected radius, 1."""
    _, rows, cols = shape
    if scheme == "identity":
        return torch.eye(rows, dtype=torch.float64, device="cpu").expand(shape)
    device = "cpu" if generator is None else generator.device
    normal = torch.randn(shape, generator=generator, device=device).cpu().double()
    if scheme == "ginibre":
        return normal / math.sqrt(rows)
    q, r = torch.linalg.qr(normal if rows >= cols else normal.mT)
    q = q * torch.where(r.diagonal(dim1=1, dim2=2) < 0, -1, 1).unsqueeze(1)  # uniform, not QR's own
    return q if rows >= cols else q.mT


@torch.no_grad()
def critical_(
    module: nn.Module,
    graph: Graph,
    delta: float = 0.05,
    scheme: str = "orthogonal",
    *,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    generator: torch.Generator | None = None,
) -> Report:
    """Put every PolyConv, PolyStack and GraphConv in `module` at α · ρ(W) · ρ(P(A)) = √(1 + delta).

    Only weights change, and nothing does if this raises. A weight that several layers share is set
    for the geometric mean of their α · ρ(P(A)).

    Args:
        delta: above −1. Below 0 signals die out with depth; above 0 a pattern forms.
        scheme: "orthogonal" and "identity" are exact; a weight that is not square gets orthonormal
            rows or columns under either. "ginibre" is the paper's Corollary 5.2: independent
            entries of variance (1 + delta) / (in_feats · ρ(P(A))² · α²).
        edge_weight: what the layers will be called with.

    Example:
        >>> print(critical_(model, graph))
        set stack: orthogonal, gain 1.025
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    check_choice("scheme", scheme, SCHEMES)
    if check_number("delta", delta) <= -1:
        raise ValueError(f"delta must be above -1, got {delta}")
    report, layers = Report({}, {}), {}
    for path, part in module.named_modules():
        name, layer = path or type(part).__name__, _layer(part)
        if isinstance(layer, _Layer):
            layers[name] = layer
        elif _is_graph_conv(part) or list(part.parameters(recurse=False)):
            report.skipped[name] = layer
    if not layers:
        raise ValueError(
            "module must hold a PolyConv, PolyStack or GraphConv with a weight, "
            f"got a {type(module).__name__} without one"
        )

    radii = dict(
        zip(layers, _radii([*layers.values()], graph, edge_weight, num_nodes), strict=True)
    )
    alphas: dict[int, float] = {}
    users: dict[Tensor, list[str]] = {}
    for name, layer in layers.items():
        if not all(radii[name]):
            raise AssumptionError(
                f"{name} cannot be made critical: P(A) is zero on this graph, or has only zero "
                f"eigenvalues, for coeffs {layer.filters[radii[name].index(0)].coeffs}; "
                "add self-loops or a constant term"
            )
        if id(layer.activation) not in alphas:
            try:
                alphas[id(layer.activation)] = slope_at_rest(expand_activation(layer.activation))
            except AssumptionError as error:
                raise AssumptionError(f"{name} cannot be made critical: {error}") from error
        users.setdefault(layer.weight, []).append(name)

    values = {}
    for weight, names in users.items():
        count, (rows, cols) = math.prod(weight.shape[:-2]), weight.shape[-2:]
        slopes = {name: alphas[id(layers[name].activation)] for name in names}
        # The radii of the filters that each of the weight's matrices meets.
        met = {
            name: [radii[name][i % len(radii[name]) :: count] for i in range(count)]
            for name in names
        }
        gain = tuple(
            math.sqrt(1 + delta)
            / statistics.geometric_mean(abs(slopes[n]) * r for n in names for r in met[n][i])
            for i in range(count)
        )
        used = "orthogonal" if scheme == "identity" and rows != cols else scheme
        drawn = _draw(used, (count, rows, cols), generator)
        values[weight] = (drawn * drawn.new_tensor(gain).view(-1, 1, 1)).to(weight.dtype)
        if not (values[weight].isfinite().all() and values[weight].flatten(1).any(1).all()):
            raise ValueError(
                f"{names[0]} needs a gain of {max(gain):.3g}, which {weight.dtype} cannot hold"
            )
        for name in names:
            radius = tuple(map(statistics.geometric_mean, met[name]))
            report.set[name] = Setting(used, slopes[name], radius, gain)
    for weight, value in values.items():
        assign_(weight, value.reshape(weight.shape))
    return report
