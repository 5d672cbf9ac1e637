"""Is a model oversmoothing? Its signal and its gradient, layer by layer, and what to do."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..graph import Adjacency, adjacency_of
from ..ops.aggregate import poly_aggregate
from ..spectrum.filter import random_like
from .dynamics import dirichlet_energy
from .signals import Signal, leaves, recording

_TABLE_ROWS = 9
_REMEDIES = {
    "dying": (
        "Call bifurdgl.init.critical_(model, graph), with a larger delta if you already do, "
        "or hold the signal with a residual connection or a field."
    ),
    "collapsed": (
        "Let each layer smooth less, with a filter such as (0.9, 0.1) or one that does not peak "
        "at the smoothest mode. Or feed the input to every layer as a field, or use fewer layers."
    ),
    "chaotic": (
        "Make the weights smaller: call bifurdgl.init.critical_(model, graph) with a small delta, "
        "and lower the graph layers' learning rate. A deep normalised stack needs a residual path."
    ),
    "healthy": "Nothing needs to change.",
}


class DepthProfile(NamedTuple):
    """One entry for the signal X after each graph layer, in the order that they ran.

    Example:
        >>> profile = depth_profile(stack, graph, feat)
        >>> print(profile)  # a table, the verdict and a remedy
        >>> profile.plot("profile.png")
    """

    names: list[str]
    energy: list[float]  # tr(XᵀLX); NaN on a block or a bipartite graph
    signal_norm: list[float]  # ‖X‖
    gradient_norm: list[float]  # ‖∂loss/∂X‖
    # The energy over ‖X‖², which is 0 for the smoothest mode and about 1 for noise. That mode is
    # √degree for some layers and constant for others, so this is the smaller of the two results.
    roughness: list[float]
    is_held: bool  # a field or a residual path feeds the layers too

    @property
    def verdict(self) -> str:
        """One of "dying", "collapsed" (onto the smoothest mode), "chaotic" and "healthy"."""
        return self._diagnosis()[0]

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.verdict]

    def _diagnosis(self) -> tuple[str, str]:
        signal, gradient = np.array(self.signal_norm), np.array(self.gradient_norm)
        if not np.isfinite(signal).all():
            return "chaotic", f"the signal overflows at {self.names[np.isfinite(signal).argmin()]}"
        if not signal[-1]:
            return "dying", f"the signal is zero from {self.names[signal.argmin()]} on"
        with np.errstate(all="ignore"):
            growth, late_growth = signal[-1] / signal[[0, (len(signal) - 1) // 2]]
            # How much of a small change to the first signal reaches the last one.
            reach = gradient[0] / gradient[-1] if gradient[-1] else math.nan
        if growth > 1e3:
            return "chaotic", f"the signal grows {growth:.3g} times over"
        if reach > 10 * max(growth, 1) or not np.isfinite(gradient).all():
            return "chaotic", f"a small change to the first signal grows {reach:.3g} times over"
        # A signal that has only lost its rough modes has stopped falling by the later layers.
        if growth < 0.02 and late_growth < 0.25:
            return "dying", f"the signal falls to {growth:.2g} of its size, and is still falling"
        first, last = self.roughness[0], self.roughness[-1]
        if last < 0.01 and last < first / 10:
            return "collapsed", (
                f"the roughness falls from {first:.2g} to {last:.2g}, "
                "so little is left but the smoothest mode"
            )
        if reach < 1e-4 and not self.is_held:
            return "dying", f"only {reach:.2g} of a change to the first signal reaches the last"
        return "healthy", "the signal and the gradient last through the layers"

    def __str__(self) -> str:
        count, width = len(self.names), max(map(len, [*self.names, "layer"]))
        columns = {"signal": self.signal_norm, "energy": self.energy}
        columns |= {"roughness": self.roughness, "gradient": self.gradient_norm}
        lines = ["layer".ljust(width) + "".join(f"{title:>11}" for title in columns)]
        for row in np.linspace(0, count - 1, min(count, _TABLE_ROWS)).round().astype(int):
            cells = "".join(f"{values[row]:>11.3g}" for values in columns.values())
            lines.append(self.names[row].ljust(width) + cells)
        verdict, reason = self._diagnosis()
        return "\n".join([*lines, f"verdict: {verdict}, as {reason}", f"remedy: {self.remedy}"])

    def plot(self, path: str | os.PathLike[str] | None = None, *, axis: Any = None) -> Any:
        """Draws on `axis`, or on a new Matplotlib figure, which it returns and saves at `path`."""
        from matplotlib.figure import Figure

        axis = Figure(layout="constrained").subplots() if axis is None else axis
        curves = {"signal norm": self.signal_norm, "gradient norm": self.gradient_norm}
        for name, values in (curves | {"roughness": self.roughness}).items():
            shown = [value if 0 < value < math.inf else math.nan for value in values]
            axis.plot(range(1, len(shown) + 1), shown, ".-", markersize=3, label=name)
        axis.set(xlabel="layer", yscale="log", title=f"Depth profile: {self.verdict}")
        axis.legend()
        if path is not None:
            axis.figure.savefig(path)
        return axis.figure


def depth_profile(
    model: nn.Module,
    *inputs: Any,
    loss: Callable[[Any], Tensor] | None = None,
    layer_types: type | tuple[type, ...] = (),
    **keywords: Any,
) -> DepthProfile:
    """The signal and its gradient after each graph layer of `model(*inputs, **keywords)`.

    Where the model adds a layer's output to a residual path, that sum is the signal. The model runs
    once in evaluation mode, and is left as it was, gradients included.

    Args:
        loss: maps the model's output to a scalar. By default it is the projection of the first
            tensor there on a fixed, random unit direction.
        layer_types: the classes of your own graph layers. Those inside a PolyStack, and all
            modules whose class is named "…Conv", always count.

    Example:
        >>> print(depth_profile(model, graph, feat))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not all(isinstance(kind, type) for kind in leaves(layer_types)):
        raise TypeError(f"layer_types must be a class or a tuple of them, got {layer_types!r}")
    kinds = tuple(leaves(layer_types))
    with recording(model, (inputs, keywords), kinds) as recorder, torch.enable_grad():
        with recorder:
            output = model(*inputs, **keywords)
        if not (signals := recorder.finish(output)):
            raise ValueError(
                "model must call a PolyStack, a layer named like GraphConv or one of layer_types, "
                f"got a {type(model).__name__} that calls none"
            )
        total = _projection(output) if loss is None else loss(output)
        torch.autograd.grad(total, recorder.outputs, allow_unused=True)

    adjacencies: dict[int, Adjacency] = {}
    energy, roughness = zip(*(_smoothness(signal, adjacencies) for signal in signals), strict=True)
    return DepthProfile(
        [signal.name for signal in signals],
        list(energy),
        [float(signal.value.double().norm()) for signal in signals],
        [signal.gradient_norm for signal in signals],
        list(roughness),
        any(signal.is_held for signal in signals),
    )


