"""Inputs that have hurt users of graph layers, and the drop-ins' errors."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layer_cases import CASES, IDS, NODES, as_dgl, looped_edges, run, width
from torch.utils._python_dispatch import TorchDispatchMode

import bifurdgl
from bifurdgl import nn

WEIGHTED = [case for case in CASES if case[0] not in ("GraphConv", "ChebConv")]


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
    with Recorder() as first:
        expected = layer(graph, feat, lambda_max)
    assert reading & set(first.names)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    monkeypatch.setattr(type(graph), "edges", None)
    with Recorder() as second:
        layer(graph, feat, lambda_max)
    assert not reading & set(second.names)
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
    if name != "APPNPConv":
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
