"""Each drop-in against the DGL layer of the same name, with shared weights."""

import inspect
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_cases import CASES, IDS, NODES, as_dgl, looped_edges, run, width
from samples import TOLERANCE, assert_as_near_as_stock, assert_matches_reference, assert_near

import bifurdgl
from bifurdgl import nn

each_case = pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
CPU = torch.device("cpu")


@pytest.fixture
def graph(dgl):
    return as_dgl(dgl, looped_edges())


def pair(dgl, name, options):
    """Our layer and DGL's, with the same random parameters."""
    ours, theirs = getattr(nn, name)(**options), getattr(dgl.nn, name)(**options)
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.4)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def compare(dgl, name, options, graph, shape, dtype=torch.float64, weights=None, fixed=False):
    ours, theirs = pair(dgl, name, options)
    inputs = {"feat": torch.randn(shape), **dict(theirs.named_parameters())}
    for buffer in ours.buffers():
        buffer.data = buffer.to(dtype)
    mine, exact = partial(run, ours, graph), partial(run, theirs.double(), graph)
    if weights is not None and name != "ChebConv":
        inputs["edge_weight"] = weights
    elif name == "APPNPConv":  # DGL's own unit weights are float32
        exact = partial(exact, edge_weight=torch.ones(graph.num_edges(), dtype=torch.float64))
    if fixed and len(inputs) > 1:
        feat = inputs.pop("feat").to(dtype)
        mine, exact = partial(mine, feat), partial(exact, feat.double())
    assert_matches_reference(mine, exact, inputs, CPU, dtype)


@each_case
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_values_and_gradients(dgl, graph, name, options, weighted, dtype):
    weights = torch.rand(graph.num_edges()) + 0.1 if weighted else None
    compare(dgl, name, options, graph, (NODES, width(options)), dtype, weights)


