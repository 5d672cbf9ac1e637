"""The modules that `critical_` knows, ours and DGL's, each as X ← keep · X + step · φ(P(A) X W)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..activations import Activation
from ..graph import Adjacency, Edges, Matrix
from ..nn.poly import PolyModule
from ..ops.normalize import normalized, reweighted
from ..spectrum import Spectrum
from ..theory.activation import Slopes
from ..theory.gain import Tangent

KINDS = "PolyConv, PolyStack, GraphConv, SAGEConv or GCN2Conv"


class Weight(NamedTuple):
    """A parameter that holds `share` times the layer's W, as (in, out) or as torch's (out, in)."""

    parameter: Any  # may be anything until `layer_of` has checked it
    share: float = 1.0
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of W, as (sets, in, out)."""
        *sets, rows, cols = self.parameter.shape
        return sets[0] if sets else 1, *((cols, rows) if self.is_transposed else (rows, cols))


class Layer(NamedTuple):
    module: Any
    kind: str  # "Poly", or the drop-in's name
    weights: list[Weight]
    activation: Activation
    norm: str
    coeffs: tuple[float, ...] = (0.0, 1.0)  # a drop-in's filter; a Poly module holds its own

    def tangent(self, weight: Tensor, slopes: Slopes) -> Tangent:
        if self.kind == "Poly":
            return Tangent.of(self.module, weight, slopes)
        return Tangent(weight, np.reshape(self.coeffs, (1, -1, 1)), "monomial", slopes)

    def matrix_key(self, edge_weight: Tensor | None) -> tuple[str, bool]:
        """The norm, and whether edge weights multiply the matrix only after it is normalised."""
        if edge_weight is not None and self.kind == "GCN2Conv":
            return "both", False
        return self.norm, edge_weight is not None and self.kind != "Poly"


def drop_in_kind(module: nn.Module) -> str | None:
    """Which drop-in or DGL layer this is. It goes by class name, so DGL is never imported."""
    names = {kind.__name__ for kind in type(module).__mro__}
    marks = {"GraphConv": "_norm", "SAGEConv": "_aggre_type", "GCN2Conv": "_activation"}
    return next((k for k, mark in marks.items() if k in names and hasattr(module, mark)), None)


def layer_of(module: Any) -> Layer | str:
    """The layer that `module` is, or why it cannot be set."""
    kind, layer = drop_in_kind(module), None
    if isinstance(module, PolyModule):
        layer = Layer(module, "Poly", [Weight(module.weight)], module.activation, module.norm)
    elif kind == "GraphConv":
        layer = Layer(module, kind, [Weight(module.weight)], module._activation, module._norm)
    elif kind == "GCN2Conv":
        weights = [Weight(w) for w in (module.weight1, module.weight2) if w is not None]
        layer = Layer(module, kind, weights, module._activation, "in")
    elif kind == "SAGEConv":
        if module._aggre_type not in ("mean", "gcn"):
            return (
                f"the {module._aggre_type!r} aggregator is not linear in the neighbours, so it has "
                "no threshold; use 'mean' or 'gcn', or put a LayerNorm after the layer"
            )
        if module._in_src_feats != module._in_dst_feats:
            return "its sources and destinations differ in width, so it cannot be repeated"
        layer = _sage(module)
    else:
        return f"a {type(module).__name__} is not a {KINDS}"
    if all(isinstance(w.parameter, nn.Parameter) and w.parameter.numel() for w in layer.weights):
        return layer
    return "it has no weight parameter of its own"


def _sage(module: Any) -> Layer:
    """With half of one W in each of its matrices, the mean aggregator's filter is (1 + A) / 2."""
    if module._aggre_type == "gcn":
        weights = [Weight(getattr(module.fc_neigh, "weight", None), 1.0, True)]
        return Layer(module, "SAGEConv", weights, module.activation, "looped")
    parts = module.fc_neigh, module.fc_self
    weights = [Weight(getattr(part, "weight", None), 0.5, True) for part in parts]
    return Layer(module, "SAGEConv", weights, module.activation, "right", (0.5, 0.5))


def spectrum_for(
    key: tuple[str, bool], adjacency: Adjacency, edge_weight: Tensor | None, device: torch.device
) -> Spectrum:
    """The spectrum of the matrix that layers with this `matrix_key` multiply by."""
    norm, weighs_after = key
    if norm != "looped" and not weighs_after:
        return Spectrum(adjacency, norm, edge_weight, device)
    whole = Spectrum(adjacency, "none", device=device)
    matrix = normalized(adjacency, norm, torch.float64, whole.device)
    if edge_weight is not None:
        matrix = reweighted(adjacency, matrix, _checked(edge_weight, adjacency).to(device))
    if norm != "looped":
        return Spectrum.of(matrix)
    if edge_weight is None:  # then it is the mean over the neighbours, with one more loop
        return Spectrum(_with_diagonal(whole.matrix, torch.ones_like(whole.degrees)), "right")
    return Spectrum(_with_diagonal(matrix, 1 / (whole.degrees + 1)), "none")


def _checked(edge_weight: Tensor, adjacency: Adjacency) -> Tensor:
    if edge_weight.shape not in ((adjacency.num_edges,), (adjacency.num_edges, 1)):
        raise ValueError(
            f"edge_weight must have shape ({adjacency.num_edges}), got {tuple(edge_weight.shape)}"
        )
    return edge_weight.flatten()


def _with_diagonal(matrix: Matrix, diagonal: Tensor) -> Adjacency:
    sources, targets = matrix.pattern.col, matrix.pattern.row_of_each_entry()
    nodes = torch.arange(matrix.rows, device=sources.device)
    src, dst = (torch.cat([ends.long(), nodes]) for ends in (sources, targets))
    return Adjacency(Edges(src, dst, matrix.rows, matrix.rows, torch.cat([matrix.value, diagonal])))
