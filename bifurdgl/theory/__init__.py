"""The paper's laws: what they predict on a graph, and what iteration measures there."""

from ..spectrum import ConvergenceError
from .activation import AssumptionError, Expansion, expand_activation
from .branch import Branch, RankOnePattern, rank_one_pattern
from .dynamics import Dynamics, Threshold, dirichlet_energy, threshold
from .gain import layer_gain
from .kernel import RankOneKernel, ResolventKernel, measure_tangent_kernel, tangent_kernel
from .orbits import (
    Orbits,
    iterate,
    iterate_matrix,
    measure_multiplier,
    measure_potential,
    measure_threshold,
)
from .profile import DepthProfile, depth_profile

__all__ = [
    "AssumptionError",
    "Branch",
    "ConvergenceError",
    "DepthProfile",
    "Dynamics",
    "Expansion",
    "Orbits",
    "RankOneKernel",
    "RankOnePattern",
    "ResolventKernel",
    "Threshold",
    "depth_profile",
    "dirichlet_energy",
    "expand_activation",
    "iterate",
    "iterate_matrix",
    "layer_gain",
    "measure_multiplier",
    "measure_potential",
    "measure_tangent_kernel",
    "measure_threshold",
    "rank_one_pattern",
    "tangent_kernel",
    "threshold",
]
