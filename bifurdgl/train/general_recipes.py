"""The two recipes that train the general layer. Every number that defines them is here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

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
    epochs=300,
    patience=300,
    warmup=20,
    cosine_decay=True,
    max_gradient_norm=1.0,
)


def relaxation(layers: int = 64, **changes: Any) -> Recipe:
    """Two layers, repeated in half steps, with a field that holds the state to the input.

    It suits tasks whose answer has to be worked out over many hops.
    """
    recipe = replace(
        _SHARED,
        layers=layers,
        activation="sin",
        keep=0.5,
        step=0.5,
        period=2,
        field=True,
        filter_start="angle",
        gain=0.5,
        dropout=0.1,
    )
    return recipe.changed(**changes)


def normalised(layers: int = 12, **changes: Any) -> Recipe:
    """A network with BatchNorm, in which every channel has its own filter."""
    recipe = replace(
        _SHARED,
        layers=layers,
        activation="sin",
        keep=0.0,
        step=1.0,
        feature_norm="batch",
        filter_start="uniform",
        gain=1.0,
        dropout=0.2,
    )
    return recipe.changed(**changes)
