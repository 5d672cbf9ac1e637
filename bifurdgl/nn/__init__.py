"""Modules, called as DGL's are: `module(graph, feat)`. Any other name is `dgl.nn`'s own."""

import importlib
from typing import Any

from .appnpconv import APPNPConv
from .chebconv import ChebConv
from .gcn2conv import GCN2Conv
from .ginconv import GINConv
from .graphconv import GraphConv
from .poly import PolyConv, PolyStack
from .polygnn import PolyGNN
from .sageconv import SAGEConv
from .sgconv import SGConv
from .tagconv import TAGConv

__all__ = [
    "APPNPConv",
    "ChebConv",
    "GCN2Conv",
    "GINConv",
    "GraphConv",
    "PolyConv",
    "PolyGNN",
    "PolyStack",
    "SAGEConv",
    "SGConv",
    "TAGConv",
]


def __getattr__(name: str) -> Any:
    missing = f"module {__name__!r} has no attribute {name!r}"
    if name.startswith("_"):  # tools probe for these, which must not import DGL
        raise AttributeError(missing)
    try:
        theirs = importlib.import_module("dgl.nn")
    except ImportError as error:
        raise AttributeError(
            f"{missing}, and DGL, which may, cannot be imported: {error}"
        ) from error
    if not hasattr(theirs, name):
        raise AttributeError(f"{missing}, and neither has dgl.nn")
    return getattr(theirs, name)
