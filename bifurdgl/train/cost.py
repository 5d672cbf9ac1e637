"""The time that an epoch takes, estimated without a clock so that choices made by it repeat."""

from __future__ import annotations

from .recipe import Recipe
from .task import Task

# Nanoseconds on one core, fitted to all recipes on eleven graphs. Only their ratios matter.
START_UP = 2e9  # which any run pays, mostly for importing torch
_STEP, _LAYER = 300_000, 90_000
_FEATURE, _FIRST_WEIGHT, _GATHERED, _PRODUCT, _STATE = 0.22, 10, 0.135, 0.04, 7


def epoch_cost(recipe: Recipe, task: Task) -> float:
    nodes, columns = task.features.shape
    steps, width = 1 if task.parts is None else len(task.parts), recipe.hidden
    first = _FEATURE * task.features.numel() + _FIRST_WEIGHT * columns * steps
    layer = _GATHERED * recipe.order * task.graph.num_edges + (_PRODUCT * width + _STATE) * nodes
    return steps * (_STEP + _LAYER * recipe.layers) + width * (first + recipe.layers * layer)
