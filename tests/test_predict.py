"""`bifurdgl predict`, and the kinds of target, metrics and baselines of `bifurdgl train`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse

from bifurdgl import datasets, train
from bifurdgl.cli import main

RANDOM = np.random.default_rng(0)
AGE, SCORE = RANDOM.integers(20, 60, 100), RANDOM.normal(size=100).round(2)
IDS = np.arange(100)
TABLE = {"id": IDS, "age": AGE, "score": SCORE, "label": np.where(SCORE > 0, "high", "low")}
QUICK = "--recipe=normalised --layers=2 --hidden=8 --epochs=40 --warmup=0 --lr=0.03 --dropout=0"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("edges.csv", source=IDS, target=(IDS + 1) % 100)


def write(path, header=True, **columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([*[columns] * header, *zip(*columns.values(), strict=True)])


def read(path):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    return {title: [row[title] for row in rows] for title in rows[0]}


@pytest.fixture
def fit(capsys):
    def fit(options="--no-baselines", status=0, **changes):
        write("nodes.csv", **(TABLE | changes))
        files = "edges.csv --nodes=nodes.csv --save=model.pt --predictions=trained.csv"
        assert main(f"train {files} {QUICK} --json --quiet {options}".split()) == status
        printed = capsys.readouterr()
        return json.loads(printed.out, parse_constant=pytest.fail) if printed.out else printed.err

    return fit


def predict(options="", graph="edges.csv", status=0, **columns):
    if columns:
        write("new.csv", **columns)
        options += " --nodes=new.csv"
    assert main(f"predict model.pt {graph} --predictions=out.csv {options}".split()) == status
    return read("out.csv") if status == 0 else None


def trained(*titles):
    return {title: read("trained.csv")[title] for title in ("node", *titles)}


def test_columns_are_matched_by_name_and_labels_are_not_needed(fit, capsys):
    assert fit()["test_score"] > 0.9
    expected = trained("prediction", "probability")
    assert predict("--json", id=IDS, score=SCORE, other=-AGE, age=AGE) == expected
    summary = json.loads(capsys.readouterr().out)
    assert (summary["nodes"], summary["kind"], summary["warnings"]) == (100, "classes", [])
    unreadable = {"label": ["Yes", "yes"] * 50, "split": ["later"] * 100}
    assert predict(id=IDS, age=AGE, score=SCORE, **unreadable) == expected
    assert predict("--features=score,age", **TABLE) == expected
    assert predict("--features=years,points", id=IDS, points=SCORE, years=AGE) == expected

    checkpoint = train.load_checkpoint("model.pt")
    write("new.csv", id=IDS, score=SCORE, other=-AGE, age=AGE)
    tables = (datasets.load("edges.csv", nodes=name) for name in ("nodes.csv", "new.csv"))
    assert torch.equal(*map(checkpoint.logits, tables))
    write("new.csv", id=IDS, score=SCORE, years=AGE)
    with pytest.raises(ValueError, match="expected the features 'age'"):
        checkpoint.logits(datasets.load("edges.csv", nodes="new.csv"))

    for options, columns, message in (
        ("", {"id": IDS, "score": SCORE, "years": AGE}, "got 'age'; the columns are"),
        ("--features=score", TABLE, "expected 2 columns to stand for 'age', 'score'"),
        ("", TABLE | {"age": ["[1, 2]"] * 100}, "expected 1 numbers in the feature 'age', got 2"),
        ("", {}, "expected features, got none"),
        ("--predictions=model.pt", TABLE, "which is also the model"),
        ("--predictions=new.csv", TABLE, "which is also --nodes"),
    ):
        predict(options, status=1, **columns)
        assert message in capsys.readouterr().err


def test_a_new_graph_is_prepared_as_the_training_graph_was(fit):
    fit()
    write("few.csv", source=["a", "b"], target=["b", "c"])
    nodes = {"id": ["a", "b", "c", "alone"], "score": [1, 1, 1, -1]}
    with_gap = predict(graph="few.csv", **nodes, age=[20, "", 20, 20])
    assert with_gap["prediction"] == ["high", "high", "high", "low"]
    checkpoint, logits = train.load_checkpoint("model.pt"), []
    for age in ("", AGE.mean(), 20):
        write("new.csv", **nodes, age=[20, age, 20, 20])
        logits.append(checkpoint.logits(checkpoint.load_dataset("few.csv", nodes="new.csv")))
    torch.testing.assert_close(logits[0], logits[1])
    assert not torch.allclose(logits[0], logits[2])


def test_tables_without_titles_and_graphs_in_other_formats(fit, capsys):
    fit("--no-baselines --source-column=source --direction=stored", header=False)
    expected = trained("prediction", "probability")
    assert predict(header=False, id=IDS, age=AGE, score=SCORE) == expected
    np.savez("graph.npz", edges=np.c_[IDS, (IDS + 1) % 100], node_features=np.c_[AGE, SCORE])
    assert predict(graph="graph.npz") == expected
    assert "the graph file holds no names" in capsys.readouterr().err


def test_a_model_of_structural_features_predicts_with_a_warning(fit, capsys):
    summary = fit("", age=["old"] * 100, score=["bad"] * 100, label=IDS // 50)
    assert list(summary["baselines"]) == ["constant"]
    assert predict() == predict(id=IDS, age=AGE) == trained("prediction", "probability")
    assert "mean little on another graph" in capsys.readouterr().err


def test_a_checkpoint_of_version_1_predicts_what_it_did(capsys):
    shutil.copytree(Path(__file__).parent / "fixtures" / "0.1.0", ".", dirs_exist_ok=True)
    shutil.copy("diffusion.pt", "model.pt")
    old = read("nodes.csv")
    del old["label"]
    assert predict(**old)["prediction"] == read("diffusion.csv")["prediction"]
    assert "matched by position" in capsys.readouterr().err


def test_a_regression_answers_in_its_own_units(fit):
    amounts = 5000 + 300.5 * SCORE
    summary = fit("--metric=mae --runs=2", label=["", *amounts[1:]])
    assert (summary["kind"], summary["test_accuracy"]) == ("regression", None)
    assert summary["test_score"] < summary["baselines"]["constant"] / 4
    best = min(summary["runs"], key=lambda run: run["val_score"])
    rows = read("trained.csv")
    guesses, parts = np.array(rows["prediction"], float), np.array(rows["split"])
    assert abs(guesses - amounts)[parts == "test"].mean() == pytest.approx(best["test_score"], 1e-4)
    constant = abs(amounts[parts == "train"].mean() - amounts[parts == "test"]).mean()
    assert best["baselines"]["constant"] == pytest.approx(constant, 1e-4)
    assert (rows["label"][0], parts[0]) == ("", "")
    np.testing.assert_allclose(np.array(predict(**TABLE)["prediction"], float), guesses, 1e-6)


def test_whole_numbers_and_vectors_can_be_amounts(fit, capsys):
    summary = fit("--regression --no-baselines", label=AGE - 21)
    assert summary["metric"] == "r2" and summary["test_score"] > 0.8
    assert "-1.0" in read("trained.csv")["label"]
    vectors = [f"[{age}, {score}]" for age, score in zip(AGE, SCORE, strict=True)]
    assert fit(label=vectors)["test_score"] > 0.8
    assert list(predict(**TABLE)) == ["node", "prediction_1", "prediction_2"]
    write("nodes.csv", id=IDS, label=AGE)
    assert main(["train", "edges.csv", "--nodes=nodes.csv", "--epochs=0", "--layers=1"]) == 0
    assert "for amounts, pass --regression" in capsys.readouterr().out


def test_several_labels_for_each_node(fit):
    labels = np.char.add(np.where(SCORE > 0, "high", "low"), np.where(AGE > 40, "|old", ""))
    labels[0] = "old"
    summary = fit(label=labels)
    assert (summary["kind"], summary["metric"]) == ("multilabel", "auc")
    assert summary["test_score"] > 0.9
    assert read("trained.csv")["label"] == labels.tolist()
    predicted = predict(**TABLE)
    assert predicted == trained("prediction", *(f"probability_{n}" for n in ("high", "low", "old")))
    assert np.mean(labels == predicted["prediction"]) > 0.8


def test_a_model_that_predicts_one_class_does_not_look_good(fit, capsys):
    useless = {"age": [1] * 100, "score": [0] * 100, "label": IDS % 5 == 0}
    summary = fit("--recipe=shallow", **useless)
    assert (summary["metric"], summary["test_score"], summary["test_accuracy"]) == ("auc", 0.5, 0.8)
    assert summary["baselines"] == {"constant": 0.5, "graphless": 0.5}
    assert "beats neither baseline" in summary["warning"]
    assert main(["train", "edges.csv", "--nodes=nodes.csv", "--recipe=shallow", "--epochs=20"]) == 0
    printed = capsys.readouterr().out
    assert summary["warning"] in printed and "one class for every node" in printed


@pytest.mark.parametrize(
    ("metric", "score", "expected"),
    [
        ("auc", 0.9, None),
        ("auc", 0.7, "no better than one that ignores the graph"),
        ("auc", 0.5, "neither"),
        ("mae", 0.4, None),
        ("mae", 0.6, "no better than a constant guess"),
        ("mae", 0.9, "neither"),
    ],
)
def test_the_warning_names_the_baselines_that_were_not_beaten(metric, score, expected):
    warning = train.baselines.warning(metric, score, {"constant": 0.5, "graphless": 0.7}, False)
    assert warning is None if expected is None else expected in warning


def test_the_graphless_model_ignores_the_graph():
    dataset = datasets.minesweeper(8, 8)
    task, split = train.Task.from_dataset(dataset), train.choose_split(dataset, "file", 0)
    result = train.run(train.RECIPES["graphless"](epochs=10), task, split, 0)
    assert torch.equal(
        result.model(sparse.identity(64, format="csr"), task.features), result.logits
    )


def test_the_metric_selects_the_epoch():
    board = datasets.minesweeper(16, 16)
    recipe, split = train.RECIPES["relaxation"](2, epochs=60), train.choose_split(board, "file", 0)
    by_auc, by_accuracy = (
        train.run(recipe, train.Task.from_dataset(board, "standard", metric=metric), split, 0)
        for metric in (None, "accuracy")
    )
    assert by_auc.best_epoch != by_accuracy.best_epoch
    assert by_accuracy.val_score == by_accuracy.val_accuracy >= by_auc.val_accuracy
    labels = torch.as_tensor(board.labels[split.val])
    assert by_auc.val_score > train.metrics.auc(by_accuracy.logits[split.val], labels)


def test_a_metric_must_suit_the_labels(fit):
    rare = {"label": IDS < 3, "split": ["train"] * 60 + ["val", "test"] * 20}
    assert fit("--split=file --epochs=0", **rare)["metric"] == "accuracy"
    assert "auc needs labels that differ" in fit("--split=file --metric=auc", 1, **rare)
    assert "for regression, must be one of" in fit("--metric=auc", 1, label=SCORE)
    assert "expected a number" in fit("--metric=r2", 1)


def test_a_regression_that_diverges_at_once_has_no_score(fit):
    options = "--recipe=ginibre --layers=4 --activation=relu --gain=1e20 --runs=2"
    summary = fit(options, 1, label=SCORE)
    assert (summary["test_score"], summary["runs"][0]["ending"]) == (None, "diverged")
    assert not Path("model.pt").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            "--feature-norm=none --keep=1 --frozen",
            {"feature_norm": None, "keep": 1, "frozen": True},
        ),
        ("--recipe=relaxation --period=0 --no-field", {"period": None, "field": False}),
        ("--recipe=relaxation --input-layer=conv --share-filter", {"share_filter": True}),
        ("--recipe=relaxation --layers=1 --delta=0.1", {"layers": 1, "gain": None}),
        ("--recipe=shallow --channel-filter --feature-norm=layer", {"channel_filter": True}),
    ],
)
def test_options_of_the_general_layer_reach_the_saved_model(fit, options, expected):
    recipe = fit(f"--no-baselines --epochs=10 {options}")["recipe"]
    assert {name: recipe[name] for name in expected} == expected
    assert predict(**TABLE) == trained("prediction", "probability")