@given(data=st.data())
def test_random_layers(dgl, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    seed, nodes = pick(*range(50)), pick(1, 2, 9, 40)
    torch.manual_seed(seed)
    graph = as_dgl(dgl, looped_edges(nodes, seed), nodes).astype(pick(torch.int32, torch.int64))
    name = pick(*sorted({name for name, _ in CASES}))
    offered = {
        "in_feats": pick(1, 6, 17),
        "out_feats": pick(1, 6, 17),
        "k": pick(0, 1, 2, 5) + (name == "ChebConv"),
        "norm": pick("both", "left", "right", "none") if name == "GraphConv" else pick(None, abs),
        "bias": pick(True, False),
        "activation": pick(None, torch.sin, torch.nn.ReLU(), torch.nn.PReLU(), torch.sigmoid),
        "alpha": pick(0.0, 0.3, 1.0),
        "aggregator_type": pick("mean", "gcn" if name == "SAGEConv" else "sum"),
        "init_eps": pick(0, -1, 0.25),
        "learn_eps": pick(True, False),
        "layer": pick(1, 7),
        "lambda_": pick(0.5, 3),
        "project_initial_features": pick(True, False),
    }
    accepted = inspect.signature(getattr(nn, name)).parameters
    options = {key: value for key, value in offered.items() if key in accepted}
    weights = pick(None, torch.rand(graph.num_edges()) + 0.1)
    shape = nodes, width(options)
    compare(dgl, name, options, graph, shape, weights=weights, fixed=pick(True, False))


@each_case
def test_signatures_attributes_and_seeded_values(dgl, name, options):
    layers, kinds = [], [getattr(nn, name), getattr(dgl.nn, name)]
    for kind in kinds:
        torch.manual_seed(5)
        layers.append((kind(**options), torch.rand(1)))
    (ours, our_draw), (theirs, their_draw) = layers
    assert our_draw == their_draw
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert vars(theirs).keys() <= vars(ours).keys()
    for method in ("__init__", "forward"):
        mine, dgls = (inspect.signature(getattr(kind, method)).parameters for kind in kinds)
        assert [(p.name, p.default) for p in mine.values()] == [
            (p.name, p.default) for p in dgls.values()
        ]


@each_case
def test_layers_print_and_pickle_and_leave_the_graph_alone(graph, name, options):
    layer, feat = getattr(nn, name)(**options), torch.randn(NODES, width(options))
    out = run(layer, graph, feat)
    assert repr(layer).startswith(name)
    assert torch.equal(run(pickle.loads(pickle.dumps(layer)), graph, feat), out)
    assert not graph.ndata and not graph.edata


@each_case
def test_any_kind_of_graph(graph, name, options):
    layer, feat = getattr(nn, name)(**options), torch.randn(NODES, width(options))
    expected = run(layer, graph, feat).double()
    edges = looped_edges()
    matrix = graph.adj_external(scipy_fmt="coo")
    for other in (edges, bifurdgl.prepare(edges), matrix, graph.formats("csc")):
        assert_near(run(layer, other, feat), expected, TOLERANCE[torch.float32])


@each_case
def test_a_batch_axis_as_long_as_the_node_axis(graph, name, options):
    layer = getattr(nn, name)(**options).double()
    feat = torch.randn(NODES, NODES, width(options), dtype=torch.float64)
    expected = torch.stack([run(layer, graph, sample) for sample in feat.unbind(1)], 1)
    assert_near(run(layer, graph, feat), expected, TOLERANCE[torch.float64])


@each_case
@pytest.mark.parametrize("nodes", [0, 3])
def test_graphs_without_edges(dgl, name, options, nodes):
    graph, layers = dgl.graph(([], []), num_nodes=nodes), pair(dgl, name, options)
    feat = torch.randn(nodes, width(options))
    for layer in layers:
        if hasattr(layers[1], "set_allow_zero_in_degree"):
            if nodes:
                with pytest.raises(dgl.DGLError, match="0-in-degree"):
                    run(layer, graph, feat)
            layer.set_allow_zero_in_degree(True)
    torch.testing.assert_close(*(run(layer, graph, feat) for layer in layers))


@each_case
def test_autocast_with_single_precision_edge_weights(dgl, graph, name, options):
    ours, theirs = pair(dgl, name, options)
    inputs = [torch.randn(NODES, width(options)), torch.rand(graph.num_edges()) + 0.1]

    def results(layer, dtype):
        tensors = [*inputs, *(p for _, p in sorted(layer.named_parameters()))]
        leaves = [t.detach().to(dtype).requires_grad_() for t in tensors]
        # In DGL's run, the copies stand for autocast's casts.
        feat, edge_weight, *values = (leaf.clone() for leaf in leaves)
        parameters = dict(zip(sorted(dict(layer.named_parameters())), values, strict=True))
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=layer is ours):
            out = run(layer, graph, feat, edge_weight, **parameters)
        return out, *torch.autograd.grad(out.sum(), leaves, allow_unused=True)

    out, *grads = results(ours, torch.float32)
    assert out.dtype == (torch.float32 if name in ("APPNPConv", "GINConv") else torch.bfloat16)
    assert {grad.dtype for grad in grads if grad is not None} == {torch.float32}
    assert_as_near_as_stock([out, *grads], partial(results, theirs, torch.float64), torch.bfloat16)


@pytest.mark.parametrize(("sizes", "channels"), [((6, 3), 3), ((3, 6), 3), ((4, 4), 4)])
@pytest.mark.parametrize("form", ["F", "1", "11", "B1", "BF"])
def test_graphconv_takes_weights_for_each_channel(dgl, graph, sizes, channels, form):
    options = {"in_feats": sizes[0], "out_feats": sizes[1], "activation": torch.tanh}
    axes = [{"F": channels, "B": 2, "1": 1}[axis] for axis in form]
    weights = torch.randn(graph.num_edges(), *axes)
    compare(dgl, "GraphConv", options, graph, (NODES, 2, sizes[0]), weights=weights)


