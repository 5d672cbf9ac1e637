"""A model's exact outputs for the whole graph."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from ..graph import Adjacency
from ..nn.polygnn import Features, PolyGNN
from ..runtime.workspace import release_workspaces
from . import memory
from .scaling import ScaledFeatures


@torch.no_grad()
def whole_graph_logits(model: nn.Module, graph: Adjacency, features: Features) -> Tensor:
    """A PolyGNN reads `ScaledFeatures` in blocks, and moves to the CPU if a GPU is too small."""
    device = next(model.parameters()).device
    if not isinstance(features, ScaledFeatures):
        return model.eval()(graph, features)
    if not isinstance(model, PolyGNN):
        features = features.rows(slice(None), device)
    elif device.type == "cuda":
        needed = memory.inference_bytes(graph.num_dst, graph.num_edges, model.head.in_features)
        if needed > memory.free_bytes(device):
            model = copy.deepcopy(model).cpu()
    logits = model.eval()(graph, features).to(device)
    release_workspaces()  # Steps on parts have no use for buffers of the whole graph's size.
    return logits
