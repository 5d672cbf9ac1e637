"""`--recipe auto`."""

import functools
import json
import math
from dataclasses import replace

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
    """Races runs whose score after each epoch, and whose time, are given in place of training."""

    def scripted(curves, **options):
        class Scripted:
            def __init__(self, recipe, task, split, seed):
                kinds = {"shallow": recipe.order == 2, "normalised": recipe.feature_norm}
                kinds |= {"relaxation": recipe.field, "diffusion": True}
                self.curve = curves.get(next(filter(kinds.get, kinds)), lambda *_: 0.5)
                self.recipe, self.task, self.schedule = recipe, task, recipe.schedule
                self.epoch, self.seconds, self.ending, self.val_score = 0, 0.0, "", 0.0

            rank = property(lambda self: (self.val_score, 0))
            best = property(lambda self: self)

            def advance(self):
                score = self.curve(self.epoch + 10, self.recipe.layers)
                self.epoch += 10
                self.seconds += 10 * (5 + self.recipe.layers)
                self.val_score = max(self.val_score, score or 0)
                if score is None or self.epoch >= self.recipe.epochs:
                    self.ending = "diverged" if score is None else "epochs"

            def finish(self):
                return self

        monkeypatch.setattr(racing, "Run", Scripted)
        return train.race(task_for, SPLIT, 0, **{"epochs": 300, **options})

    return scripted


def time_ratio(race):
    own = sum(entry["seconds"] for entry in race.entries if entry["recipe"] == race.winner)
    return sum(entry["seconds"] for entry in race.entries) / own


@pytest.mark.parametrize("budget", [2, 3])
@pytest.mark.parametrize("winner", racing.CANDIDATES)
def test_the_race_keeps_to_its_budget(scripted, winner, budget):
    race = scripted({winner: lambda epoch, layers: epoch / 30 + layers / 1000}, budget=budget)
    assert (race.winner, race.result.epoch) == (winner, 300)
    assert race.recipe.layers == train.RECIPES[winner]().layers
    assert 1 < time_ratio(race) <= budget


def test_the_weakest_drop_out_first(scripted):
    levels = {"shallow": 0.9, "relaxation": 0.8, "diffusion": 0.7, "normalised": 0.6}
    race = scripted({name: lambda *_, level=level: level for name, level in levels.items()})
    seconds = {entry["recipe"]: entry["seconds"] for entry in race.entries}
    assert seconds["relaxation"] > seconds["diffusion"] > seconds["normalised"]
    assert [entry["ending"] for entry in race.entries] == ["epochs", *["dropped"] * 3]
    assert 2.9 < time_ratio(race) <= 3


def test_a_trial_stands_if_its_full_depth_does_worse(scripted):
    race = scripted({"relaxation": lambda epoch, layers: 0.9 if layers == 8 else 0.6})
    assert (race.winner, race.recipe.layers, race.entries[-1]["layers"]) == ("relaxation", 8, 64)


def test_a_given_depth_binds_every_candidate(scripted):
    assert [entry["layers"] for entry in scripted({}, layers=40).entries] == [40] * 4


def test_a_recipe_that_diverges_cannot_win(scripted):
    curves = {
        "shallow": lambda epoch, _: 0.9 if epoch < 200 else None,
        "normalised": lambda *_: 0.6,
    }
    assert scripted(curves).winner == "normalised"


def test_an_interrupt_keeps_the_leader():
    def interrupt(epochs, score):
        if epochs == 30:
            raise KeyboardInterrupt

    race = train.race(task_for, SPLIT, 0, interrupt, **SMALL)
    assert (race.result.ending, len(race.entries)) == ("interrupted", 3)
    assert race.result.val_score == max(entry["val_score"] for entry in race.entries)


def test_the_command_saves_the_winner_and_trains_it_for_later_seeds(tmp_path, capsys):
    graph, model = tmp_path / "board.npz", tmp_path / "model.pt"
    arrays = {"node_features": BOARD.features.toarray(), "node_labels": BOARD.labels}
    np.savez(graph, edges=np.transpose(BOARD.adjacency.nonzero()), **arrays)
    options = "--recipe=auto --hidden=8 --layers=3 --epochs=20 --activation=tanh --runs=2 --json"
    assert main(["train", str(graph), f"--save={model}", *options.split()]) == 0
    printed = capsys.readouterr()
    summary = json.loads(printed.out)
    assert f"the recipe {summary['recipe_name']} won" in printed.err
    assert summary["runs"][0]["val_score"] == max(entry["val_score"] for entry in summary["race"])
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
