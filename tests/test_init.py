import copy
import math

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bifurdgl
from bifurdgl import filters, reference, spectrum, theory, train
from bifurdgl.init import SCHEMES, critical_
from bifurdgl.nn import PolyConv, PolyGNN, PolyStack

NODES = 40
_edges = torch.randint(NODES, (2, 120), generator=torch.Generator().manual_seed(0))
DIRECTED = torch.cat([_edges, torch.arange(NODES).repeat(2, 1)], 1)
GRAPH = torch.cat([DIRECTED, DIRECTED.flip(0)], 1)


def radius(matrix):
    return float(torch.linalg.eigvals(matrix.detach().cpu().double()).abs().max())


def filter_radius(coeffs, graph=GRAPH, **options):
    identity = torch.eye(NODES, dtype=torch.float64)
    return radius(reference.poly_aggregate(graph, identity, coeffs.cpu().double(), **options))


@pytest.mark.parametrize("scheme", ["orthogonal", "identity"])
def test_every_layer_is_critical(scheme, device):
    stack = PolyStack(8, 3, order=2).to(device)
    nn.init.normal_(stack.coeffs)
    critical_(stack, GRAPH, 0.2, scheme)
    for weight, coeffs in zip(stack.weight, stack.coeffs, strict=True):
        assert radius(weight) * filter_radius(coeffs) == pytest.approx(math.sqrt(1.2), rel=1e-4)
        square = (weight @ weight.T).cpu()
        assert torch.allclose(square, square[0, 0] * torch.eye(8), atol=1e-5)


@pytest.mark.parametrize("graph", [GRAPH, DIRECTED])
@pytest.mark.parametrize(
    ("basis", "norm"), [("legendre", "right"), ("bernstein", "none"), ("chebyshev", "left")]
)
def test_bases_norms_weights_and_a_custom_activation(graph, basis, norm):
    layer = PolyConv(6, 6, 3, lambda z: 3 * z.tanh(), basis=basis, norm=norm, coeffs=torch.randn(4))
    options = {"edge_weight": torch.rand(graph.shape[1])}
    critical_(layer, graph, 0, **options)
    expected = filter_radius(layer.coeffs, graph, basis=basis, norm=norm, **options)
    assert 3 * radius(layer.weight) * expected == pytest.approx(1, rel=1e-4)


def test_ginibre_has_the_papers_variance():
    layer = PolyConv(300, 200, coeffs=(0, 2))
    critical_(layer, GRAPH, 0.3, "ginibre")
    assert layer.weight.var().item() == pytest.approx(1.3 / (300 * 4), rel=0.02)


