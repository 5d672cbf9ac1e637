"""The two recipes that train the general layer. Every number that defines them is here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..checks import check_int, check_number
from .recipe import Recipe

_DENSE_DEGREE = 32
_SHARED = Recipe(
    hidden=32,
    order=1,
    input_layer="linear",
    input_bias=True,
    channel_filter=True,
    bias=True,
    init="orthogonal",
    scaling="standard",
    lr=0.01,
    stack_lr=None,
    filter_lr=None,
    stack_scale=1.0,
    filter_scale=3.0,
    field_scale=3.0,
    weight_decay=0.0,
    stack_weight_decay=0.0,
    epochs=300,
    patience=300,
    warmup=20,
    cosine_decay=True,
    max_gradient_norm=1.0,
)


def relaxation(layers: int = 64, **changes: Any) -> Recipe:
    """Two layers, repeated in half steps, with a field that holds the state to the input.

    It suits tasks whose answer has to be worked out over many hops. It adds up a node's neighbours
    without weighing them by degree, so that it can count. Past 64 layers the steps get shorter, as
    a longer flow trains worse, and dropout rises, as more steps average its noise away.
    """
    refinement = max(1, check_int("layers", layers, 1) / 64)
    recipe = replace(
        _SHARED,
        layers=layers,
        activation="sin",
        keep=1 - 0.5 / refinement,
        step=0.5 / refinement,
        norm="none",
        unit_radius=True,
        period=2,
        field=True,
        filter_start="angle",
        gain=0.7,
        dropout=min(0.1 * refinement**0.5, 0.4),
        lr=0.015,
        stack_scale=2 / 3,
    )
    return recipe.changed(**changes)


def normalised(layers: int | None = None, *, mean_degree: float = 0, **changes: Any) -> Recipe:
    """A residual network with BatchNorm, in which every channel has its own filter.

    On a dense graph a few hops reach most nodes, and more would only blur them. On a sparse one
    the signal has far to go, so the network is deeper, and each layer hands most of it on.
    """
    recipe = replace(_SHARED, activation="relu", feature_norm="batch", gain=1.0)
    if check_number("mean_degree", mean_degree, 0) >= _DENSE_DEGREE:
        recipe = replace(recipe, layers=6, keep=1.0, filter_start="uniform", dropout=0.2)
    else:
        recipe = replace(recipe, layers=16, keep=0.4, input_dropout=0.1, dropout=0.15)
        recipe = replace(recipe, epochs=600, patience=600, cosine_decay=False)
        recipe = replace(recipe, averaging=0.99, averaging_ramp=True)
    return recipe.changed(**changes, **({} if layers is None else {"layers": layers}))
