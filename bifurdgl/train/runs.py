"""One run of a recipe: the model is built, initialised and trained."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..datasets import Split
from ..init import critical_
from ..nn import PolyGNN
from ..nn.poly import MOMENTUM, PolyModule, PolyStack
from ..optim import parameter_groups
from ..spectrum import Spectrum
from ..spectrum.filter import IDENTITY
from . import processes
from .general_recipes import normalised, relaxation
from .loop import Progress, Result, Training
from .objectives import mean_and_spread
from .randomness import RandomState
from .recipe import Recipe, diffusion, ginibre, graphless, shallow
from .task import Task

# By name, functions that take any fields of Recipe: RECIPES["relaxation"](layers=16).
RECIPES: dict[str, Callable[..., Recipe]] = {
    "diffusion": diffusion,
    "relaxation": relaxation,
    "normalised": normalised,
    "shallow": shallow,
    "ginibre": ginibre,
    "graphless": graphless,
}


def recipe_for(make: Callable[..., Recipe], task: Task, split: Split, **changes: Any) -> Recipe:
    """`make(**changes)`, with the defaults that depend on the data filled in.

    Example:
        >>> recipe = train.recipe_for(train.RECIPES["diffusion"], task, split, layers=16)
    """
    if make is diffusion:
        changes["labels_per_feature"] = len(split.train) / task.features.shape[1]
    if make is normalised:
        changes["mean_degree"] = task.graph.num_edges / len(task.labels)
    if task.kind != "classes":
        changes.setdefault("consistency", 0.0)
    recipe = make(**changes)
    if task.parts is None:
        return recipe
    # An epoch on parts has many steps, each of which tells less than one on the whole graph.
    shortening = math.sqrt(math.ceil(len(task.parts.holding(split.train)) / processes.count()))
    counts = {"epochs", "patience", "validate_every"} - changes.keys()
    shorter: Any = {name: math.ceil(getattr(recipe, name) / shortening) for name in counts}
    return replace(recipe, **shorter)


def run(
    recipe: Recipe, task: Task, split: Split, seed: int, progress: Progress | None = None
) -> Result:
    """Builds, initialises and trains a PolyGNN. The caller's random state is left alone.

    Example:
        >>> recipe = train.RECIPES["relaxation"](layers=16)
        >>> task = train.Task.from_dataset(dataset, recipe.scaling)
        >>> result = train.run(recipe, task, train.choose_split(dataset, "random", 0), seed=0)
    """
    return Run(recipe, task, split, seed).finish(progress)


class Run(Training):
    """The training of a recipe's model. It has its own random state, so turns do not affect it."""

    model: PolyGNN
    _judged: PolyGNN

    def __init__(self, recipe: Recipe, task: Task, split: Split, seed: int) -> None:
        start, device = time.perf_counter(), task.labels.device
        self.recipe, self._random = recipe, RandomState(seed, device)
        self.after_validation: Callable[[Run], None] = lambda _: None
        self._result: Result | None = None
        with self._random.in_use():
            # With parts, the whole graph may be too large for the device.
            model = PolyGNN(**recipe.model_arguments(task))
            _initialise(model.to(device if task.parts is None else "cpu"), recipe, task)
            model.to(device)
            self._units = None
            if task.kind == "regression":
                self._units = _Units(model.head, *mean_and_spread(task.labels[split.train]))
            super().__init__(model, _parameter_groups(model, recipe), task, split, recipe)
        self.seconds = time.perf_counter() - start

    def advance(self) -> None:
        with self._random.in_use():
            super().advance()
        self.after_validation(self)

    def _train_epoch(self) -> None:
        super()._train_epoch()
        stack, averaged = self.model.stack, self._judged.stack
        if self.epoch == 0 and stack and averaged and stack.feature_norm == "batch":
            _forget_first_statistics(stack, averaged)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"random": list(self._random.states)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._random.states = list(state["random"])

    def finish(self, progress: Progress | None = None) -> Result:
        if self._result is None:
            self._result = super().finish(progress)
            if self._units is not None:
                self._units.fold_into_head()
            _fold_in_radius(self.model)
        return self._result


Start = Callable[[Recipe, Task, Split, int], Run]