def test_a_shared_weight_meets_the_geometric_mean():
    stack = PolyStack(4, 2, share_weight=True)
    stack.coeffs.data = torch.tensor([[0.0, 1], [0, 4]])
    critical_(stack, GRAPH, 0)
    assert radius(stack.weight[0]) == pytest.approx(0.5)
    tied = nn.ModuleList([PolyConv(4, 4, coeffs=(0, 1)), PolyConv(4, 4, coeffs=(0, 9))])
    tied[1].weight = tied[0].weight
    critical_(tied, GRAPH, 0)
    assert radius(tied[0].weight) == pytest.approx(1 / 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_other_shapes_and_precisions(shape, dtype):
    layer = PolyConv(*shape, coeffs=(0, 1)).to(dtype)
    assert critical_(layer, GRAPH, 0.44, "identity").set["PolyConv"].scheme == "orthogonal"
    singular = torch.linalg.svdvals(layer.weight.detach().double()).tolist()
    assert singular == pytest.approx([1.2] * 4, rel=4 * torch.finfo(dtype).eps + 1e-14)


def test_each_distinct_filter_is_solved_once(monkeypatch):
    calls, solve = [], spectrum.mode.lanczos
    monkeypatch.setattr(spectrum.mode, "lanczos", lambda *a: calls.append(a) or solve(*a))
    critical_(PolyGNN(5, 4, 2, 64, coeffs=(1, -1)), GRAPH)
    assert len(calls) == 1
    stack = PolyStack(4, 64)
    nn.init.normal_(stack.coeffs)
    critical_(stack, GRAPH)
    assert len(calls) == 2


@pytest.mark.parametrize("source", ["dgl", "ours"])
def test_a_users_model_of_graph_convs(source, dgl):
    conv = dgl.nn.GraphConv if source == "dgl" else bifurdgl.nn.GraphConv
    graph, weights = dgl.graph(tuple(GRAPH)), torch.rand(GRAPH.shape[1])
    model = nn.ModuleDict(
        {
            "plain": conv(5, 5, norm="none", activation=torch.sin),
            "leaky": conv(5, 5, activation=nn.PReLU(5)),
            "bare": conv(5, 5, weight=False),
            "head": nn.Linear(5, 2),
        }
    )
    head = model["head"].weight.clone()
    for edge_weight in (None, weights):
        report = critical_(model, graph, 0.21, edge_weight=edge_weight)
        assert list(report.set) == ["plain", "leaky"]
        for name in report.set:
            matrix = conv(NODES, NODES, model[name]._norm, weight=False, bias=False)
            gain = radius(matrix(graph, torch.eye(NODES), edge_weight=edge_weight))
            slope = math.sqrt((1 + 0.25**2) / 2) if name == "leaky" else 1
            assert slope * gain * radius(model[name].weight) == pytest.approx(1.1, rel=1e-4)
    assert set(report.skipped) == {"leaky._activation", "bare", "head"}
    assert "skipped head" in str(report)
    assert torch.equal(head, model["head"].weight)


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (PolyConv(3, 3, coeffs=(0, 0)), {}, r"last.*P\(A\) is zero"),
        (PolyConv(3, 3, activation=torch.sigmoid), {}, r"last.*φ\(0\) = 0.5"),
        (PolyConv(3, 3, activation=torch.square), {}, "last.*slope"),
        (PolyConv(3, 3, coeffs=(0, 1e-7)).half(), {}, "last.*float16"),
        (PolyConv(3, 3), {"delta": -1}, "delta"),
        (PolyConv(3, 3), {"scheme": "he"}, "scheme"),
    ],
)
def test_a_refusal_changes_nothing(last, options, message):
    model = nn.ModuleDict({"first": PolyStack(3, 2), "last": last})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        critical_(model, GRAPH, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_without_graph_layers_is_refused():
    with pytest.raises(ValueError, match="Linear without one"):
        critical_(nn.Linear(2, 2), GRAPH)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_generator_makes_it_repeatable(scheme):
    stacks = PolyStack(4, 2), PolyStack(4, 2)
    for stack in stacks:
        critical_(stack, GRAPH, scheme=scheme, generator=torch.Generator().manual_seed(1))
    assert torch.equal(stacks[0].weight, stacks[1].weight)


def looped(graph):
    return nx.to_scipy_sparse_array(nx.compose(graph, nx.Graph((n, n) for n in graph)), dtype=float)


LARGE = looped(nx.barabasi_albert_graph(450, 3, seed=0))  # too large for dense eigenvalues


def spectrum_of(graph, nodes, norm="both"):
    matrix = reference.poly_aggregate(graph, torch.eye(nodes).double(), (0, 1), norm=norm).numpy()
    return (
        np.linalg.eigvalsh(matrix) if np.allclose(matrix, matrix.T) else np.linalg.eigvals(matrix)
    )


def gain_by_definition(stack, points):
    """For a stack in the monomial basis whose activation has a slope of 1."""
    weights, coeffs = (p.detach().double().numpy() for p in (stack.weight, stack.coeffs))
    period, identity = stack.period or stack.num_layers, np.eye(stack.feats)
    product = identity
    for layer in range(period):
        thetas = enumerate(coeffs[layer % len(coeffs)])
        response = sum(theta * points[:, None, None] ** k for k, theta in thetas)
        product = product @ (
            stack.keep * identity + stack.step * weights[layer % len(weights)] * response
        )
    return np.abs(np.linalg.eigvals(product)).max() ** (1 / period)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    keep=st.sampled_from([0.5, 0.9, -0.3, 0.0]),
    step=st.sampled_from([0.5, 1.0, -2.0]),
    channel_filter=st.booleans(),
    sharing=st.sampled_from([{"period": 1}, {"period": 2}, {"period": 3}, {"share_weight": True}]),
    order=st.integers(1, 3),
    scheme=st.sampled_from(["orthogonal", "identity"]),
    graph=st.sampled_from([GRAPH, DIRECTED]),
)
def test_a_general_stack_is_critical(keep, step, channel_filter, sharing, order, scheme, graph):
    stack = PolyStack(5, 6, order, keep=keep, step=step, channel_filter=channel_filter, **sharing)
    nn.init.normal_(stack.coeffs)
    points = spectrum_of(graph, NODES)
    assert theory.layer_gain(stack, graph) == pytest.approx(gain_by_definition(stack, points), 1e-4)
    assert not critical_(stack, graph, 0.21, scheme).set["PolyStack"].note
    assert gain_by_definition(stack, points) == pytest.approx(1.1, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "coeffs"),
    [
        ({"keep": 0.5, "step": 0.5, "period": 2, "channel_filter": True}, None),
        ({"keep": 0.5, "channel_filter": True, "norm": "right"}, None),
        ({"keep": 0.5, "period": 1}, (1, 0.2, -1)),  # peaks inside the spectrum
        ({"keep": 0.5, "period": 1}, (0.1, 1.8, -1)),  # peaks in the gap below 1
    ],
)
def test_a_general_stack_on_a_large_graph(options, coeffs):
    stack = PolyStack(6, 12, 2, coeffs=coeffs, **options)
    if coeffs is None:
        nn.init.normal_(stack.coeffs)
    critical_(stack, LARGE, 0.21, "ginibre")
    assert gain_by_definition(stack, spectrum_of(LARGE, 450)) == pytest.approx(1.1, rel=3e-4)


