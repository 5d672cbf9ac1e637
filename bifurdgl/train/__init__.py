"""Predictions for nodes: recipes, the training loop, and the files that it writes."""

from .checkpoint import Checkpoint, load_checkpoint
from .loop import Result, fit
from .parts import Part, Parts
from .predictions import write_predictions
from .racing import Race, race
from .recipe import Recipe
from .runs import RECIPES, recipe_for, run
from .splits import choose_split
from .task import Task

__all__ = [
    "RECIPES",
    "Checkpoint",
    "Part",
    "Parts",
    "Race",
    "Recipe",
    "Result",
    "Task",
    "choose_split",
    "fit",
    "load_checkpoint",
    "race",
    "recipe_for",
    "run",
    "write_predictions",
]