class _Units:
    """Lets a head learn standardised targets, while the model answers in the targets' own units."""

    def __init__(self, head: nn.Linear, mean: Tensor, spread: Tensor) -> None:
        self._head, self._mean, self._spread = head, mean, spread
        # A copy of the model may be validated on another device.
        self._hook = head.register_forward_hook(
            lambda _, __, outputs: outputs * spread.to(outputs.device) + mean.to(outputs.device)
        )

    @torch.no_grad()
    def fold_into_head(self) -> None:
        self._hook.remove()
        self._head.weight.mul_(self._spread[:, None])
        self._head.bias.mul_(self._spread).add_(self._mean)


class _OverRadius(nn.Module):
    """Turns a polynomial of A / radius into one of A, so that Adam's steps suit every term."""

    factors: Tensor

    def __init__(self, layer: PolyModule, radius: float) -> None:
        super().__init__()
        factors = radius ** -torch.arange(layer.order + 1.0, device=layer.coeffs.device)
        factors = factors.unsqueeze(1) if layer.channel_filter else factors
        self.register_buffer("factors", factors, persistent=False)

    def forward(self, coeffs: Tensor) -> Tensor:
        return coeffs * self.factors


@torch.no_grad()
def _forget_first_statistics(stack: PolyStack, averaged: PolyStack) -> None:
    """BatchNorm's variance starts at 1, which would drown a small true one for dozens of epochs."""
    share = (1 - MOMENTUM) ** int(stack.num_batches_tracked)
    averaged.running_mean.copy_(stack.running_mean.div_(1 - share))
    averaged.running_var.copy_(stack.running_var.sub_(share).div_(1 - share).clamp_(min=0))


def _filtered_layers(model: nn.Module) -> list[PolyModule]:
    return [module for module in model.modules() if isinstance(module, PolyModule)]


@torch.no_grad()
def _fold_in_radius(model: nn.Module) -> None:
    # All are read before any is written, as two layers may share one filter.
    folded = {m: m.coeffs for m in _filtered_layers(model) if parametrize.is_parametrized(m)}
    for layer, coeffs in folded.items():
        parametrize.remove_parametrizations(layer, "coeffs", leave_parametrized=False)
        layer.coeffs.copy_(coeffs)


@torch.no_grad()
def _initialise(model: PolyGNN, recipe: Recipe, task: Task) -> None:
    layers = _filtered_layers(model)
    if recipe.filter_start != "share" and recipe.order:
        for layer in layers:
            # The terms of a filter lie along the last axis, or before an axis of channels.
            terms = layer.coeffs.movedim(-2 if layer.channel_filter else -1, 0)
            draw = torch.rand(terms.shape[1:])
            if recipe.filter_start == "angle":
                terms[0], terms[1] = (2 * math.pi * draw).cos(), (2 * math.pi * draw).sin()
            else:
                terms[0], terms[1] = 1 - draw, draw
    if recipe.unit_radius and recipe.order:
        radius = abs(Spectrum(task.graph, recipe.norm, tol=0.01).value(IDENTITY)) or 1.0
        for layer in layers:
            parametrize.register_parametrization(layer, "coeffs", _OverRadius(layer, radius))
    if recipe.gain is None:
        # Gaussian weights keep the paper's variance, which ignores the half that ReLU drops.
        is_halved = recipe.init == "ginibre" and recipe.activation == "relu"
        delta = (recipe.delta - 1) / 2 if is_halved else recipe.delta
        critical_(model, task.graph, delta=delta, scheme=recipe.init)
    else:
        for layer in layers:
            layer.weight.mul_(recipe.gain)  # a new layer's weights are orthogonal
    if recipe.frozen and model.stack is not None:
        model.stack.requires_grad_(False)


def _parameter_groups(model: PolyGNN, recipe: Recipe) -> list[dict[str, Any]]:
    """The rates of `parameter_groups`, but for those that the recipe gives outright."""
    scales = {"stack_scale": recipe.stack_scale, "filter_scale": recipe.filter_scale}
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for group in parameter_groups(model, recipe.lr, **scales):
        for parameter in group["params"]:
            rate, decay = None, recipe.weight_decay
            if "coeffs" in names[parameter].split("."):
                rate, decay = recipe.filter_lr, recipe.stack_weight_decay
            elif names[parameter].startswith("stack."):
                rate, decay = recipe.stack_lr, recipe.stack_weight_decay
            elif names[parameter].startswith("field."):
                rate = recipe.lr * recipe.field_scale
            groups.setdefault((group["lr"] if rate is None else rate, decay), []).append(parameter)
    return [{"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()]
