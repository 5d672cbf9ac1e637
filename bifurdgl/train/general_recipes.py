"""The two recipes that train the general layer. Every number that defines them is here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..checks import check_int
from .recipe import Recipe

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
    warmup=20,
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
        epochs=300,
        patience=300,
        cosine_decay=True,
    )
    return recipe.changed(**changes)


def normalised(layers: int = 12, **changes: Any) -> Recipe:
    """A leaky residual network with BatchNorm, in which every channel has its own filter.

    The leak and the filters, which start at A, let the signal travel one hop in every layer.
    """
    recipe = replace(
        _SHARED,
        layers=layers,
        activation="relu",
        keep=0.5,
        step=1.0,
        feature_norm="batch",
        gain=1.0,
        input_dropout=0.1,
        dropout=0.2,
        averaging=0.98,
        averaging_ramp=True,
        epochs=400,
        patience=400,
    )
    return recipe.changed(**changes)
