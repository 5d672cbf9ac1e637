"""The options of `bifurdgl train`."""

from __future__ import annotations

import argparse
from typing import Any

from .. import activations, datasets, init, train
from ..nn.poly import FEATURE_NORMS
from ..nn.polygnn import INPUT_LAYERS
from ..train.metrics import METRICS
from ..train.scaling import SCALINGS
from ..train.splits import SPLITS
from .outputs import output_path

_SWITCH = {"action": argparse.BooleanOptionalAction}
# Each is a field of Recipe, and defaults to the recipe's own value.
_RECIPE_OPTIONS: dict[str, dict[str, Any]] = {
    "layers": {"type": int, "help": "number of graph layers"},
    "hidden": {"type": int, "help": "width of each layer"},
    "order": {"type": int, "help": "degree of the filter P(A)"},
    "activation": {"choices": activations.NAMES, "help": "of each graph layer"},
    "delta": {"type": float, "help": "each layer starts with a gain of sqrt(1 + delta)"},
    "init": {"choices": init.SCHEMES, "help": "how weights are drawn"},
    "gain": {"type": float, "help": "start from this times an orthogonal matrix instead"},
    "input_layer": {"choices": INPUT_LAYERS, "help": "what takes the raw features"},
    "share_filter": {**_SWITCH, "help": "one filter for all layers"},
    "channel_filter": {**_SWITCH, "help": "a filter for each channel"},
    "keep": {"type": float, "help": "share of a layer's input that is added to its output"},
    "step": {"type": float, "help": "what multiplies a layer's activation"},
    "period": {"type": int, "help": "repeat the weights after this many layers; 0 for never"},
    "feature_norm": {
        "choices": [norm or "none" for norm in FEATURE_NORMS],
        "help": "before the activation",
    },
    "field": {**_SWITCH, "help": "feed the stack's input to every layer"},
    "frozen": {**_SWITCH, "help": "do not train the stack, its filters or its norms"},
    "skip": {"type": float, "help": "share of the stack's input added to its output"},
    "scaling": {"choices": SCALINGS, "help": "how the features are scaled"},
    "dropout": {"type": float, "help": "after each graph layer"},
    "input_dropout": {"type": float, "help": "on the features"},
    "head_dropout": {"type": float, "help": "before the head"},
    "lr": {"type": float, "help": "learning rate; in diffusion and ginibre, outside the stack"},
    "stack_lr": {"type": float, "help": "learning rate of the stack's weights"},
    "filter_lr": {"type": float, "help": "learning rate of the filters"},
    "warmup": {"type": int, "help": "steps over which the learning rates rise"},
    "cosine_decay": {**_SWITCH, "help": "let the learning rates fall to zero at the last epoch"},
    "weight_decay": {"type": float, "help": "on the first layer and the head"},
    "consistency": {"type": float, "help": "weight of a loss that steadies predictions"},
    "averaging": {"type": float, "help": "decay of the weights' moving average; 0 for none"},
    "epochs": {"type": int, "help": "most epochs of a run"},
    "patience": {"type": int, "help": "stop after this many epochs without a better validation"},
}
# How the command line spells None.
_OFF = {"period": 0, "feature_norm": "none"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("graph", help=datasets.SOURCE_HELP)
    add("--split", choices=SPLITS, default="random", help="60/20/20 (default), or the file's own")
    add(
        "--metric",
        choices=METRICS,
        help="scores and selects the model (default: auc for two classes or several labels, "
        "accuracy for more classes, r2 for a regression)",
    )
    add("--seed", type=int, default=0, help="of the first run's split and weights (default: 0)")
    add("--runs", type=int, default=1, help="repeat with this many consecutive seeds")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    files: dict[str, Any] = {"type": output_path, "metavar": "FILE"}
    add("--save", **files, help="write the model with the best validation score")
    add("--predictions", **files, help="write its prediction for each node, as CSV")
    add("--resume", action="store_true", help="go on with an interrupted run of this command")
    add(
        "--batch-nodes",
        type=int,
        metavar="N",
        help="train on parts of about N nodes; 0 for the whole graph (default: it, if it fits)",
    )
    add("--no-baselines", dest="baselines", action="store_false", help="skip the two baselines")
    add("--json", action="store_true", help="print one JSON object")
    add("--quiet", action="store_true", help="show no progress")
    group = parser.add_argument_group("model and optimiser; defaults come from the recipe")
    group.add_argument(
        "--recipe",
        choices=["auto", *train.RECIPES],
        default="auto",
        help="auto races the others but ginibre on the validation nodes (default: %(default)s)",
    )
    group.add_argument(
        "--race-budget",
        type=float,
        default=3.0,
        metavar="FACTOR",
        help="auto may take this many times the leading recipe's own time (default: 3)",
    )
    for name, options in _RECIPE_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", **options)
    datasets.add_arguments(parser)


def recipe_changes(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of Recipe that the user gave."""
    given = {name: getattr(arguments, name) for name in _RECIPE_OPTIONS}
    given = {name: value for name, value in given.items() if value is not None}
    if "gain" in given and given.keys() & {"delta", "init"}:
        raise ValueError("--gain: expected no --delta or --init, which set the weights another way")
    return {name: None if value == _OFF.get(name) else value for name, value in given.items()}
