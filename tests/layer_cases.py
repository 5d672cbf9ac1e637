"""The eight drop-ins and the general layer in their main forms, and a graph to call them on."""

import torch
from samples import awkward_edges

NODES = 23
# name, constructor arguments; the input is `width(...)` wide. Both orders of product and hop occur.
CASES = [
    ("GraphConv", {"in_feats": 12, "out_feats": 4, "activation": torch.tanh}),
    ("GraphConv", {"in_feats": 4, "out_feats": 9, "norm": "right"}),
    ("SGConv", {"in_feats": 12, "out_feats": 4, "k": 2}),
    ("SGConv", {"in_feats": 4, "out_feats": 9, "k": 3}),
    ("TAGConv", {"in_feats": 12, "out_feats": 4, "k": 3, "activation": torch.sin}),
    ("TAGConv", {"in_feats": 4, "out_feats": 9}),
    ("ChebConv", {"in_feats": 12, "out_feats": 4, "k": 4, "activation": torch.tanh}),
    ("ChebConv", {"in_feats": 4, "out_feats": 9, "k": 4, "activation": None}),
    ("APPNPConv", {"k": 3, "alpha": 0.2}),
    ("GCN2Conv", {"in_feats": 5, "layer": 2}),
    ("GCN2Conv", {"in_feats": 5, "layer": 1, "project_initial_features": False}),
]
# Those of the layers that need one node set.
SQUARE = slice(2, len(CASES))
CASES += [
    ("SAGEConv", {"in_feats": 12, "out_feats": 4, "aggregator_type": "mean"}),
    (
        "SAGEConv",
        {"in_feats": 4, "out_feats": 9, "aggregator_type": "mean", "activation": torch.tanh},
    ),
    ("SAGEConv", {"in_feats": 12, "out_feats": 4, "aggregator_type": "gcn", "norm": torch.sin}),
    ("SAGEConv", {"in_feats": 4, "out_feats": 9, "aggregator_type": "gcn"}),
    ("GINConv", {"init_eps": 0.25, "learn_eps": True}),
    ("GINConv", {"aggregator_type": "mean", "apply_func": torch.sin, "init_eps": 0.5}),
]
IDS = [f"{name}{i}" for i, (name, _) in enumerate(CASES)]
# PolyStack's options for a relaxation.
RELAXATION = {"keep": 0.5, "step": 0.5, "period": 2, "channel_filter": True, "dropout": 0.3}


def width(options):
    return options.get("in_feats", 5)


def looped_edges(nodes=NODES, seed=0):
    """Directed, with unequal degrees, and a loop on every node."""
    loops = torch.arange(nodes).expand(2, -1)
    return torch.cat([awkward_edges(nodes, 3 * nodes, nodes // 2, seed), loops], 1)


def as_dgl(dgl, edge_index, nodes=NODES):
    return dgl.graph(tuple(edge_index.clone()), num_nodes=nodes)


def arguments(layer, graph, feat, edge_weight=None):
    """What to call any of the layers with, ours or DGL's."""
    name = type(layer).__name__
    if name == "ChebConv":
        return graph, feat, [1.7]
    if name == "GCN2Conv":
        return graph, feat, feat.cos(), edge_weight
    return (graph, feat, None, edge_weight) if name == "GraphConv" else (graph, feat, edge_weight)


def run(layer, graph, feat, edge_weight=None, **parameters):
    given = arguments(layer, graph, feat, edge_weight)
    return torch.func.functional_call(layer, parameters, given) if parameters else layer(*given)
