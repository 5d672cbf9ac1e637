"""Initialisation at the bifurcation point (Corollary 5.2)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..activations import Activation, fused_name
from ..checks import check_choice, check_number
from ..runtime.sharding import assign_
from ..spectrum.filter import IDENTITY
from ..theory.activation import AssumptionError, Slopes, slopes_at_rest
from ..theory.gain import Modes, Tangent
from ..theory.graphs import EdgeWeights, Graphs, joined
from .layers import KINDS, Layer, drop_in_kind, layer_of, spectrum_for
from .scales import Scales, scales_for

SCHEMES = ("orthogonal", "identity", "ginibre")


class Setting(NamedTuple):
    """How a module's weights were set. `radius` and `gain` have a value for each weight matrix.

    Example:
        >>> round(critical_(stack, graph).set["PolyStack"].gain[0], 4)
        1.0247
    """

    scheme: str
    alpha: float  # the slope that was counted, such as 1/√2 for ReLU
    radius: tuple[float, ...]  # ρ(P(A))
    gain: tuple[float, ...]  # ρ(W)
    note: str = ""  # why the layer is not at the gain that was asked for, or may not stay steady


class Report(NamedTuple):
    """What `critical_` set, and why it skipped each other module that has parameters, by name.

    Example:
        >>> report = critical_(model, graph)
        >>> list(report.set), list(report.skipped)
        (['first', 'stack'], ['head'])
    """

    set: dict[str, Setting]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for name, setting in self.set.items():
            gains = " to ".join(dict.fromkeys(f"{end(setting.gain):.4g}" for end in (min, max)))
            note = f" ({setting.note})" if setting.note else ""
            lines.append(f"set {name}: {setting.scheme}, gain {gains}{note}")
        return "\n".join(lines + [f"skipped {name}: {why}" for name, why in self.skipped.items()])


@torch.no_grad()
def critical_(
    module: nn.Module,
    graph: Graphs,
    delta: float = 0.05,
    scheme: str = "orthogonal",
    *,
    activation: Activation = None,
    edge_weight: EdgeWeights = None,
    num_nodes: int | None = None,
    generator: torch.Generator | None = None,
) -> Report:
    """Draw weights with which each graph layer in `module` scales a faint signal by √(1 + delta).

    For the paper's layer, that gain is α · ρ(W) · ρ(P(A)); `theory.layer_gain` defines it for any
    stack. This sets every PolyConv, PolyStack, GraphConv, SAGEConv and GCN2Conv, DGL's included.
    Where no scale of W gives that gain, as in a residual or normalised stack, it keeps the signal
    steady instead, and the report says how. Only weights change, and nothing does if this raises.

    Args:
        graph: one graph, or a list or a loader of graphs, with or without their labels. The gain
            is that on the graph where it is largest.
        delta: above −1. Below 0 signals die out with depth; above 0 a pattern forms.
        scheme: "orthogonal" and "identity" are exact; a weight that is not square gets orthonormal
            rows or columns under either. "ginibre" is the paper's Corollary 5.2: independent
            entries of variance (1 + delta) / (in_feats · ρ(P(A))² · α²).
        activation: what the model applies after the layers that have no activation of their own.
        edge_weight: what the layers will be called with; for several graphs, a list.

    Example:
        >>> print(critical_(stack, graph))
        set PolyStack: orthogonal, gain 1.025
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    check_choice("scheme", scheme, SCHEMES)
    fused_name(activation)
    if check_number("delta", delta) <= -1:
        raise ValueError(f"delta must be above -1, got {delta}")
    layers, skipped = _find_layers(module)
    adjacency, weights = joined(graph, edge_weight, num_nodes)

    schemes, tangents = _drawn(layers, scheme, activation, generator)
    scales: dict[str, Scales] = {}
    keys = {name: layer.matrix_key(weights) for name, layer in layers.items()}
    for key in dict.fromkeys(keys.values()):
        names = [name for name in layers if keys[name] == key]
        device = layers[names[0]].weights[0].parameter.device
        modes = Modes(spectrum_for(key, adjacency, weights, device))
        # Passing all the filters at once lets them share eigenvalue computations.
        filters = [each for name in names for each in tangents[name].filters or ()]
        filters += [IDENTITY] * any(tangents[name].slopes.is_kinked for name in names)
        radii = modes.spectrum.radii(filters)
        for name in names:
            with _naming(name):
                arguments = modes, radii, schemes[name], math.sqrt(1 + delta)
                scales[name] = scales_for(layers[name], tangents[name], *arguments)

    report, values = Report({}, skipped), dict[Tensor, Tensor]()
    for name, layer in layers.items():
        own, tangent, first = scales[name], tangents[name], layer.weights[0].parameter
        sharers = [other for other in layers if layers[other].weights[0].parameter is first]
        gain = np.exp(np.mean([np.log(scales[other].gain) for other in sharers], 0))
        values |= _values(name, layer, tangent.weight, gain)
        if own.norm_weight is not None:
            values[layer.module.norm_weight] = torch.tensor(own.norm_weight, device="cpu")
        notes = filter(None, (own.note, _activation_note(layer, tangent, own, activation)))
        sizes = tuple(own.radius.tolist()), tuple(gain.tolist())
        report.set[name] = Setting(schemes[name], own.alpha, *sizes, "; ".join(notes))
    for parameter, value in values.items():
        assign_(parameter, value)
    return report


