"""Recipes: a model, its initialisation and its optimiser's settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..checks import check_choice, check_int, check_number
from .memory import needs_checkpoints
from .schedule import Schedule
from .task import Task

FILTER_STARTS = ("share", "angle", "uniform")
# The fields that PolyGNN takes under the same name.
_MODEL_FIELDS = """order activation input_layer input_bias share_filter learn_filter bias skip norm
signal_scale dropout input_dropout head_dropout keep step channel_filter feature_norm field"""


@dataclass(frozen=True)
class Recipe(Schedule):
    """Every setting of a run. The defaults are the paper's shallow classifier, Poly(A)-pl.

    The fields that are not listed below are arguments of `bifurdgl.nn.PolyGNN`.

    Attributes:
        filter_start: with "share", every filter starts at (1 − s) + s · A, for s =
            `neighbour_share`. With "uniform" each filter draws its own s from 0 to 1, and with
            "angle" it starts at cos a + sin a · A for a random angle a.
        unit_radius: the filters start and learn as polynomials of A divided by its largest
            eigenvalue. This suits `norm="none"`. The trained model holds them as polynomials of A.
        gain: the weights start as this multiple of an orthogonal matrix. If it is None,
            `critical_` sets them, with `delta` and the scheme `init`.
        scaling: what `Task.from_dataset` should do to the features.
        frozen: leaves the stack's weights, biases, filters and norms as they start.
        lr, weight_decay: of the first layer and the head.
        stack_lr, filter_lr, stack_weight_decay: of the stack's parameters, and of the filters. A
            rate that is None comes from `bifurdgl.parameter_groups`, which is given `lr`,
            `stack_scale` and `filter_scale`.
        field_scale: the field's matrix learns at this multiple of `lr`.
        consistency: for classes, the weight of a second loss on all nodes, labelled or not. It
            pulls a node's prediction under dropout towards a sharpened copy of its prediction at
            the last validation.
        averaging: if not 0, what is validated and kept is a moving average of the weights and
            buffers, with this decay.
        averaging_ramp: whether the decay starts at 0, so that the first weights are soon forgotten.
        warmup: the learning rates rise in a straight line over this many steps. An epoch is one
            step on the whole graph, or one on each of its parts.
        cosine_decay: whether they then fall along a cosine, to zero at `epochs`.
        patience: a run stops after this many epochs without a better validation score or loss.

    Example:
        >>> recipe = train.RECIPES["relaxation"](layers=16, activation="relu", frozen=True)
    """

    layers: int = 2
    hidden: int = 64
    order: int = 2
    activation: str = "sin"
    input_layer: str = "conv"
    share_filter: bool = False
    learn_filter: bool = True
    neighbour_share: float = 1.0
    norm: str = "both"
    bias: bool = True
    signal_scale: float = 1.0
    skip: float = 0.0
    init: str = "ginibre"
    delta: float = 0.0
    scaling: str = "none"
    dropout: float = 0.5
    input_dropout: float = 0.0
    head_dropout: float = 0.0
    lr: float = 1e-2
    stack_lr: float | None = 1e-2
    filter_lr: float | None = 1e-2
    weight_decay: float = 5e-4
    stack_weight_decay: float = 5e-4
    keep: float = 0.0
    step: float = 1.0
    period: int | None = None
    channel_filter: bool = False
    feature_norm: str | None = None
    field: bool = False
    filter_start: str = "share"
    unit_radius: bool = False
    gain: float | None = None
    frozen: bool = False
    input_bias: bool = False
    stack_scale: float = 1.0
    filter_scale: float = 1.0
    field_scale: float = 1.0

    def __post_init__(self) -> None:
        for name, least in {"layers": 1, "hidden": 1, "order": 0}.items():
            check_int(name, getattr(self, name), least)
        for name in ("lr", "weight_decay", "stack_weight_decay", "field_scale"):
            check_number(name, getattr(self, name), 0)
        for name in ("gain", "stack_lr", "filter_lr"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0)
        for name in ("dropout", "input_dropout", "head_dropout"):
            check_number(name, getattr(self, name), 0, 1)
        for name in ("keep", "step", "skip"):
            check_number(name, getattr(self, name))
        check_number("delta", self.delta, -1)
        if self.period is not None:
            check_int("period", self.period, 1)
        check_choice("filter_start", self.filter_start, FILTER_STARTS)
        super().__post_init__()

    def changed(self, **changes: Any) -> Recipe:
        """A copy with `changes`. Giving `delta` or `init` hands the weights to `critical_`."""
        implied: dict[str, Any] = {"gain": None} if changes.keys() & {"delta", "init"} else {}
        return replace(self, **(implied | changes))

    def model_arguments(self, task: Task) -> dict[str, Any]:
        """The arguments of PolyGNN."""
        share = self.neighbour_share if self.order else 0.0
        nodes = len(task.labels) if task.parts is None else task.parts.most_nodes
        stacked = self.layers - (self.input_layer == "conv")
        return {
            "in_feats": task.features.shape[1],
            "hidden_feats": self.hidden,
            "num_classes": task.num_classes,
            "num_layers": self.layers,
            "period": None if self.period is None else min(self.period, stacked),
            "checkpoint": needs_checkpoints(nodes, self.layers, self.hidden),
            "coeffs": [1 - share, share, *[0.0] * self.order][: self.order + 1],
            **{name: getattr(self, name) for name in _MODEL_FIELDS.split()},
        }


def shallow(layers: int = 2, **changes: Any) -> Recipe:
    """The model of the paper's Table 1, with one learning rate and one weight decay."""
    recipe = Recipe(layers, **changes)
    rates: dict[str, Any] = {"stack_lr": recipe.lr, "filter_lr": recipe.lr}
    rates["stack_weight_decay"] = recipe.weight_decay
    return replace(recipe, **(rates | changes))


