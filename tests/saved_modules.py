"""The modules and commands whose saved files tests/fixtures holds, by the public interface only."""

import numpy as np
import torch

from bifurdgl import datasets

# By the name of each saved file: a class in bifurdgl.nn, and its arguments.
MODULES = {
    "PolyConv": ("PolyConv", {"in_feats": 4, "out_feats": 3, "order": 2, "bias": True}),
    "PolyConv-fixed": ("PolyConv", {"in_feats": 4, "out_feats": 3, "learn_filter": False}),
    "PolyStack": ("PolyStack", {"feats": 4, "num_layers": 3, "order": 2, "bias": True}),
    "PolyStack-shared": (
        "PolyStack",
        {"feats": 4, "num_layers": 3, "order": 2, "basis": "bernstein"}
        | {"share_filter": True, "share_weight": True},
    ),
    **{
        f"PolyGNN-{first}": (
            "PolyGNN",
            {"in_feats": 4, "hidden_feats": 5, "num_classes": 3, "num_layers": 3}
            | {"input_layer": first, "skip": 0.3, "bias": True},
        )
        for first in ("conv", "linear", "relu")
    },
    "PolyStack-general": (
        "PolyStack",
        {"feats": 4, "num_layers": 4, "keep": 0.5, "step": 0.5, "period": 2, "bias": True}
        | {"channel_filter": True, "feature_norm": "layer"},
    ),
    "SAGEConv": ("SAGEConv", {"in_feats": 4, "out_feats": 3, "aggregator_type": "mean"}),
    "GINConv": ("GINConv", {"learn_eps": True}),
    "GraphConv": ("GraphConv", {"in_feats": 4, "out_feats": 3}),
    "SGConv": ("SGConv", {"in_feats": 4, "out_feats": 3, "k": 2}),
    "TAGConv": ("TAGConv", {"in_feats": 4, "out_feats": 3}),
    "ChebConv": ("ChebConv", {"in_feats": 4, "out_feats": 3, "k": 3}),
    "APPNPConv": ("APPNPConv", {"k": 3, "alpha": 0.2}),
    "GCN2Conv": ("GCN2Conv", {"in_feats": 4, "layer": 2}),
    "GCN2Conv-two": ("GCN2Conv", {"in_feats": 4, "layer": 2, "project_initial_features": False}),
}
# By recipe: options that between them use each way of scaling features.
RECIPES = {
    "diffusion": ["--scaling", "columns"],
    "ginibre": ["--scaling", "rows", "--direction", "stored"],
    "shallow": [],
    "relaxation": [],
    "normalised": ["--features", "d,a,b"],
}
# A regression, which is interrupted after 10 epochs and so leaves a file for --resume.
RESUMED = "train edges.csv --nodes nodes.csv --label-column a --features b,c --recipe relaxation "
RESUMED += "--layers 3 --hidden 4 --epochs 30 --no-baselines --json --quiet --save amounts.pt"
ANALYZE = ["analyze", "edges.csv", "--coeffs", "0.2", "-0.9", "0.3", "--json"]


@torch.no_grad()
def output(module, edges, feat):
    more = {"ChebConv": [[1.7]], "GCN2Conv": [feat.cos()]}.get(type(module).__name__, [])
    return module.eval()(edges, feat, *more)


def depth_table(folder):
    """Options for a small table of depths, on a stand-in for Cora that is written to `folder`."""
    dataset = datasets.load("edges.csv", nodes="nodes.csv")
    arrays = {"node_features": dataset.features, "node_labels": dataset.labels}
    np.savez(f"{folder}/cora.npz", edges=np.transpose(dataset.adjacency.nonzero()), **arrays)
    return [f"--data-dir={folder}", "--datasets=cora", "--layers=2", "--epochs=10"]
