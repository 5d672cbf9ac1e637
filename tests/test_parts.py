"""Training on the parts of a graph."""

import json
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import bifurdgl
from bifurdgl import datasets, train
from bifurdgl.cli import main
from bifurdgl.graph import adjacency_of
from bifurdgl.nn import GraphConv, PolyGNN, SAGEConv
from bifurdgl.runtime import workspace
from bifurdgl.train import loop, memory, scaling
from bifurdgl.train.runs import Run

BOARD = datasets.minesweeper(16, 16)
SPLIT = train.choose_split(BOARD, "file", 0)


def as_dense(graph, norm, nodes):
    identity = torch.eye(nodes, dtype=torch.float64)
    return bifurdgl.poly_aggregate(graph, identity, [0.0, 1.0], None, norm=norm)


@settings(max_examples=25)
@given(st.integers(1, 60), st.integers(1, 70), st.floats(0, 0.2), st.booleans(), st.booleans())
def test_parts_divide_the_nodes_and_keep_the_whole_matrix(nodes, size, density, weighted, directed):
    matrix = sparse.random(nodes, nodes, density, "csr", random_state=nodes)
    matrix.data = matrix.data - 0.3 if weighted else np.ones_like(matrix.data)
    matrix = matrix if directed else matrix + matrix.T
    parts = list(torch.utils.data.DataLoader(train.Parts(matrix, size), batch_size=None))
    assert sorted(torch.cat([part.nodes[: part.size] for part in parts])) == list(range(nodes))
    for part in parts[:3]:
        assert len(part.nodes.unique()) == len(part.nodes) <= 1.5 * part.size
        graph = pickle.loads(pickle.dumps(part.graph))  # as from a loader's worker
        for norm in ("both", "left", "right", "none"):
            expected = as_dense(matrix, norm, nodes)[part.nodes][:, part.nodes]
            torch.testing.assert_close(as_dense(graph, norm, len(part.nodes)), expected)


def test_parts_are_compact_and_their_margin_is_the_nearest_nodes():
    parts = train.Parts(BOARD, 64)
    assert [part.size for part in parts] == pytest.approx([64] * 4, abs=3)
    feat, layer = torch.randn(256, 3), SAGEConv(3, 2, "gcn")
    for graph, nodes, size in parts:
        assert len(nodes) == int(1.5 * size)
        whole = layer(BOARD.adjacency, feat)[nodes[:size]]
        torch.testing.assert_close(layer(graph, feat[nodes])[:size], whole)


def test_a_margin_follows_the_messages_of_a_directed_graph():
    path = torch.stack([torch.arange(19), torch.arange(1, 20)])
    first, second = sorted(train.Parts(path, 10), key=lambda part: int(part.nodes[0]))
    assert first.nodes.tolist() == list(range(10))
    assert second.nodes.tolist() == [*range(10, 20), *range(5, 10)]


@pytest.mark.parametrize("norm", ["both", "right"])
def test_the_spectrum_of_a_part_is_that_of_its_matrix(norm):
    graph, nodes, _ = train.Parts(BOARD, 64)[0]
    matrix, mode = as_dense(graph, norm, len(nodes)), bifurdgl.dominant_mode(graph, norm=norm)
    assert mode.value == pytest.approx(float(torch.linalg.eigvals(matrix).abs().max()), rel=1e-4)
    assert mode.value < 0.999
    torch.testing.assert_close(matrix @ mode.vector, mode.value * mode.vector, atol=1e-3, rtol=0)


def test_bad_arguments():
    with pytest.raises(ValueError, match="batch_nodes must be at least 1"):
        train.Parts(BOARD, 0)
    with pytest.raises(ValueError, match="margin must be"):
        train.Parts(BOARD, 9, margin=-1)
    with pytest.raises(ValueError, match="one node set"):
        train.Parts(sparse.eye(3, 4), 2)