def test_graphconv_takes_an_external_weight_or_none(dgl, graph):
    layers = pair(dgl, "GraphConv", {"in_feats": 5, "out_feats": 5, "weight": False})
    feat, weight = torch.randn(NODES, 5), torch.randn(5, 5)
    for external in (weight, None):
        torch.testing.assert_close(*(layer(graph, feat, external) for layer in layers))
    with pytest.raises(dgl.DGLError, match="weight=False"):
        nn.GraphConv(5, 5)(graph, feat, weight)
    with pytest.raises(ValueError, match="bias must broadcast"):
        layers[0](graph, feat[:, :4])


@pytest.mark.parametrize("sizes", [(9, 2), (2, 9)])
@pytest.mark.parametrize("form", ["list", "vector", "column"])
def test_chebconv_takes_a_lambda_for_each_graph(dgl, sizes, form):
    batch = dgl.batch([as_dgl(dgl, looped_edges(n), n) for n in (4, 11, 8)])
    layers = pair(dgl, "ChebConv", {"in_feats": sizes[0], "out_feats": sizes[1], "k": 5})
    lambdas = torch.tensor([1.3, 2.0, 1.7])
    inputs = {"feat": torch.randn(NODES, sizes[0])}
    calls = [partial(layer.double(), batch) for layer in layers]
    if form == "list":
        calls = [partial(call, lambda_max=[1.3, 2.0, 1.7]) for call in calls]
    else:
        inputs["lambda_max"] = lambdas if form == "vector" else lambdas[:, None]
    assert_matches_reference(*calls, inputs, CPU, torch.float64)


@pytest.mark.parametrize("sizes", [(9, 2), (2, 9)])
def test_chebconv_warns_and_uses_two(dgl, graph, sizes):
    ours, theirs = pair(dgl, "ChebConv", {"in_feats": sizes[0], "out_feats": sizes[1], "k": 4})
    feat = torch.randn(NODES, sizes[0])
    expected = theirs(graph, feat, [2])
    with pytest.warns(dgl.base.DGLWarning, match="lambda_max"):
        torch.testing.assert_close(ours(graph, feat), expected)
    for two in (2, (2.0,), torch.tensor([2.0]).numpy(), torch.tensor(2.0)):
        torch.testing.assert_close(ours(graph, feat, two), expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_appnp_drops_the_edges_that_dgl_drops(dgl, graph, weighted):
    layers = pair(dgl, "APPNPConv", {"k": 3, "alpha": 0.1, "edge_drop": 0.4})
    feat, weights = torch.randn(NODES, 4), torch.rand(graph.num_edges()) + 0.1
    for training in (True, False):
        outs = []
        for layer in layers:
            torch.manual_seed(2)
            outs.append(layer.train(training)(graph, feat, weights if weighted else None))
        torch.testing.assert_close(*outs)


def test_gcn2conv_reads_the_first_rows_of_feat_0(dgl, graph):
    layers = pair(dgl, "GCN2Conv", {"in_feats": 4, "layer": 3})
    feat, feat_0 = torch.randn(NODES, 4), torch.randn(NODES + 5, 4)
    torch.testing.assert_close(*(layer(graph, feat, feat_0) for layer in layers))
    with pytest.raises(ValueError, match="feat_0 must"):
        layers[0](graph, feat, feat_0[:7])


@pytest.mark.parametrize("name", ["SGConv", "TAGConv", "ChebConv"])
def test_a_hook_on_the_linear_layer_is_called(dgl, graph, name):
    layers = pair(dgl, name, {"in_feats": 9, "out_feats": 2, "k": 2})
    for layer in layers:
        next(layer.children()).register_forward_hook(lambda module, inputs, out: 3 * out)
    feat = torch.randn(NODES, 9)
    torch.testing.assert_close(*(run(layer, graph, feat) for layer in layers))
