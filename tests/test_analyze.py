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


def analysis(tmp_path, capsys, graph, labels, features=2, *options):
    """The output for a networkx graph, with label −1 for an unlabelled node."""
    edges, path = np.array(graph.edges), tmp_path / "labelled.npz"
    np.savez(path, edges=edges, node_features=np.ones((len(graph), features)), node_labels=labels)
    assert main(["analyze", str(path), *options]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in options else out


def two_groups(within, between):
    return nx.stochastic_block_model([60, 60], [[within, between], [between, within]], seed=0)


HALVES, COINS = np.arange(120) // 60, np.random.default_rng(1).integers(2, size=120)


@pytest.mark.parametrize(
    ("network", "labels", "features", "kind", "recipe"),
    [
        (two_groups(0.2, 0.01), HALVES, 2, "low-pass", "diffusion"),
        (two_groups(0.01, 0.2), HALVES, 200, "high-pass", "shallow"),
        (two_groups(0.01, 0.2), HALVES, 2, "high-pass", "normalised"),
        (nx.path_graph(120), HALVES, 2, "low-pass", "normalised"),
        (nx.path_graph(120), COINS, 2, "flat", "relaxation"),
        (nx.cycle_graph(120), np.arange(120) // 2 % 2, 2, "band-pass", "relaxation"),
    ],
)
def test_labels_suggest_a_filter_and_a_recipe(
    tmp_path, capsys, network, labels, features, kind, recipe
):
    summary = analysis(tmp_path, capsys, network, labels, features, "--json")
    assert (summary["suggested_filter"], summary["suggested_recipe"]) == (kind, recipe)
    assert f"{recipe}, as" in analysis(tmp_path, capsys, network, labels, features)
    assert summary["homophily"] == pytest.approx(
        np.mean([labels[u] == labels[v] for u, v in network.edges])
    )
    nx.set_node_attributes(network, dict(enumerate(labels)), "label")
    expected = nx.attribute_assortativity_coefficient(network, "label")
    assert summary["adjusted_homophily"] == pytest.approx(expected, abs=1e-9)


def test_the_labels_energy_is_that_of_the_eigenvectors(tmp_path, capsys):
    network = nx.barabasi_albert_graph(30, 2, seed=0)
    labels = np.where(np.arange(30) % 7, np.arange(30) % 3, -1)
    summary = analysis(tmp_path, capsys, network, labels, 2, "--json")
    matrix = nx.to_numpy_array(network) + np.eye(30)
    degrees = matrix.sum(1)
    values, vectors = np.linalg.eigh(matrix / np.sqrt(np.outer(degrees, degrees)))
    codes, weights = np.eye(3)[labels], degrees * (labels >= 0)
    signal = (codes - np.average(codes, 0, weights)) * np.sqrt(weights)[:, None]
    shares = np.square(vectors.T @ signal).sum(1) / np.square(signal).sum()
    assert summary["label_energy"]["smooth"] == pytest.approx(shares[values >= 0.5].sum())
    assert summary["label_energy"]["rough"] == pytest.approx(shares[values < 0].sum())
    assert sum(summary["random_label_energy"].values()) == pytest.approx(1)


def test_targets_and_labels_that_say_nothing(tmp_path, capsys):
    path = nx.path_graph(50)
    summary = analysis(tmp_path, capsys, path, np.linspace(0, 1, 50), 2, "--json")
    assert (summary["homophily"], summary["long_path"]) == (None, 49)
    assert summary["adjusted_homophily"] > 0.99
    assert "correlation" in analysis(tmp_path, capsys, path, np.linspace(0, 1, 50))
    for labels in (np.zeros(50, int), np.tile([0, -1, 1, -1], 13)[:50]):
        assert "suggested" not in analysis(tmp_path, capsys, path, labels)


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
