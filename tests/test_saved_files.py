"""Files that earlier releases wrote still open, and mean what they did."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from saved_modules import ANALYZE, MODULES, RECIPES, RESUMED, depth_table, output

from bifurdgl import datasets, nn, train
from bifurdgl.cli import main

RELEASES = [path.parent for path in Path(__file__).parent.glob("fixtures/*/expected.pt")]


def each_saved(argument, names, path):
    """Runs a test on each of `names` that each release has a file for."""
    cases = [(folder, name) for folder in sorted(RELEASES) for name in names]
    cases = [(folder, name) for folder, name in cases if (folder / path.format(name)).exists()]
    ids = [f"{folder.name}-{name}" for folder, name in cases]
    return pytest.mark.parametrize(("expected", argument), cases, ids=ids, indirect=["expected"])


each_recipe = each_saved("recipe", RECIPES, "{}.pt")


@pytest.fixture(params=sorted(RELEASES), ids=lambda folder: folder.name)
def expected(request, monkeypatch):
    """Enters one release's folder, and gives the inputs and outputs that it recorded."""
    monkeypatch.chdir(request.param)
    return torch.load("expected.pt", weights_only=True)


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_each_format_version_has_its_files():
    paths = [folder / "shallow.pt" for folder in RELEASES]
    versions = {torch.load(path, weights_only=True)["version"] for path in paths}
    assert versions == set(range(1, train.checkpoint.VERSION + 1))


@each_saved("name", MODULES, "state_dicts/{}.pt")
def test_a_state_dict_loads_and_gives_its_output(expected, name):
    kind, arguments = MODULES[name]
    module = getattr(nn, kind)(**arguments)
    module.load_state_dict(torch.load(f"state_dicts/{name}.pt", weights_only=True))
    torch.testing.assert_close(output(module, expected["edges"], expected["feat"]), expected[name])


@each_recipe
def test_a_checkpoint_gives_its_logits_and_predictions(expected, recipe):
    checkpoint = train.load_checkpoint(f"{recipe}.pt")
    dataset = datasets.load("edges.csv", nodes="nodes.csv", **checkpoint.reader)
    logits = checkpoint.logits(dataset)
    torch.testing.assert_close(logits, expected[recipe])
    rows, (probability, best) = read_rows(f"{recipe}.csv"), logits.softmax(1).max(1)
    assert [row["node"] for row in rows] == list(dataset.node_names)
    assert [row["prediction"] for row in rows] == [checkpoint.class_names[i] for i in best]
    written = [float(row["probability"]) for row in rows]
    assert written == pytest.approx(probability.tolist(), abs=1e-4)


@each_recipe
def test_training_still_writes_the_recorded_fields_and_split(expected, recipe, tmp_path, capsys):
    command = ["train", "edges.csv", "--nodes", "nodes.csv", "--recipe", recipe, "--json"]
    command += ["--layers", "3", "--epochs", "1", "--predictions", str(tmp_path / "new.csv")]
    assert main([*command, *RECIPES[recipe]]) == 0
    new, old = json.loads(capsys.readouterr().out), read_json(f"{recipe}.json")
    assert new.keys() >= old.keys()
    assert new["recipe"].keys() >= old["recipe"].keys()
    assert new["runs"][0].keys() >= old["runs"][0].keys()
    for key in ("dataset", "nodes", "edges", "split"):
        assert new[key] == old[key], key
    for now, then in zip(read_rows(tmp_path / "new.csv"), read_rows(f"{recipe}.csv"), strict=True):
        assert now.keys() >= then.keys()
        assert all(now[key] == then[key] for key in ("node", "label", "split"))


@each_saved("name", ["amounts"], "{}.pt.resume")
def test_a_regression_predicts_and_resumes_as_recorded(expected, name, tmp_path, capsys):
    def amounts(path):
        return [float(row["prediction"]) for row in read_rows(path)]

    shutil.copy(f"{name}.pt.resume", tmp_path)
    out = f"--predictions={tmp_path}/new.csv"
    for command in (
        ["predict", f"{name}.pt", "edges.csv", "--nodes=nodes.csv", out],
        [*RESUMED.split(), f"--save={tmp_path}/{name}.pt", "--resume", out],
    ):
        assert main(command) == 0
        assert amounts(tmp_path / "new.csv") == pytest.approx(amounts(f"{name}.csv"), abs=1e-3)
    assert "going on from" in capsys.readouterr().err


def test_the_analysis_is_the_recorded_one(expected, capsys):
    assert main(ANALYZE) == 0
    new, old = json.loads(capsys.readouterr().out), read_json("analyze.json")
    assert new.keys() >= old.keys()
    # These two tell how the answer was reached, and are free to change.
    for key in old.keys() - {"read", "residual"}:
        is_number = isinstance(old[key], float)
        assert new[key] == (pytest.approx(old[key], rel=1e-4) if is_number else old[key]), key


def test_benchmark_results_give_the_recorded_rows(expected, tmp_path, capsys):
    from benchmarks import report

    assert report.main([str(shutil.copy("benchmarks.json", tmp_path))]) == 0
    recorded = Path("benchmarks.md").read_text(encoding="utf-8").splitlines()
    rows = [row for row in recorded if row.startswith("| dominant_mode")]
    assert len(rows) == 3
    assert set(rows) <= set(capsys.readouterr().out.splitlines())


def test_a_table_of_accuracies_is_resumed_without_loss(expected, tmp_path):
    pytest.importorskip("optuna")
    from benchmarks.paper import depth

    path = shutil.copy("depth.json", tmp_path)
    assert depth.main([*depth_table(tmp_path), "--runs=2", f"--out={path}"]) == 0
    old, new = read_json("depth.json")["cells"], read_json(path)["cells"]
    assert old
    for key, cell in old.items():
        assert len(new[key]["runs"]) == 2
        assert new[key]["runs"][:1] == cell["runs"]
