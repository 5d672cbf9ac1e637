"""The recipes of the general layer, their schedule, and the board that they are shown on."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import convolve

import bifurdgl
from bifurdgl import datasets, train
from bifurdgl.nn import PolyGNN
from bifurdgl.train import loop
from bifurdgl.train.general_recipes import normalised, relaxation
from bifurdgl.train.runs import Run, _parameter_groups

BOARD = datasets.minesweeper(12, 15)
TASK = train.Task.from_dataset(BOARD, "standard")
SPLIT = train.choose_split(BOARD, "file", 0)


def trained(recipe):
    return train.run(recipe, TASK, SPLIT, 0)


def test_a_board_shows_the_true_counts_on_half_of_its_cells():
    ring = np.ones((3, 3), int)
    ring[1, 1] = 0
    counts = convolve(BOARD.labels.reshape(12, 15), ring, mode="constant").ravel()
    shown = BOARD.features.toarray().argmax(1)
    assert (BOARD.labels.sum(), (shown == 9).sum(), BOARD.features.sum()) == (36, 90, 180)
    assert (shown == counts)[shown < 9].all()
    assert (BOARD.adjacency @ BOARD.labels == counts + BOARD.labels).all()
    assert [len(nodes) for nodes in SPLIT] == [90, 45, 45]
    assert len({tuple(split.test) for split in BOARD.splits["file"]}) == 10
    assert datasets.minesweeper(1, 3).adjacency.toarray().tolist() == [
        [1, 1, 0],
        [1, 1, 1],
        [0, 1, 1],
    ]
    with pytest.raises(ValueError, match="mines must be"):
        datasets.minesweeper(mines=2)


def test_standard_scaling_gives_unit_variance_but_spares_word_counts():
    spread = TASK.features.std(0, correction=0)
    torch.testing.assert_close(spread, (spread > 0).float())
    words = datasets.contextual_block_model(30, 60, 300, 3)
    assert train.Task.from_dataset(words, "standard").scaling.kind == "rows"


def test_the_weights_and_filters_start_as_the_recipes_say():
    stack = trained(relaxation(6, hidden=16, period=2, gain=0.5, epochs=0)).model.stack
    torch.testing.assert_close(stack.weight @ stack.weight.mT, torch.eye(16).expand(2, 16, 16) / 4)
    radius = (1 + 2 * math.cos(math.pi / 13)) * (1 + 2 * math.cos(math.pi / 16))  # of the board
    lengths = (stack.coeffs * torch.tensor([[1], [radius]])).norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones(2, 16), rtol=0.01, atol=0)
    assert len(stack.coeffs.sign().mT.reshape(-1, 2).unique(dim=0)) == 4
    stack = trained(normalised(3, hidden=16, epochs=0, mean_degree=90)).model.stack
    torch.testing.assert_close(stack.coeffs.sum(1), torch.ones(3, 16))
    assert stack.coeffs.min() >= 0 and len(stack.coeffs[:, 1].unique()) == 48
    assert relaxation(delta=0.1).gain is None


def test_each_part_gets_its_rate_unless_one_is_given():
    def rates(**changes):
        scales = {"lr": 1.0, "stack_scale": 2.0, "filter_scale": 3.0, "field_scale": 4.0}
        recipe = relaxation(2, epochs=0, **scales, **changes)
        model = Run(recipe, TASK, SPLIT, 0).model
        coeffs = model.stack.parametrizations.coeffs.original
        found = {p: g["lr"] for g in _parameter_groups(model, recipe) for p in g["params"]}
        assert len(found) == len(list(model.parameters()))
        parts = model.first.bias, model.stack.weight, coeffs, model.field.weight
        return [found[parameter] for parameter in parts]

    assert rates() == [1, 2, 3, 4]
    assert rates(stack_lr=0.5, filter_lr=0.0) == [1, 0.5, 0, 4]


def test_a_trained_relaxation_is_an_ordinary_model():
    recipe = relaxation(4, hidden=8, epochs=10, averaging=0.5)
    result, fresh = trained(recipe), PolyGNN(**recipe.model_arguments(TASK)).eval()
    fresh.load_state_dict(result.model.state_dict())
    torch.testing.assert_close(fresh(TASK.graph, TASK.features), result.logits)


def test_more_than_64_layers_divide_the_same_flow():
    steps = [(recipe.keep, recipe.step) for recipe in map(relaxation, (4, 64, 256))]
    assert steps == [(0.5, 0.5), (0.5, 0.5), (0.875, 0.125)]


@pytest.mark.parametrize("make", [relaxation, normalised])
def test_a_frozen_stack_stays_as_it_starts(make):
    start, frozen, free = (
        Run(make(3, hidden=8, epochs=10, frozen=frozen), TASK, SPLIT, 0)
        for frozen in (False, True, False)
    )
    frozen.advance()
    free.advance()
    for name, before in start.model.named_parameters():
        assert torch.equal(frozen.model.get_parameter(name), before) == name.startswith("stack.")
        assert not torch.equal(free.model.get_parameter(name), before)


def test_the_rates_change_in_place_and_outside_the_replayed_step(monkeypatch):
    seen = []

    def replay(step, device):
        captured = step.args[0]._optimizer.param_groups[0]["lr"]
        return lambda: seen.append(float(captured))

    monkeypatch.setattr(loop, "replay", replay)
    trained(relaxation(2, lr=1.0, warmup=2, cosine_decay=True, epochs=6))
    half = math.sqrt(0.5) / 2
    assert seen == pytest.approx([0.5, 1, 1, 0.5 + half, 0.5, 0.5 - half])


def test_the_first_step_has_the_size_of_the_warmed_up_rate():
    run = Run(relaxation(2, lr=0.04, warmup=4, epochs=1), TASK, SPLIT, 0)
    before = run.model.head.bias.detach().clone()
    run.advance()
    assert (run.model.head.bias - before).abs().tolist() == pytest.approx([0.01] * 2, rel=1e-3)


def test_batch_norms_statistics_start_from_the_data_and_are_averaged():
    settings = {"hidden": 8, "averaging": 0.75, "averaging_ramp": False, "validate_every": 1}
    run = Run(normalised(2, dropout=0, input_dropout=0, **settings), TASK, SPLIT, 0)
    average, latest = run._judged.stack, run.model.stack
    projected = run.model.first(TASK.graph, TASK.features) @ latest.weight[0]
    first = bifurdgl.poly_aggregate(TASK.graph, projected, [0.0, 1.0], None).var(0)
    run.advance()
    torch.testing.assert_close(average.running_var[0], first)
    run.advance()
    assert not torch.allclose(latest.running_var[0], first)
    torch.testing.assert_close(average.running_var[0], first.lerp(latest.running_var[0], 0.25))
    assert average.num_batches_tracked == 2


def test_a_ramp_keeps_the_first_weights_out_of_the_average():
    run = Run(normalised(2, hidden=8, epochs=1), TASK, SPLIT, 0)
    run.advance()
    torch.testing.assert_close(run._judged.state_dict(), run.model.state_dict())
    shares = [run.schedule.newest_share(step) for step in (0, 4, 1000)]
    assert shares == pytest.approx([1, 0.5, 0.01])


def test_the_normalised_recipe_is_shallower_on_a_dense_graph():
    dense = train.Task.from_dataset(datasets.contextual_block_model(180, 6000, 9, 3))
    assert [train.recipe_for(normalised, task, SPLIT).layers for task in (TASK, dense)] == [16, 6]
    assert train.recipe_for(normalised, dense, SPLIT, layers=3).layers == 3
