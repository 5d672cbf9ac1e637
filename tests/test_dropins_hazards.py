"""Inputs that have hurt users of graph layers, and the drop-ins' errors."""

import contextlib
import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.sparse
import torch
from internals import native_calls
from layer_cases import CASES, IDS, NODES, SQUARE, arguments, as_dgl, looped_edges, run, width
from torch.utils._python_dispatch import TorchDispatchMode

import bifurdgl
from bifurdgl import nn
from bifurdgl.graph import reader
from bifurdgl.ops import normalize

WEIGHTED = [case for case in CASES[SQUARE] if case[0] != "ChebConv"]


class Recorder(TorchDispatchMode):
    """Lists the ops that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("lambda_max", [[1.6], torch.tensor([1.6])], ids=["list", "tensor"])
def test_chebconv_looks_at_its_graph_once_in_1000_calls(dgl, lambda_max, monkeypatch):
    graph, feat = as_dgl(dgl, looped_edges(1000), 1000), torch.randn(1000, 2)
    layer, reading = nn.ChebConv(2, 2, 3), {"_local_scalar_dense", "index_add_", "min", "pow_"}
    expected = layer(graph, feat, lambda_max)
    monkeypatch.setattr(reader, "_read", None)
    monkeypatch.setattr(normalize, "_constant", None)
    with Recorder() as second, native_calls() as calls:
        layer(graph, feat, lambda_max)
    assert calls and second.names and not reading & set(second.names)
    assert all(torch.equal(layer(graph, feat, lambda_max), expected) for _ in range(998))


@pytest.mark.parametrize("bad", [0.0, -1.0, float("nan")])
@pytest.mark.parametrize("form", [list, torch.tensor])
def test_chebconv_refuses_a_lambda_that_is_not_positive(dgl, bad, form):
    batch = dgl.batch([dgl.graph(([0], [0])), dgl.graph(([0, 1], [1, 0]))])
    with pytest.raises(ValueError, match="lambda_max must be"):
        nn.ChebConv(1, 1, 2)(batch, torch.ones(3, 1), form([bad, 2.0]))


def test_chebconv_notices_a_changed_lambda_and_a_wrong_count():
    layer, feat, lambda_max = nn.ChebConv(1, 1, 2), torch.ones(NODES, 1), torch.ones(1)
    layer(looped_edges(), feat, lambda_max)
    with pytest.raises(ValueError, match="lambda_max must be positive"):
        layer(looped_edges(), feat, lambda_max.zero_())
    with pytest.raises(ValueError, match="lambda_max must have one value"):
        layer(looped_edges(), feat, [2, 2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_hub_of_70000_leaves_gets_their_mean(dgl, dtype):
    leaves = torch.arange(1, 70_001)
    graph = dgl.graph((leaves, torch.zeros_like(leaves)))
    layer = nn.GraphConv(2, 2, "right", weight=False, allow_zero_in_degree=True).to(dtype)
    assert layer(graph, torch.ones((70_001, 2), dtype=dtype))[0].tolist() == [1, 1]


def test_a_cached_sgconv_never_returns_another_inputs_rows(dgl):
    cached, plain = nn.SGConv(3, 2, k=2, cached=True), nn.SGConv(3, 2, k=2)
    plain.load_state_dict(cached.state_dict())

    def check(*inputs):
        torch.testing.assert_close(cached(*inputs), plain(*inputs))

    graph, feat = as_dgl(dgl, looped_edges()), torch.randn(NODES, 3)
    check(graph, feat)
    check(as_dgl(dgl, looped_edges(seed=1)), feat)
    check(as_dgl(dgl, looped_edges(9), 9), feat[:9])
    check(graph, feat)
    check(graph, feat.mul_(2))
    graph.add_edges([1, 2], [3, 4])
    check(graph, feat)
    for _ in range(2):
        check(graph, feat, torch.rand(graph.num_edges()) + 1)


def test_a_cached_sgconv_propagates_once_and_trains(dgl):
    graph, calls = as_dgl(dgl, looped_edges()), []
    graph.ndata["x"] = torch.randn(NODES, 3)
    layer = nn.SGConv(3, 2, cached=True, norm=lambda h: calls.append(h) or h)
    with torch.inference_mode():
        layer(graph, graph.ndata["x"])
    for _ in range(2):
        layer(graph, graph.ndata["x"]).sum().backward()
    assert len(calls) == 1
    layer.norm = None
    expected = layer(graph, graph.ndata["x"])
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(clone(graph, graph.ndata["x"]), expected)
    learned = graph.ndata["x"].clone().requires_grad_()
    first, second = (torch.autograd.grad(layer(graph, learned).sum(), learned) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_graphconv_takes_a_negative_weight(dgl):
    layer, graph = nn.GraphConv(1, 1, weight=False, bias=False), dgl.graph(([0, 1], [1, 0]))
    out = layer(graph, torch.tensor([[1.0], [2.0]]), edge_weight=torch.tensor([-1.0, 2.0]))
    assert out.flatten().tolist() == [4, -1]


@pytest.mark.parametrize(("name", "options"), WEIGHTED)
def test_weights_that_count_in_the_degrees_must_be_positive_scalars(dgl, name, options):
    layer, graph = getattr(nn, name)(**options), dgl.graph(([0, 1], [1, 0]))
    for weights in ([-1.0, 2.0], [0.0, 2.0], [float("nan"), 2.0], [[1.0], [2.0]]):
        with pytest.raises(dgl.DGLError, match="edge_weight must"):
            run(layer, graph, torch.ones(2, width(options)), torch.tensor(weights))


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_inputs_of_the_wrong_size_are_named(dgl, name, options):
    layer, edges = getattr(nn, name)(**options), looped_edges()
    graph, feat = bifurdgl.prepare(edges), torch.ones(NODES, width(options))
    with pytest.raises(ValueError, match=f"feat must have {NODES} rows"):
        run(layer, graph, feat[1:])
    if name not in ("APPNPConv", "GINConv"):
        with pytest.raises(ValueError, match="feat must have shape"):
            run(layer, graph, feat[:, 1:])
    if name != "ChebConv":
        with pytest.raises((ValueError, dgl.DGLError), match="edge_weight must have shape"):
            run(layer, graph, feat, torch.ones(edges.shape[1] - 1))


def test_appnp_keeps_the_shape_of_a_vector():
    layer, feat = nn.APPNPConv(3, 0.1), torch.randn(NODES)
    expected = layer(looped_edges(), feat[:, None])[:, 0]
    torch.testing.assert_close(layer(looped_edges(), feat), expected)


def test_a_bad_norm_is_a_dgl_error_or_without_dgl_a_value_error(dgl):
    with pytest.raises(dgl.DGLError, match="norm must be one of"):
        nn.GraphConv(1, 1, norm="sym")
    code = "import sys, bifurdgl; assert 'dgl' not in sys.modules; bifurdgl.nn.GraphConv(1, 1, 'x')"
    root = Path(bifurdgl.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert "ValueError: norm must be one of" in done.stderr


@pytest.mark.parametrize("writer", ["norm", "hook"])
def test_a_cached_sgconv_survives_a_write_to_its_result(writer):
    halve = torch.nn.LeakyReLU(0.5, inplace=True)
    layer = nn.SGConv(1, 1, cached=True, norm=halve if writer == "norm" else None)
    if writer == "hook":
        layer.fc.register_forward_pre_hook(lambda _, inputs: halve(inputs[0]))
    torch.nn.init.ones_(layer.fc.weight)
    graph, feat = bifurdgl.prepare(torch.tensor([[0], [0]])), -torch.ones(1, 1)
    assert [layer(graph, feat).item() for _ in range(3)] == [-0.5] * 3
    assert layer._cached_h is not None


def stored(edges, values):
    return scipy.sparse.coo_matrix((values, tuple(edges.numpy())), (NODES, NODES))


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_equal_matrices_give_equal_results_however_they_are_stored(name, options):
    layer, edges = getattr(nn, name)(**options).double(), looped_edges()
    feat = torch.randn(NODES, width(options), dtype=torch.float64)
    ones, padded = [1.0] * edges.shape[1], torch.cat([edges, torch.tensor([[3, 3], [7, 7]])], 1)
    forms = [stored(edges, ones), stored(edges, ones).tocsr(), stored(edges, ones) * (1 + 1e-9)]
    forms += [stored(padded, [*ones, 0, 0]), stored(padded, [*ones, 2, -2])]
    for matrix in forms:
        torch.testing.assert_close(run(layer, matrix, feat), run(layer, edges, feat))


def test_a_stored_zero_is_no_in_edge():
    matrix = scipy.sparse.coo_matrix(([1.0, 0.0], ([0, 0], [0, 1])), (2, 2))
    with pytest.raises(Exception, match="0-in-degree"):
        nn.SGConv(1, 1)(matrix, torch.ones(2, 1))


def test_lambda_max_is_of_the_matrix_that_chebconv_uses():
    edges = looped_edges()
    matrix = stored(edges, torch.rand(edges.shape[1]).numpy() + 0.1)
    layer = nn.ChebConv(NODES, NODES, 2, None, bias=False).double()
    identity = torch.eye(NODES, dtype=torch.float64)
    layer.linear.weight.data = torch.cat([identity, identity], 1)  # T₀ + T₁ is L where λ = 2
    values = torch.linalg.eigvals(layer(matrix, identity, [2]).detach())
    expected = values[values.abs().argmax()].real.item()
    assert bifurdgl.laplacian_lambda_max(matrix) == pytest.approx([expected], rel=1e-4)


RESIDUAL = [
    *CASES,
    *[(name, {"in_feats": 5, "out_feats": 5}) for name in ("GraphConv", "SGConv", "TAGConv")],
    ("GraphConv", {"in_feats": 5, "out_feats": 5, "weight": False, "activation": torch.tanh}),
    ("TAGConv", {"in_feats": 5, "out_feats": 5, "k": 0}),
    ("ChebConv", {"in_feats": 5, "out_feats": 5, "k": 3}),
    ("SAGEConv", {"in_feats": 5, "out_feats": 5, "aggregator_type": "mean", "feat_drop": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), RESIDUAL)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_input_may_be_overwritten_before_backward(name, options, weighted):
    layer, edges = getattr(nn, name)(**options), looped_edges()
    inputs = [torch.randn(NODES, width(options)), torch.rand(edges.shape[1]) + 0.5]
    leaves = [t.requires_grad_() for t in inputs[: 1 + weighted]]

    def gradients(add):
        torch.manual_seed(1)
        hidden, start = leaves[0] * 2, leaves[0].cos()
        given = arguments(layer, edges, hidden, *leaves[1:])
        out = layer(*given[:2], start, *given[3:]) if name == "GCN2Conv" else layer(*given)
        loss = add(hidden, out.sum(1, keepdim=True)).square().sum()
        return torch.autograd.grad(loss, [*leaves, *layer.parameters()], allow_unused=True)

    torch.testing.assert_close(gradients(torch.Tensor.add_), gradients(torch.add))


def test_a_leaf_may_take_the_output_of_a_bottleneck():
    steps = torch.nn.Linear(8, 2), torch.nn.Tanh(), torch.nn.Linear(2, 8)
    layer, feat = nn.GINConv(torch.nn.Sequential(*steps)), torch.randn(NODES, 8)
    totals = (
        add(h := feat.clone(), layer(looped_edges(), h)) for add in (torch.Tensor.add_, torch.add)
    )
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), steps[0].weight) for t in totals))


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_whole_numbers_are_features_too(dgl, name, options, dtype):
    layer, graph = getattr(nn, name)(**options), as_dgl(dgl, looped_edges())
    degrees = graph.in_degrees().unsqueeze(1).repeat(1, width(options)).to(dtype)
    torch.testing.assert_close(run(layer, graph, degrees), run(layer, graph, degrees.float()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.SGConv(9, 2),
        lambda: nn.TAGConv(9, 2, activation=torch.nn.ReLU()),
        lambda: nn.ChebConv(9, 2, 2, torch.nn.Tanh()),
        lambda: nn.APPNPConv(1, 0.1),
        lambda: nn.PolyConv(9, 2, activation=torch.nn.Tanh()),
    ],
)
@pytest.mark.parametrize("way", ["global hook", "own forward", "class's forward"])
def test_an_inner_module_that_is_watched_is_called(make, way, monkeypatch):
    layer, called = make(), []
    children = list(layer.children())

    def recording(forward, module):
        return lambda *inputs: called.append(module) or forward(*inputs)

    with contextlib.ExitStack() as undo:
        if way == "global hook":
            hook = torch.nn.modules.module.register_module_forward_hook
            undo.enter_context(hook(lambda module, *_: called.append(module)))
        for child in children if way != "global hook" else []:
            owner = child if way == "own forward" else type(child)
            monkeypatch.setattr(owner, "forward", recording(owner.forward, child))
        run(layer, looped_edges(), torch.randn(NODES, 9))
    assert children and set(children) <= set(called)
