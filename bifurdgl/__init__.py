"""Fused kernels and critical initialisation for very deep graph networks in DGL."""

from . import bases, filters, init, nn, reference, theory
from .graph import Adjacency
from .ops.aggregate import poly_aggregate
from .ops.normalize import prepare
from .optim import parameter_groups
from .runtime.replay import replay
from .runtime.workspace import release_workspaces
from .spectrum import dominant_mode, laplacian_lambda_max

__version__ = "0.2.0"

__all__ = [
    "Adjacency",
    "bases",
    "dominant_mode",
    "filters",
    "init",
    "laplacian_lambda_max",
    "nn",
    "parameter_groups",
    "poly_aggregate",
    "prepare",
    "reference",
    "release_workspaces",
    "replay",
    "theory",
]