def first_gradients(monkeypatch, dataset, batch_nodes, **changes):
    """The gradients of one epoch's steps, at a learning rate of zero."""
    seen = []

    def record(parameters, _):
        seen.append(torch.cat([each.grad.flatten() for each in parameters]))

    monkeypatch.setattr(loop.nn.utils, "clip_grad_norm_", record)
    monkeypatch.setattr(loop, "_CONSISTENCY_RAMP_STEPS", 1)
    task = train.Task.from_dataset(dataset, "standard", batch_nodes=batch_nodes)
    recipe = train.RECIPES["shallow"](1, order=1, lr=0, dropout=0, validate_every=1, **changes)
    run = Run(recipe, task, SPLIT, 0)
    run.advance()
    seen.clear()
    run.advance()
    return torch.stack(seen)


@pytest.mark.parametrize("kind", ["classes", "multilabel", "regression"])
def test_the_parts_gradients_average_to_the_whole_graphs(monkeypatch, kind):
    """One hop stays inside the margin, so only the margin's loss or the weights could differ."""
    dataset, targets = BOARD, np.random.default_rng(0).integers(2, size=(256, 2)).astype("f")
    targets[::7, 0] = np.nan
    if kind != "classes":
        names = np.arange(2) if kind == "multilabel" else None
        dataset = replace(BOARD, labels=None, targets=targets, label_names=names)
    whole, parts = (first_gradients(monkeypatch, dataset, n, consistency=1.0) for n in (None, 64))
    assert (len(whole), len(parts)) == (1, 4)
    torch.testing.assert_close(parts.mean(0), whole[0])


@pytest.mark.parametrize("name", ["relaxation", "normalised", "diffusion"])
def test_validation_is_exact_on_the_whole_graph(monkeypatch, name):
    monkeypatch.setattr(scaling, "_BLOCK_VALUES", 3000)
    recipe = train.RECIPES[name](4, hidden=8, epochs=2)
    task = train.Task.from_dataset(BOARD, recipe.scaling, batch_nodes=64)
    assert len(list(task.features.blocks(torch.device("cpu")))) == 3
    result = train.run(recipe, task, SPLIT, 0)
    whole = train.Task.from_dataset(BOARD, recipe.scaling)
    torch.testing.assert_close(result.logits, result.model(whole.graph, whole.features))


def test_fit_takes_any_model_and_skips_parts_without_training_nodes():
    class Linear(torch.nn.Linear):
        def forward(self, graph, feat):
            sizes.append(len(feat))
            return super().forward(feat)

    sizes, model = [], Linear(10, 2)
    task = train.Task.from_dataset(BOARD, "standard", batch_nodes=64)
    split = SPLIT._replace(train=np.intersect1d(SPLIT.train, task.parts.own_nodes[2]))
    train.fit(model, [{"params": list(model.parameters())}], task, split, epochs=2, patience=9)
    assert sizes == [256, *[len(task.parts[2].nodes)] * 2, 256]


def test_an_epoch_of_many_steps_shortens_the_defaults_alone():
    task = train.Task.from_dataset(BOARD, batch_nodes=64)
    recipe = train.recipe_for(train.RECIPES["relaxation"], task, SPLIT, patience=7)
    assert (recipe.epochs, recipe.validate_every, recipe.patience) == (150, 5, 7)
    in_one_part = SPLIT._replace(train=task.parts.own_nodes[1])
    assert train.recipe_for(train.RECIPES["relaxation"], task, in_one_part).epochs == 300


@pytest.fixture
def board(tmp_path):
    arrays = {"node_features": BOARD.features.toarray(), "node_labels": BOARD.labels}
    np.savez(tmp_path / "board.npz", edges=np.transpose(BOARD.adjacency.nonzero()), **arrays)
    options = "--recipe=relaxation --layers=32 --hidden=8 --epochs=1 --json --quiet --no-baselines"
    return ["train", str(tmp_path / "board.npz"), *options.split()]