def _find_layers(module: nn.Module) -> tuple[dict[str, Layer], dict[str, str]]:
    """The layers to set, and why each other module that has parameters is skipped, by name."""
    layers, skipped, refusals = {}, {}, []
    claimed: set[Tensor] = set()
    for path, part in module.named_modules():
        name, layer = path or type(part).__name__, layer_of(part)
        own = set(part.parameters(recurse=False))
        if isinstance(layer, Layer):
            layers[name] = layer
            claimed.update(weight.parameter for weight in layer.weights)
        elif drop_in_kind(part):
            skipped[name] = layer
            refusals.append(f"; for {name}, {layer}")
        elif own and not own & claimed:
            skipped[name] = layer
    if not layers:
        raise ValueError(
            f"module must hold a {KINDS} that can be set, "
            f"got a {type(module).__name__} without one{''.join(refusals[:1])}"
        )
    return layers, skipped


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except AssumptionError as error:
        raise AssumptionError(f"{name} cannot be made critical: {error}") from error


def _drawn(
    layers: dict[str, Layer], scheme: str, outer: Activation, generator: torch.Generator | None
) -> tuple[dict[str, str], dict[str, Tangent]]:
    """The scheme that each layer gets, and the layer with weights drawn but not yet scaled."""
    schemes, tangents = {}, {}
    slopes: dict[int, Slopes] = {}
    draws: dict[Tensor, Tensor] = {}
    for name, layer in layers.items():
        activation = outer if fused_name(layer.activation) == "none" else layer.activation
        if id(activation) not in slopes:
            with _naming(name):
                slopes[id(activation)] = slopes_at_rest(activation)
        weight = layer.weights[0]
        _, rows, cols = weight.shape
        schemes[name] = "orthogonal" if scheme == "identity" and rows != cols else scheme
        if weight.parameter not in draws:
            draws[weight.parameter] = _draw(schemes[name], weight.shape, generator)
        tangents[name] = layer.tangent(draws[weight.parameter], slopes[id(activation)])
    return schemes, tangents


def _draw(scheme: str, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
    """Matrices (count, in, out) of spectral radius 1, which for Ginibre holds only roughly."""
    _, rows, cols = shape
    if scheme == "identity":
        return torch.eye(rows, dtype=torch.float64, device="cpu").expand(shape)
    device = "cpu" if generator is None else generator.device
    normal = torch.randn(shape, generator=generator, device=device).cpu().double()
    if scheme == "ginibre":
        return normal / math.sqrt(rows)
    q, r = torch.linalg.qr(normal if rows >= cols else normal.mT)
    # QR's choice of signs is biased. Undoing it makes every orthogonal matrix equally likely.
    q = q * torch.where(r.diagonal(dim1=1, dim2=2) < 0, -1, 1).unsqueeze(1)
    return q if rows >= cols else q.mT


def _values(name: str, layer: Layer, drawn: Tensor, gain: np.ndarray) -> dict[Tensor, Tensor]:
    scaled, values = drawn * torch.from_numpy(gain).view(-1, 1, 1), {}
    for parameter, share, is_transposed in layer.weights:
        value = (share * (scaled.mT if is_transposed else scaled)).to(parameter.dtype)
        if not (value.isfinite().all() and value.flatten(1).any(1).all()):
            raise ValueError(
                f"{name} needs a gain of {gain.max():.3g}, which {parameter.dtype} cannot hold"
            )
        values[parameter] = value.reshape(parameter.shape)
    return values


def _activation_note(layer: Layer, tangent: Tangent, scales: Scales, outer: Activation) -> str:
    if scales.note:
        return ""
    if layer.kind != "Poly" and outer is None and fused_name(layer.activation) == "none":
        return "counted as linear; if the model applies an activation after it, pass activation="
    if tangent.slopes.steepens:
        return (
            "its activation is steeper away from zero, so a signal that is not faint grows; "
            "use ReLU, sine or tanh, or a normalisation"
        )
    return ""
