import csv
import errno
import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from bifurdgl import datasets, train
from bifurdgl.cli import main
from bifurdgl.cli.train_job import Job
from bifurdgl.runtime import native
from bifurdgl.train import demo, journal, loop
from bifurdgl.train.files import atomic_path
from bifurdgl.train.recipe import diffusion
from bifurdgl.train.splits import random_split

DATASET = datasets.contextual_block_model(200, 600, 60, 3, words_per_node=6, signal=0.4)
QUICK = ["--recipe=diffusion", "--layers=4", "--hidden=16", "--epochs=40", "--quiet"]
QUICK += ["--no-baselines"]


@pytest.fixture
def files(tmp_path):
    """The data set as an edge list and a node table, with a name that looks like a formula."""
    names = ["=1+1", *(f"n{index}" for index in range(1, 200))]
    edges = DATASET.adjacency.tocoo()
    rows = [f"{names[u]},{names[v]}" for u, v in zip(edges.row, edges.col, strict=True)]
    (tmp_path / "edges.csv").write_text("\n".join(["source,target", *rows]))
    rows = [",".join(["id", "label", "split", *(f"word{index}" for index in range(60))])]
    for index, words in enumerate(DATASET.features.toarray()):
        part = ("train", "val", "test", "")[index // 50]
        rows.append(",".join([names[index], "abc"[DATASET.labels[index]], part, *map(str, words)]))
    (tmp_path / "nodes.csv").write_text("\n".join(rows))
    return [str(tmp_path / "edges.csv"), "--nodes", str(tmp_path / "nodes.csv")]


def train_json(capsys, *arguments, status=0):
    assert main(["train", *QUICK, "--json", *map(str, arguments)]) == status
    return json.loads(capsys.readouterr().out)


def test_random_split_divides_each_class_and_leaves_out_unlabelled_nodes():
    labels = np.repeat([0, 1, 2, -1], [50, 100, 10, 7])
    split = random_split(labels, 3)
    counts = [np.bincount(labels[nodes]).tolist() for nodes in split]
    assert counts == [[30, 60, 6], [10, 20, 2], [10, 20, 2]]
    assert sorted(np.concatenate(split)) == list(range(160))
    assert split.test.tolist() != random_split(labels, 4).test.tolist()


@pytest.mark.parametrize("name", train.RECIPES)
def test_recipes_learn_repeatably_and_leave_the_random_state_alone(name):
    recipe = train.RECIPES[name](3, hidden=16, epochs=80)
    task = train.Task.from_dataset(DATASET, recipe.scaling)
    split, state = train.choose_split(DATASET, "random", 0), torch.get_rng_state()
    first, second = (train.run(recipe, task, split, 0) for _ in range(2))
    # Two recipes do not start by averaging over neighbours, and are held to twice a guess's score.
    assert first.test_accuracy > (2 / 3 if name in ("relaxation", "graphless") else 0.8)
    assert torch.equal(first.logits, second.logits)
    assert torch.equal(first.logits, first.model(task.graph, task.features))
    assert torch.equal(state, torch.get_rng_state())


def test_diffusion_is_one_flow_at_any_depth():
    task, split = train.Task.from_dataset(DATASET), train.choose_split(DATASET, "random", 0)
    outputs = []
    for layers in (64, 256):
        model = train.run(diffusion(layers, hidden=8, epochs=0), task, split, 0).model
        signal = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
        outputs.append(model.stack(task.graph, signal * model.signal_scale) / model.signal_scale)
    assert (outputs[0] - outputs[1]).norm() < 0.03 * outputs[0].norm()


def test_plentiful_labels_ease_the_defaults_but_not_the_users_choices():
    task = train.Task.from_dataset(datasets.contextual_block_model(400, 600, 30, 3))
    split = datasets.Split(*np.split(np.arange(400), [240, 320]))
    recipe = train.recipe_for(diffusion, task, split, weight_decay=0.1)
    assert (recipe.input_dropout, recipe.consistency, recipe.weight_decay) == (0.4, 0.25, 0.1)


def test_test_labels_do_not_reach_training():
    split, logits = train.choose_split(DATASET, "random", 0), []
    for shift in (0, 1):
        task = train.Task.from_dataset(DATASET)
        labels = task.labels.clone()
        labels[split.test] = (labels[split.test] + shift) % 3
        task = train.Task(task.graph, task.features, labels, 3, task.scaling)
        logits.append(train.run(diffusion(4, hidden=8, epochs=30), task, split, 0).logits)
    assert torch.equal(*logits)


def test_early_stopping(capsys, files):
    frozen = ["--lr", 0, "--stack-lr", 0, "--filter-lr", 0, "--patience", 20]
    (run,) = train_json(capsys, *files, *frozen)["runs"]
    assert (run["ending"], run["best_epoch"], run["epochs"]) == ("patience", 0, 20)


@pytest.mark.parametrize("scaling", ["rows", "columns"])
def test_checkpoint_and_predictions_are_those_of_the_best_run(capsys, files, tmp_path, scaling):
    outputs = ["--save", tmp_path / "model.pt", "--predictions", tmp_path / "out.csv"]
    summary = train_json(capsys, *files, *outputs, "--split=file", "--runs=2", "--scaling", scaling)
    best = max(summary["runs"], key=lambda run: run["val_accuracy"])
    mean = np.mean([run["test_accuracy"] for run in summary["runs"]])
    assert summary["test_accuracy"] == pytest.approx(mean)
    assert torch.load(tmp_path / "model.pt", weights_only=True)["version"] == 2

    checkpoint = train.load_checkpoint(tmp_path / "model.pt")
    logits = checkpoint.logits(datasets.load(files[0], nodes=files[2], **checkpoint.reader))
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert checkpoint.run["seed"] == best["seed"]
    assert [row["prediction"] for row in rows] == [
        checkpoint.class_names[i] for i in logits.argmax(1)
    ]
    assert [row["node"] for row in rows[:2]] == ["'=1+1", "n1"]
    hits = [row["prediction"] == row["label"] for row in rows if row["split"] == "test"]
    assert (len(hits), np.mean(hits)) == (50, best["test_accuracy"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_best_model(capsys, files, tmp_path, monkeypatch, number):
    expected = train_json(capsys, *files, "--epochs=20", "--save", tmp_path / "whole.pt")

    def interrupt_at_step_25(step, device):
        calls = iter(range(100))
        return lambda: os.kill(os.getpid(), number) if next(calls) == 25 else step()

    monkeypatch.setattr(loop, "replay", interrupt_at_step_25)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        summary = train_json(capsys, *files, "--runs=3", "--save", tmp_path / "cut.pt", status=130)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert summary["interrupted"]
    assert summary["test_accuracy"] == expected["test_accuracy"]
    states = (
        train.load_checkpoint(tmp_path / name).model.state_dict() for name in ("whole.pt", "cut.pt")
    )
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("ending", "status"), [("interrupted", 130), ("untrained", 0)])
def test_the_summary_names_the_run_that_is_saved(
    capsys, files, tmp_path, monkeypatch, ending, status
):
    """The second run scores best, but is not fit to be saved."""
    spoilt = {"best_epoch": 0} if ending == "untrained" else {"ending": ending}

    def spoil_the_second(job, *arguments, run=Job._run):
        recipe, result = run(job, *arguments)
        if job.seed == 0:
            return replace(recipe, lr=0.01), result
        return replace(recipe, lr=0.02), replace(result, val_score=2.0, **spoilt)

    monkeypatch.setattr(Job, "_run", spoil_the_second)
    summary = train_json(capsys, *files, "--runs=2", "--save", tmp_path / "m.pt", status=status)
    assert [run["recipe"]["lr"] for run in summary["runs"]] == [0.01, 0.02]
    assert summary["recipe"] == train.load_checkpoint(tmp_path / "m.pt").run["recipe"]
    assert summary["recipe"]["lr"] == 0.01


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "model.pt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(path) as scratch:
        scratch.write_text("half")
        raise OSError("disk full")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_other_files_are_not_checkpoints(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"format": "bifurdgl.checkpoint", "version": 3}, path)
    with pytest.raises(ValueError, match="version 1 to 2, got 3"):
        train.load_checkpoint(path)
    torch.save({"format": "bifurdgl.checkpoint", "version": 2}, path)
    with pytest.raises(ValueError, match="expected a whole checkpoint"):
        train.load_checkpoint(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        train.load_checkpoint(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layers=0"], "layers must be at least 1"),
        (["--dropout=2"], "dropout must be"),
        (["--delta=-2"], "delta"),
        (["--runs=0"], "--runs must be at least 1"),
        (["--device=cuda:99"], "--device: expected"),
        (["--split=geom"], "expected one of ['random', 'file']"),
        (["--save=/no/such/folder/model.pt"], "writable folder"),
        (["--nodes=missing.csv"], "missing.csv: No such file"),
    ],
)
def test_bad_options(capsys, files, arguments, message):
    assert main(["train", *files, *QUICK, *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["head-dropout=2", "delta=-2", "keep=nan"])
def test_a_bad_setting_is_refused_before_the_graph_is_read(capsys, option):
    assert main(["train", "no_such_graph.csv", f"--{option}"]) == 1
    assert f"{option.split('=')[0].replace('-', '_')} must be" in capsys.readouterr().err


def test_inputs_are_required_and_never_overwritten(capsys, files):
    assert main(["train", files[0]]) == 1
    assert "give a node table (--nodes)" in capsys.readouterr().err
    assert main(["train", *files, "--predictions", files[2]]) == 1
    assert "a file of its own" in capsys.readouterr().err


def test_no_other_name_for_an_input_can_be_an_output(capsys, files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "mine.npz", edges=[[0, 1]])
    os.link(files[0], tmp_path / "link.png")
    for command in (
        ["train", "mine", f"--data-dir={tmp_path}", f"--predictions={tmp_path}/mine.npz"],
        ["train", files[0], "--nodes=~/nodes.csv", f"--predictions={files[2]}"],
        ["train", "~/edges.csv", "--save=~/edges.csv"],
        ["train", *files, "--save=~/out", f"--predictions={tmp_path}/out"],
        ["analyze", files[0], "--plot=~/link.png"],
    ):
        assert main(command) == 1
        assert "a file of its own" in capsys.readouterr().err


@pytest.mark.parametrize(
    "failure",
    [["--stack-lr=1e30", "--activation=relu"], ["--lr=0", "--stack-lr=0", "--filter-lr=0"]],
)
def test_a_failed_run_leaves_old_files_alone(capsys, files, tmp_path, failure):
    model, predictions = tmp_path / "keep.pt", tmp_path / "keep.csv"
    for path in (model, predictions):
        path.write_text("old")
    outputs = ["--save", model, "--predictions", predictions]
    assert train_json(capsys, *files, *failure, *outputs, status=1)["runs"][0]["best_epoch"] == 0
    assert (model.read_text(), predictions.read_text()) == ("old", "old")


def test_a_full_disk_spares_the_scores_and_the_other_file(capsys, files, tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    outputs = [f"--save={tmp_path}/model.pt", f"--predictions={tmp_path}/out.csv"]
    assert main(["train", *files, *QUICK, *outputs]) == 1
    printed = capsys.readouterr()
    assert "test accuracy" in printed.out
    assert "model.pt: No space left on device" in printed.err
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 201


def test_an_error_in_a_later_run_spares_the_earlier_ones(capsys, files, monkeypatch):
    def run_once(recipe, task, split, seed, run=journal.Run):
        if seed:
            raise MemoryError
        return run(recipe, task, split, seed)

    monkeypatch.setattr(journal, "Run", run_once)
    summary = train_json(capsys, *files, "--runs=3", status=1)
    assert (len(summary["runs"]), summary["interrupted"]) == (1, False)


def test_labels_without_features_are_learnt_from_the_structure(capsys, tmp_path):
    dataset = datasets.contextual_block_model(200, 1200, 3, 3, homophily=0.9)
    edges, nodes, model = (tmp_path / name for name in ("edges.txt", "nodes.txt", "model.pt"))
    np.savetxt(edges, np.transpose(dataset.adjacency.nonzero()), "%d")
    rows = np.column_stack([np.arange(200), dataset.labels])
    np.savetxt(nodes, rows, "%d")
    assert train_json(capsys, edges, "--nodes", nodes, "--save", model)["test_accuracy"] > 0.9
    checkpoint = train.load_checkpoint(model)
    logits = checkpoint.logits(datasets.load(edges, nodes=nodes))
    np.savetxt(nodes, rows[::-1], "%d")
    turned = checkpoint.logits(datasets.load(edges, nodes=nodes))
    torch.testing.assert_close(turned.flip(0), logits, atol=1e-3, rtol=0)


def test_a_checkpoint_remembers_the_chosen_columns(capsys, files, tmp_path):
    train_json(capsys, *files, "--features=word7,word2", "--save", tmp_path / "model.pt")
    checkpoint = train.load_checkpoint(tmp_path / "model.pt")
    dataset = datasets.load(files[0], nodes=files[2], **checkpoint.reader)
    assert (dataset.features != DATASET.features[:, [7, 2]]).nnz == 0
    with pytest.raises(ValueError, match="expected features, got none"):
        checkpoint.logits(datasets.load(files[0]))


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("caption {}", "got 30 for 30 labelled nodes; --label-column"),
        ("{}", "--regression takes whole numbers for amounts"),
        ("same", "expected at least two classes"),
    ],
)
def test_labels_that_make_no_classes_are_refused(capsys, tmp_path, label, message):
    rows = [f"{node},{label.format(node)}" for node in range(30)]
    (tmp_path / "nodes.csv").write_text("\n".join(["id,label", *rows]))
    (tmp_path / "edges.csv").write_text("1,2")
    assert main(["train", f"{tmp_path}/edges.csv", f"--nodes={tmp_path}/nodes.csv"]) == 1
    assert message in capsys.readouterr().err


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["torch"], facts["instruction_set"]) == (torch.__version__, native.instruction_set)
    assert main(["info"]) == 0
    assert facts["cuda"] in capsys.readouterr().out


def test_demo(capsys, tmp_path):
    picture = tmp_path / "new" / "board.png"
    assert (
        demo.main(["--side=16", "--layers", "2", "8", "--epochs=10", f"--picture={picture}"]) == 0
    )
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line.startswith(("sin", "ReLU"))]
    assert [row[1:3] for row in rows] == [["relaxation", "2"], ["relaxation", "8"], ["GCN", "8"]]
    top = lines.index(next(line for line in lines if line.startswith("layer 1")))
    mines = datasets.minesweeper(16, 16).labels.reshape(16, 16)[:8, :14]
    assert [
        [cell == "#" for cell in line[64:]] for line in lines[top + 1 : top + 9]
    ] == mines.tolist()
    assert lines[top + 9].split()[-1] == rows[1][3]  # the last frame is the trained model's answer
    assert picture.read_bytes().startswith(b"\x89PNG")
