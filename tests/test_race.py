"""`--recipe auto`."""

import functools
import gc
import json
import math
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bifurdgl import datasets, train
from bifurdgl.cli import main
from bifurdgl.train import racing

BOARD = datasets.minesweeper(12, 12)
SPLIT = train.choose_split(BOARD, "file", 0)
SMALL = {"hidden": 8, "epochs": 20, "layers": 3}
task_for = functools.cache(lambda scaling: train.Task.from_dataset(BOARD, scaling))


def test_the_winner_is_the_best_of_the_recipes_run_alone():
    race = train.race(task_for, SPLIT, 0, budget=math.inf, **SMALL)
    alone = {}
    for name in racing.CANDIDATES:
        task = task_for(train.RECIPES[name]().scaling)
        recipe = train.recipe_for(train.RECIPES[name], task, SPLIT, **SMALL)
        alone[name] = train.run(recipe, task, SPLIT, 0)
    scores = {name: result.val_score for name, result in alone.items()}
    assert {entry["recipe"]: entry["val_score"] for entry in race.entries} == scores
    assert race.winner == max(scores, key=scores.get)
    assert torch.equal(race.result.logits, alone[race.winner].logits)

    def with_other_test_labels(scaling):
        labels = task_for(scaling).labels.clone()
        labels[SPLIT.test] = 1 - labels[SPLIT.test]
        return replace(task_for(scaling), labels=labels)

    other = train.race(with_other_test_labels, SPLIT, 0, budget=math.inf, **SMALL)
    assert torch.equal(other.result.logits, race.result.logits)
    assert other.result.test_score == pytest.approx(1 - race.result.test_score)


@pytest.fixture
def scripted(monkeypatch):
    """Races runs whose score after each epoch is given in place of training."""
    monkeypatch.setattr(racing, "epoch_cost", lambda recipe, _: 5 + recipe.layers)
    monkeypatch.setattr(racing, "START_UP", 0)

    def scripted(curves, **options):
        class Scripted:
            def __init__(self, recipe, task, split, seed):
                kinds = {"shallow": recipe.order == 2, "graphless": recipe.order == 0}
                kinds |= {"normalised": recipe.feature_norm, "relaxation": recipe.field}
                name = next(filter(kinds.get, kinds), "diffusion")
                self.curve, self.recipe, self.task = curves.get(name, lambda *_: 0.5), recipe, task
                self.epoch, self.seconds, self.ending, self.val_score = 0, 0.0, "", 0.0
                self.best = SimpleNamespace(rank=(0, 0), epoch=0)
                self.history = [self.best.rank]

            def advance(self):
                score = self.curve(self.epoch + 10, self.recipe.layers)
                self.epoch += 10
                self.seconds += 10 * (5 + self.recipe.layers)
                if (score or 0) > self.val_score:
                    self.val_score = score
                    self.best = SimpleNamespace(rank=(score, 0), epoch=self.epoch)
                self.history.append(self.best.rank)
                if score is None or self.epoch >= self.recipe.epochs:
                    self.ending = "diverged" if score is None else "epochs"

            def finish(self):
                return self

        options = {"epochs": 300, "graphless": False, **options}
        return train.race(task_for, SPLIT, 0, start=Scripted, **options)

    return scripted


def time_ratio(race):
    return sum(entry["seconds"] for entry in race.entries) / race.result.seconds


@pytest.mark.parametrize("winner", racing.CANDIDATES)
def test_the_race_keeps_to_its_budget(scripted, winner):
    race = scripted({winner: lambda epoch, layers: epoch / 30 + layers / 1000})
    assert (race.winner, race.result.epoch) == (winner, 300)
    assert race.recipe.layers == train.RECIPES[winner]().layers
    assert 1 < time_ratio(race) <= 3


@pytest.mark.parametrize("budget", [2, 3])
def test_rivals_that_stall_are_held_to_the_budget(scripted, budget):
    race = scripted({"shallow": lambda *_: 0.9}, budget=budget, epochs=100)
    assert race.winner == "shallow" and budget - 0.7 < time_ratio(race) <= budget
    assert [entry["ending"] for entry in race.entries] == ["epochs", *["dropped"] * 3]