def graphless(layers: int = 1, **changes: Any) -> Recipe:
    """A perceptron that sees each node's own features alone, as its filter has order 0."""
    settings = {"order": 0, "learn_filter": False, "activation": "relu", "gain": 1.0}
    settings |= {"scaling": "standard", "epochs": 500}
    return shallow(layers, **(settings | changes)).changed(**changes)


def ginibre(layers: int = 64, **changes: Any) -> Recipe:
    """The paper's deep network: P(A) = A and Gaussian weights, which need a small rate."""
    recipe = Recipe(
        layers,
        order=1,
        input_layer="linear",
        learn_filter=False,
        bias=False,
        delta=0.3,
        dropout=0.0,
        lr=3e-3,
        stack_lr=1e-4,
        stack_weight_decay=0.0,
        epochs=400,
    )
    return replace(recipe, **changes)


def relu_gcn(layers: int = 64, *, he: bool = True, **changes: Any) -> Recipe:
    """A plain GCN, with weights of He's variance 2/d or of Glorot's 1/d."""
    return ginibre(layers, **({"activation": "relu", "delta": float(he)} | changes))


def diffusion(layers: int = 64, *, labels_per_feature: float = 1.0, **changes: Any) -> Recipe:
    """A stack that starts as a critical heat flow, and learns to depart from it.

    Whatever adds up over the layers (diffusion time, gain, the optimiser's steps) is divided among
    them, so that depth refines one flow instead of lengthening it. Regularisation eases where
    the training labels far outnumber the features.
    """
    layers = check_int("layers", layers, 1)
    scarcity = 2 / max(check_number("labels_per_feature", labels_per_feature, 0), 2)
    # The first nonlinear term, summed over the layers, stays the same size.
    leading_power = 2 if changes.get("activation") == "fisher_tanh" else 3
    recipe = Recipe(
        layers,
        order=1,
        input_layer="relu",
        neighbour_share=min(7 / layers, 1.0),
        bias=False,
        signal_scale=layers ** (-1 / (leading_power - 1)),
        skip=0.4,
        init="identity",
        delta=0.1 / layers,
        scaling="auto",
        dropout=0.0,
        input_dropout=0.8 * scarcity**0.5,
        head_dropout=0.5,
        stack_lr=1e-5 / layers,
        filter_lr=1e-4 / layers,
        weight_decay=3e-4 * scarcity,
        stack_weight_decay=0.0,
        consistency=scarcity,
        averaging=0.95,
        epochs=500,
    )
    return replace(recipe, **changes)