def test_the_command_chooses_parts_when_a_step_would_not_fit(board, monkeypatch, capsys):
    def parts(free, *options):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)
        status, printed = main([*board, *options]), capsys.readouterr()
        return json.loads(printed.out)["parts"] if status == 0 else status, printed.err

    needed = memory.training_bytes(256, BOARD.num_edges, 2560, 32, 8)
    assert parts(needed)[0] is None
    count, said = parts(needed - 1)
    assert count == 2 and "are free, so training runs on parts" in said
    assert parts(needed - 1, "--batch-nodes=0")[0] is None
    assert parts(needed, "--batch-nodes=50")[0] == 6
    status, said = parts(1000)
    assert status == 1 and "--hidden: validating on the whole graph at width 8" in said


def test_features_stay_on_disk_for_parts_and_predictions_alone(board, monkeypatch, capsys):
    def maps(free, *command):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)
        assert main(list(command)) == 0
        return "mapped the features" in capsys.readouterr().err

    with np.load(board[1]) as file:
        arrays = dict(file)
    np.savez(board[1], **arrays | {"node_features": arrays["node_features"] + 1.0})
    needed = memory.training_bytes(256, BOARD.num_edges, 2560, 32, 8) + 4 * 2560
    assert maps(needed - 1, *board)
    assert not maps(needed - 1, *board, "--batch-nodes=0")
    model, tables = f"{board[1]}.pt", [f"{board[1]}.{name}.csv" for name in ("train", "predict")]
    assert not maps(needed, *board, "--save", model, "--predictions", tables[0])
    assert maps(needed, "predict", model, board[1], "--json", "--predictions", tables[1])
    shares = (np.loadtxt(table, delimiter=",", skiprows=1, usecols=2) for table in tables)
    np.testing.assert_allclose(*shares, atol=2e-4)


@pytest.mark.parametrize(
    ("line", "path"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, path):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text("123\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert list(memory._cgroup_limits()) == [123]
    assert memory.free_bytes(torch.device("cpu")) < 123


def test_mapped_features_are_never_in_memory_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "_BLOCK_VALUES", 1 << 16)
    features = np.random.default_rng(0).random((256, 4000), np.float32)
    edges = np.transpose(BOARD.adjacency.nonzero())
    np.savez(tmp_path / "wide.npz", edges=edges, node_features=features, node_labels=BOARD.labels)
    dataset = datasets.load(tmp_path / "wide.npz", mapped=True)
    assert isinstance(dataset.features, np.memmap)
    recipe, logits = train.RECIPES["normalised"](2, hidden=4, epochs=1), []
    for each in (replace(dataset, features=features), dataset):
        tracemalloc.start()
        task = train.Task.from_dataset(each, recipe.scaling, batch_nodes=32)
        logits.append(train.run(recipe, task, SPLIT, 0).logits)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < features.nbytes / 2
    assert torch.equal(*logits)


def test_inference_borrows_no_more_memory_for_more_layers(monkeypatch):
    board, sizes = datasets.minesweeper(64, 64), {4: [], 64: []}
    features = scaling.ScaledFeatures(board, scaling.Scaling.fit(board, "standard"))
    for layers, seen in sizes.items():
        new = workspace._new_block
        with monkeypatch.context() as patch:
            patch.setattr(workspace, "_new_block", lambda n, s=seen, f=new: s.append(n) or f(n))
            bifurdgl.release_workspaces()
            model = PolyGNN(10, 32, 2, layers, input_layer="linear", keep=0.5, field=True)
            loop.whole_graph_logits(model, adjacency_of(board.adjacency), features)
    assert 0 < sum(sizes[64]) < 1.5 * sum(sizes[4])


def test_a_node_whose_in_edges_are_cut_still_counts_as_reached():
    ring = torch.stack([torch.arange(20), torch.arange(1, 21) % 20])
    graph, nodes, _ = pickle.loads(pickle.dumps(train.Parts(ring, 5)[0]))
    assert len(graph.edges().dst.unique()) < len(nodes)
    assert GraphConv(1, 1)(graph, torch.ones(len(nodes), 1)).isfinite().all()
