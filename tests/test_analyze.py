import json

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
from internals import native_calls

from benchmarks.paper import figure1, figure4, figure5
from bifurdgl.cli import analyze_plot, main

PNG = b"\x89PNG"


@pytest.fixture
def graph(tmp_path):
    """A ring of 12 and a separate edge."""
    path = tmp_path / "$ring^$.txt"
    nx.write_edgelist(nx.disjoint_union(nx.cycle_graph(12), nx.path_graph(2)), path, data=False)
    return str(path)


@pytest.mark.parametrize(
    ("options", "coupling", "instability"),
    [
        ("", 1, "steady"),
        ("--norm none", 1 / 3, "steady"),
        ("--loops none", 1, "steady and flip"),
        ("--coeffs -1 1", 3 / 4, "flip"),
    ],
)
def test_json(graph, capsys, options, coupling, instability):
    assert main(["analyze", graph, "--json", "--hidden", "10", *options.split()]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["nodes"], summary["components"]) == (14, 2)
    assert summary["critical_coupling"] == pytest.approx(coupling)
    assert summary["critical_variance"] == pytest.approx(coupling**2 / 10)
    assert summary["instability"] == instability


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "pitchfork"),
        ("--activation relu", "kink"),
        ("--direction stored --loops none --coeffs 1 -1", "steady"),
    ],
)
def test_text_and_plot(graph, tmp_path, capsys, options, words):
    plot = tmp_path / "plot.PNG"
    assert main(["analyze", graph, "--plot", str(plot), "--layers", "4", *options.split()]) == 0
    assert words in capsys.readouterr().out
    assert plot.read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--coeffs 0 0", "other than zero"),
        ("--basis fourier", "basis"),
        ("--hidden 0", "--hidden"),
        ("--plot plot.txt", "ends in"),
        ("--plot missing/plot.png", "writable folder"),
        ("--plot plot.png", "at most"),
    ],
)
def test_refusals(graph, tmp_path, capsys, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(analyze_plot, "_MAX_GATHERS", 10)
    assert main(["analyze", graph, *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_the_default_analysis_needs_few_hops(tmp_path):
    path = tmp_path / "random.txt"
    np.savetxt(path, np.random.default_rng(0).integers(5000, size=(50_000, 2)), fmt="%d")
    with native_calls() as calls:
        assert main(["analyze", str(path)]) == 0
    assert 0 < calls.count("hop") <= 80


@pytest.mark.parametrize("figure", [figure1, figure4])
def test_figures_are_drawn(figure, tmp_path):
    figure.main(["--out", str(tmp_path / "figure.png")])
    assert (tmp_path / "figure.png").read_bytes().startswith(PNG)


def test_figure5_resumes(tmp_path, monkeypatch):
    from bifurdgl.datasets import Dataset

    adjacency = scipy.sparse.csr_matrix(nx.to_scipy_sparse_array(nx.cycle_graph(20)), dtype="f")
    features, labels = np.eye(20, dtype="f"), np.arange(20) % 2
    dataset = Dataset("ring", adjacency, features, labels, np.arange(2), {}, np.arange(20), ())
    monkeypatch.setattr(figure5.datasets, "load", lambda *_, **__: dataset)
    monkeypatch.setattr(figure5, "CELLS", figure5.CELLS[:2])
    results, picture = tmp_path / "results.json", tmp_path / "figure.png"
    arguments = ["--epochs", "1", "--results", str(results), "--out", str(picture)]
    monkeypatch.setattr(figure5, "BY_DEPTH", {"sin": figure5.BY_DEPTH["sin"]})
    monkeypatch.setattr(figure5, "BY_DELTA", {})
    assert figure5.main(arguments) == 0
    first = json.loads(results.read_text())["cells"]
    assert figure5.main([*arguments, "--runs", "2"]) == 0
    second = json.loads(results.read_text())["cells"]
    assert len(first) == 2
    assert all(
        second[cell]["0"] == runs["0"] and "1" in second[cell] for cell, runs in first.items()
    )
    assert picture.read_bytes().startswith(PNG)