def test_a_dear_recipe_that_is_catching_up_has_a_budget_of_its_own(scripted):
    """It leads only after 150 epochs, by when it has used up the budget of `shallow`."""
    curves = {"shallow": lambda *_: 0.8, "normalised": lambda epoch, _: 0.82 - 3 / epoch}
    race = scripted(curves, epochs=400)
    assert race.winner == "normalised" and time_ratio(race) <= 3


def test_a_slow_learner_goes_on_while_stalled_ones_are_dropped(scripted):
    curves = {"shallow": lambda *_: 0.6, "normalised": lambda epoch, _: 0.4 + epoch / 400}
    race = scripted(curves, epochs=420)
    assert race.winner == "normalised"
    assert [entry["epochs"] for entry in race.entries][1:] == [140, 140, 420]


@pytest.mark.parametrize(("deep_score", "layers"), [(0.4, 16), (0.8, 64)])
def test_a_trial_stands_only_if_its_full_depth_loses_to_a_rival(scripted, deep_score, layers):
    race = scripted({"relaxation": lambda epoch, layers: 0.9 if layers == 16 else deep_score})
    assert (race.winner, race.recipe.layers) == ("relaxation", layers)
    assert race.entries[-1]["layers"] == 64


def test_the_graphless_model_is_kept_if_it_is_best(scripted):
    curves = {"graphless": lambda *_: 0.9, "relaxation": lambda *_: 0.8}
    race = scripted(curves, graphless=True)
    assert (race.winner, len(race.entries)) == ("graphless", 5)
    assert scripted(curves, graphless=True, layers=3).winner == "relaxation"


def test_a_given_depth_binds_every_candidate(scripted):
    assert [entry["layers"] for entry in scripted({}, layers=40).entries] == [40] * 4


def test_a_recipe_that_diverges_cannot_win(scripted):
    curves = {
        "shallow": lambda epoch, _: 0.9 if epoch < 200 else None,
        "normalised": lambda *_: 0.6,
    }
    assert scripted(curves).winner == "normalised"


def test_the_losers_are_freed_without_a_collection():
    def start(*arguments):
        runs.append(weakref.ref(run := racing.Run(*arguments)))
        return run

    runs = []
    train.race(task_for, SPLIT, 0, **SMALL)  # Torch's first imports keep their callers' frames.
    gc.disable()
    try:
        train.race(task_for, SPLIT, 0, start=start, **SMALL)
        assert [run() for run in runs] == [None] * 4
    finally:
        gc.enable()


def test_an_interrupt_keeps_the_leader():
    def interrupt(epochs, score):
        if epochs == 30:
            raise KeyboardInterrupt

    race = train.race(task_for, SPLIT, 0, interrupt, **SMALL)
    assert (race.result.ending, len(race.entries)) == ("interrupted", 4)
    assert race.result.val_score == max(entry["val_score"] for entry in race.entries)


def test_the_command_races_for_each_seed_and_saves_the_best(tmp_path, capsys):
    graph, model = tmp_path / "board.npz", tmp_path / "model.pt"
    arrays = {"node_features": BOARD.features.toarray(), "node_labels": BOARD.labels}
    np.savez(graph, edges=np.transpose(BOARD.adjacency.nonzero()), **arrays)
    options = "--hidden=8 --layers=3 --epochs=20 --activation=tanh --runs=2 --json"
    assert main(["train", str(graph), f"--save={model}", *options.split()]) == 0
    printed = capsys.readouterr()
    summary = json.loads(printed.out)
    assert f"the recipe {summary['recipe_name']} won" in printed.err
    for run in summary["runs"]:
        assert run["val_score"] == max(entry["val_score"] for entry in run["race"])
    checkpoint, dataset = train.load_checkpoint(model), datasets.load(graph)
    assert (checkpoint.run["recipe"], summary["recipe"]["activation"]) == (
        summary["recipe"],
        "tanh",
    )
    nodes = train.choose_split(dataset, "random", checkpoint.run["seed"]).val
    score = train.metrics.auc(
        checkpoint.logits(dataset)[nodes], torch.tensor(dataset.labels[nodes])
    )
    assert score == max(run["val_score"] for run in summary["runs"])