def _projection(output: Any) -> Tensor:
    for tensor in leaves(output):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            probe = random_like(tensor.shape, tensor.device)
            return (tensor * probe).sum() / probe.norm()
    raise ValueError(
        "model must return a tensor that depends on its graph layers, "
        f"got a {type(output).__name__} without one; pass loss="
    )


@torch.no_grad()
def _smoothness(signal: Signal, adjacencies: dict[int, Adjacency]) -> tuple[float, float]:
    """The signal's energy and roughness, on the graph that its layer was called with."""
    value, graph, weights = signal.value.double().flatten(1), signal.graph, signal.edge_weight
    if graph is None or len(getattr(graph, "canonical_etypes", "1")) > 1:
        return math.nan, math.nan
    if id(graph) not in adjacencies:
        adjacencies[id(graph)] = adjacency_of(graph, len(value))
    adjacency = adjacencies[id(graph)]
    if adjacency.kind != "graph" or adjacency.num_dst != len(value):
        return math.nan, math.nan
    if not (isinstance(weights, Tensor) and weights.numel() == adjacency.num_edges):
        weights = None
    degrees = poly_aggregate(
        adjacency, torch.ones_like(value[:, :1]), (0, 1), norm="none", edge_weight=weights
    )
    forms = value, value * degrees.abs().sqrt()
    energies = torch.stack([dirichlet_energy(adjacency, x, weights).sum() for x in forms])
    sizes = torch.stack([x.square().sum() for x in forms])
    return float(energies[0]), float((energies / sizes).min())
