import json

import numpy as np
import pytest

from bifurdgl import datasets

pytest.importorskip("optuna")
from benchmarks.paper import ablations, depth, rates, table1, tables


@pytest.fixture
def options(tmp_path):
    dataset = datasets.contextual_block_model(60, 200, 80, 3)
    for name in ("cora", "chameleon"):
        np.savez(
            tmp_path / f"{name}.npz",
            edges=np.transpose(dataset.adjacency.nonzero()),
            node_features=dataset.features.toarray(),
            node_labels=dataset.labels,
        )
    where = [f"--data-dir={tmp_path}", f"--out={tmp_path / 'table.json'}"]
    return [*where, "--epochs=10", "--datasets", "cora", "chameleon"]


def cells(folder):
    return json.loads((folder / "table.json").read_text())["cells"]


def test_table1_chooses_on_validation_and_resumes(options, tmp_path):
    options += ["--models", "sin-sh"]
    assert table1.main([*options, "--trials=2", "--runs=1"]) == 0
    before = cells(tmp_path)["cora/sin-sh"]
    assert table1.main([*options, "--trials=3", "--runs=2"]) == 0
    cell = cells(tmp_path)["cora/sin-sh"]
    assert cell["trials"][:2] == before["trials"]
    assert cell["chosen"] == np.argmax([trial["val_accuracy"] for trial in cell["trials"]])
    assert f"{tables.accuracy(cell['runs'])} (3, 2) | 89.8" in (tmp_path / "table.md").read_text()
    worst, best = sorted(100 * run["test_accuracy"] for run in cell["runs"])
    assert f"| {worst:.1f} to {best:.1f} | 89.8" in (tmp_path / "table.md").read_text()
    with pytest.raises(SystemExit, match="change --out"):
        table1.main([*options, "--epochs=20"])


@pytest.mark.parametrize("jobs", [8, 13, 30])
def test_a_budget_fills_every_cell_first(options, tmp_path, monkeypatch, jobs):
    done = []
    monkeypatch.setattr(tables.Table, "share_spent", lambda _: len(done) / jobs)
    monkeypatch.setattr(
        tables.Table, "save", lambda self, save=tables.Table.save: done.append(save(self))
    )
    assert table1.main([*options, "--minutes=1", "--models", "sin-pl", "relu-sh"]) == 0
    assert len(cells(tmp_path)) == 4
    for cell in cells(tmp_path).values():
        assert cell["runs"]
        assert cell["chosen"] == table1.best_trial(cell["trials"][: cell["searched"]])


def test_the_ablations_change_what_they_name(options, tmp_path):
    board = datasets.minesweeper(8, 8)
    arrays = {"edges": np.transpose(board.adjacency.nonzero()), "node_labels": board.labels}
    parts = np.arange(64) % 3 == np.arange(3)[:, None, None]
    arrays |= dict(zip(("train_masks", "val_masks", "test_masks"), parts, strict=True))
    np.savez(tmp_path / "minesweeper.npz", node_features=np.eye(64), **arrays)
    chosen = ["--datasets", "minesweeper", "--models", "default", "frozen", "gcn", "--layers=64"]
    assert ablations.main([*options[:-3], *chosen, "--runs=1"]) == 0
    gains = {key.split("/")[1]: cell["runs"][0]["gains"] for key, cell in cells(tmp_path).items()}
    assert gains["frozen"] == pytest.approx([gains["default"][0]] * 2)
    assert gains["gcn"] == [None, None]
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_of_rates_has_both_kinds(options, tmp_path):
    assert rates.main([*options[:-1], "--models", "plain", "--layers", "32"]) == 0
    assert list(cells(tmp_path)) == ["cora/plain/32/one", "cora/plain/32/groups"]


def test_depth_table_resumes(options, tmp_path):
    assert depth.main([*options, "--layers", "2", "--runs=1"]) == 0
    before = cells(tmp_path)
    assert depth.main([*options, "--layers", "2", "3", "--runs=2"]) == 0
    after = cells(tmp_path)
    assert [len(cell["runs"]) for cell in after.values()] == [2] * 16
    assert all(after[key]["runs"][:1] == cell["runs"] for key, cell in before.items())