def test_a_general_stack_on_a_large_directed_graph():
    loops = torch.arange(420).repeat(2, 1)
    graph = torch.cat([torch.randint(420, (2, 1500)), loops], 1)
    stack = PolyStack(6, 4, keep=0.5, step=0.5, period=2, channel_filter=True)
    nn.init.normal_(stack.coeffs)
    critical_(stack, graph, 0.21)
    assert gain_by_definition(stack, spectrum_of(graph, 420)) == pytest.approx(1.1, rel=5e-3)


def test_a_deep_stack_is_tried_at_few_eigenvalues(monkeypatch):
    counts, gains = [], theory.gain.Tangent.gains
    monkeypatch.setattr(
        theory.gain.Tangent, "gains", lambda self, at: counts.append(len(at)) or gains(self, at)
    )
    critical_(PolyStack(64, 256, keep=0.5, step=0.5), LARGE)
    assert 0 < sum(counts) <= 100


def growth(stack, layers, graph=LARGE, size=1e-20):
    """Per layer, over the later half of `layers` calls."""
    norms, feat = [], size * torch.randn(graph.shape[0], stack.weight.shape[-1]).double()
    for _ in range(layers):
        norms.append((feat := stack(graph, feat).detach()).norm().item())
    return (norms[-1] / norms[layers // 2 - 1]) ** (2 / layers / stack.num_layers)


def test_the_gain_is_how_fast_a_faint_signal_grows():
    stack = PolyStack(8, 64, keep=0.5, step=0.5, period=2, channel_filter=True).double()
    nn.init.normal_(stack.coeffs)
    critical_(stack, LARGE, 0.05)
    assert theory.layer_gain(stack, LARGE) == pytest.approx(math.sqrt(1.05), rel=1e-4)
    assert growth(stack, 16) == pytest.approx(math.sqrt(1.05), rel=5e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": nn.LeakyReLU(0.4)},
        {"coeffs": (0.5, -0.5)},
        {"keep": 0.5, "step": 0.5},
        {"share_weight": True},
        {"period": 2, "channel_filter": True},
    ],
)
@pytest.mark.parametrize("scheme", ["orthogonal", "identity"])
def test_a_kink_counts_for_the_power_that_it_passes(options, scheme):
    graph = looped(nx.barabasi_albert_graph(60, 3, seed=0))
    stack = PolyStack(64, 48, **{"activation": "relu", "coeffs": (0, 1)} | options).double()
    critical_(stack, graph, 0, scheme)
    assert growth(stack, 2, graph, 1.0) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("activation", ["sin", "relu"])
@pytest.mark.parametrize("scheme", ["orthogonal", "identity"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": 1.0}, "no scale of W is critical"),
        ({"keep": 1.0, "step": 0.1, "period": 2}, "no scale of W is critical"),
        ({"feature_norm": "layer"}, "cancels"),
        ({"feature_norm": "batch"}, "cancels"),
        ({"feature_norm": "batch", "keep": 1.0}, "norm_weight"),
        ({"feature_norm": "layer", "keep": 1.0}, "norm_weight"),
    ],
)
def test_residual_and_normalised_stacks_stay_steady(options, words, scheme, activation):
    stack, feat = PolyStack(16, 256, activation=activation, **options), torch.randn(NODES, 16)
    assert words in str(critical_(stack, GRAPH, scheme=scheme))
    sizes = stack(GRAPH, feat, all_layers=True).flatten(1).norm(dim=1) / feat.norm()
    assert 0.3 < sizes.min() <= sizes.max() < 3


def test_the_report_says_what_else_stands_in_the_way():
    stack = PolyStack(4, 8, keep=0.9, step=0.1)
    assert "less gain than keep=0.9" in str(critical_(stack, GRAPH, -0.5))
    assert theory.layer_gain(stack, GRAPH) == pytest.approx(0.95, rel=1e-4)
    assert "no effect" in str(critical_(PolyStack(4, 2, keep=0.5, step=0), GRAPH))
    assert "steeper" in str(critical_(PolyStack(4, 2, activation=nn.GELU()), GRAPH))
    assert "rough mode" in str(critical_(PolyConv(4, 4, 1, "relu", coeffs=(1, -1)), GRAPH))
    stack = PolyStack(4, 2)
    stack.coeffs.data = torch.stack([filters.low_pass(1), filters.high_pass(1)]).float()
    note = critical_(stack, GRAPH, 0).set["PolyStack"].note
    assert f"passes on {theory.layer_gain(stack, GRAPH):.3g} of that" in note


def test_a_conv_with_a_filter_for_each_column():
    square, wide = (PolyConv(5, width, channel_filter=True) for width in (5, 9))
    points = torch.from_numpy(spectrum_of(GRAPH, NODES)).float()[:, None]
    for conv in (square, wide):
        nn.init.normal_(conv.coeffs)
        critical_(conv, GRAPH, 0.21)
    responses = [(conv.coeffs[0] + points * conv.coeffs[1]).detach() for conv in (square, wide)]
    assert radius(square.weight * responses[0][:, None]) == pytest.approx(1.1, rel=1e-4)
    power = responses[1].square().mean(1).max() * wide.weight.square().sum() / 5
    assert power.item() == pytest.approx(1.21, rel=1e-4)


@pytest.mark.parametrize("source", ["dgl", "ours"])
@pytest.mark.parametrize("kind", ["GraphConv", "mean", "gcn", "GCN2Conv", "outside"])
def test_deep_relu_networks_keep_their_signal(kind, source, dgl):
    layers, graph = dgl.nn if source == "dgl" else bifurdgl.nn, dgl.graph(tuple(GRAPH))
    inner, outer = (None, torch.relu) if kind == "outside" else (torch.relu, None)

    def make(depth):
        if kind == "GCN2Conv":
            return layers.GCN2Conv(64, depth + 1, activation=inner)
        if kind in ("mean", "gcn"):
            return layers.SAGEConv(64, 64, kind, bias=False, activation=inner)
        return layers.GraphConv(64, 64, activation=inner)

    model = nn.ModuleList(map(make, range(32)))
    report = critical_(model, graph, activation=outer)
    assert (len(report.set), report.skipped) == (32, {})
    feat = start = torch.rand(NODES, 64)
    for conv in model:
        feat = conv(graph, feat, *[start][: kind == "GCN2Conv"]).relu()
    assert 0.1 < feat.norm() / start.norm() < 10


@pytest.mark.parametrize("aggregator", ["mean", "gcn"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_sage_conv_is_critical(aggregator, is_weighted, dgl):
    conv, graph = dgl.nn.SAGEConv(3, 3, aggregator), dgl.graph(tuple(DIRECTED))
    weights = 2 * torch.rand(graph.num_edges()) if is_weighted else None
    assert "pass activation=" in str(critical_(conv, graph, 0.21, edge_weight=weights))
    zero = torch.zeros(NODES, 3)
    jacobian = torch.autograd.functional.jacobian(lambda x: conv(graph, x, weights), zero)
    assert radius(jacobian.view(3 * NODES, -1)) == pytest.approx(1.1, rel=2e-4)


def test_other_aggregators_get_advice():
    with pytest.raises(ValueError, match="use 'mean' or 'gcn'"):
        critical_(bifurdgl.nn.SAGEConv(3, 3, "pool"), GRAPH)


@pytest.mark.parametrize("form", ["list", "pairs", "loader", "labelled loader", "generator"])
def test_the_graph_with_the_largest_gain_decides(form, dgl):
    graphs = [dgl.from_networkx(nx.complete_graph(size)) for size in (3, 6, 4)]
    pairs = [(graph, torch.tensor(0)) for graph in graphs]
    given = {
        "list": graphs,
        "pairs": pairs,
        "loader": dgl.dataloading.GraphDataLoader(graphs, batch_size=2, shuffle=True),
        "labelled loader": dgl.dataloading.GraphDataLoader(pairs, batch_size=2),
        "generator": (graph.adj_external(scipy_fmt="csr") for graph in graphs),
    }[form]
    stack = PolyStack(3, 2, coeffs=(0, 1), norm="none")
    critical_(stack, given, 0)
    gains = [theory.layer_gain(stack, graph) for graph in graphs]
    assert gains == pytest.approx([2 / 5, 1, 3 / 5], rel=1e-4)


def test_several_graphs_with_weights():
    pair, conv = torch.tensor([[0, 1], [1, 0]]), PolyConv(3, 3, coeffs=(0, 1), norm="none")
    graphs, weights = [pair, 3 * looped(nx.empty_graph(1))], [torch.full((2,), 4.0), torch.ones(1)]
    assert critical_(conv, graphs).set["PolyConv"].radius == pytest.approx([3])
    assert critical_(conv, graphs, edge_weight=weights).set["PolyConv"].radius == pytest.approx([4])


@pytest.mark.parametrize(
    ("graphs", "options", "message"),
    [
        ([], {}, "empty list"),
        ([GRAPH, "cora"], {}, "got str.*item 1"),
        (nx.path_graph(3), {}, "must be a DGLGraph.*item 0 of the Graph"),
        ([GRAPH], {"edge_weight": []}, "each of 1 graphs, got 0"),
        ([GRAPH], {"edge_weight": [torch.ones(2)]}, r"edge_weight\[0\] must have shape"),
        ([GRAPH], {"num_nodes": 50}, "num_nodes must be None"),
    ],
)
def test_bad_lists_of_graphs(graphs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        critical_(PolyStack(3, 2), graphs, **options)


def test_stacks_without_a_gain():
    with pytest.raises(TypeError, match=r"pass its \.stack"):
        theory.layer_gain(PolyGNN(3, 3, 2, 4), GRAPH)
    with pytest.raises(theory.AssumptionError, match="feature_norm"):
        theory.layer_gain(PolyStack(3, 2, feature_norm="layer"), GRAPH)
    with pytest.raises(ValueError, match="square"):
        theory.layer_gain(PolyConv(3, 2), GRAPH)


def test_the_papers_recipes_keep_its_variance_for_relu():
    dataset = bifurdgl.datasets.contextual_block_model(60)
    task, split = train.Task.from_dataset(dataset, "none"), train.choose_split(dataset, "random", 0)
    recipes = {
        1.3: train.recipe.ginibre(8, activation="relu", epochs=0),
        2.0: train.recipe.relu_gcn(8, epochs=0),
        1.0: train.recipe.shallow(8, activation="relu", epochs=0),
    }
    for variance, recipe in recipes.items():
        weight = train.run(recipe, task, split, 0).model.stack.weight
        assert 64 * weight.var().item() == pytest.approx(variance, rel=0.04)
