"""The learning rates of deep stacks."""

import pytest
import torch

from bifurdgl import parameter_groups
from bifurdgl.nn import PolyGNN, PolyStack


def rates_of(model, **options):
    groups = parameter_groups(model, **options)
    torch.optim.Adam(groups)  # refuses a parameter that is in two groups
    found = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    return {name: found.get(parameter) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("layers", "options", "factor"),
    [
        (16, {}, 1),
        (64, {}, 1 / 16),
        (256, {}, 1 / 256),
        (16, {"keep": 1}, 1),
        (256, {"keep": 1}, 1 / 8),
        (256, {"feature_norm": "layer"}, 1 / 8),
        (256, {"keep": 0.875, "step": 0.125}, 1),
        (64, {"keep": 1, "step": 0}, 1),
    ],
)
def test_a_stacks_rates_fall_with_its_depth(layers, options, factor):
    rates = rates_of(PolyStack(2, layers, **options), lr=1)
    assert (rates["weight"], rates["coeffs"]) == ((factor, 0), (3 * factor, 0))


def test_only_what_is_outside_of_a_stack_decays_and_frozen_parameters_are_left_out():
    model = PolyGNN(3, 4, 2, 5, share_filter=True, feature_norm="batch", field=True)
    model.head.bias.requires_grad_(False)
    rates = rates_of(model, lr=1, stack_scale=2, filter_scale=5, weight_decay=0.1)
    assert rates.pop("head.bias") is None
    assert rates.pop("stack.weight") == (2, 0)
    fast = ("first.coeffs", "stack.norm_weight", "stack.norm_bias")  # the first shares its filter
    assert rates == {name: (5, 0) if name in fast else (1, 0.1) for name in rates}


@pytest.mark.parametrize("name", ["lr", "stack_scale", "filter_scale", "weight_decay"])
def test_a_negative_rate_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be .* got -1"):
        parameter_groups(PolyStack(2, 2), **{name: -1})


def test_parameters_in_place_of_a_model_are_refused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got generator"):
        parameter_groups(PolyStack(2, 2).parameters())
