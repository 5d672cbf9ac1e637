"""Networks written with DGL's own layers equal their PolyStack forms."""

import pytest
import torch
from general_cases import only_fused
from layer_cases import NODES, as_dgl, looped_edges

from bifurdgl.nn import PolyStack

WIDTH, LAYERS = 6, 5
GCN = {"activation": "relu", "bias": True, "coeffs": [0, 1], "learn_filter": False}


@pytest.fixture(autouse=True)
def double_precision():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def stacked(modules, name):
    return torch.stack([getattr(module, name) for module in modules])


def with_random_parameters(modules):
    modules = torch.nn.ModuleList(modules)
    for parameter in modules.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return modules


def assert_same_network(theirs, ours, modules):
    """Both are functions of the features, and take their parameters from `modules`."""
    feat = torch.randn(NODES, WIDTH, requires_grad=True)

    def results(network):
        out = network(feat)
        return out, torch.autograd.grad(out.sin().sum(), [feat, *modules.parameters()])

    expected = results(theirs)
    with only_fused() as calls:
        torch.testing.assert_close(results(ours), expected)
    assert calls.count("forward") == calls.count("backward") == 1


def test_a_resgcn_with_batch_norm(dgl):
    graph = as_dgl(dgl, looped_edges())
    convs = with_random_parameters(dgl.nn.GraphConv(WIDTH, WIDTH) for _ in range(LAYERS))
    norms = with_random_parameters(torch.nn.BatchNorm1d(WIDTH) for _ in range(LAYERS))
    stack = PolyStack(WIDTH, LAYERS, keep=1, feature_norm="batch", **GCN)

    def theirs(feat):
        for conv, norm in zip(convs, norms, strict=True):
            feat = feat + norm(conv(graph, feat)).relu()
        return feat

    def ours(feat):
        state = {name: stacked(convs, name) for name in ("weight", "bias")}
        state |= {f"norm_{name}": stacked(norms, name) for name in ("weight", "bias")}
        return torch.func.functional_call(stack, state, (graph, feat))

    for training in (True, True, False):
        norms.train(training)
        stack.train(training)
        assert_same_network(theirs, ours, convs + norms)
        for name in ("running_mean", "running_var"):
            torch.testing.assert_close(getattr(stack, name), stacked(norms, name))
        assert stack.num_batches_tracked == norms[0].num_batches_tracked


def test_a_gcnii(dgl):
    # GCN2Conv takes in-degrees on both sides, so its graph must be symmetric.
    graph, alpha = as_dgl(dgl, torch.cat([looped_edges(), looped_edges().flip(0)], 1)), 0.2
    convs = with_random_parameters(
        dgl.nn.GCN2Conv(WIDTH, layer + 1, alpha, activation=torch.relu) for layer in range(LAYERS)
    )
    stack = PolyStack(WIDTH, LAYERS, **GCN | {"coeffs": [0, 1 - alpha]})

    def theirs(first):
        feat = first
        for conv in convs:
            feat = conv(graph, feat, first)
        return feat

    def ours(first):
        weight = torch.stack([torch.eye(WIDTH).lerp(conv.weight1, conv.beta) for conv in convs])
        state = {"weight": weight, "bias": stacked(convs, "bias")}
        field = alpha * first @ weight
        return torch.func.functional_call(stack, state, (graph, first), {"field": field})

    assert_same_network(theirs, ours, convs)


@pytest.mark.parametrize("mode", ["cat", "max", "lstm"])
def test_a_jumping_knowledge_network(dgl, mode):
    graph, stack = as_dgl(dgl, looped_edges()), PolyStack(WIDTH, LAYERS, **GCN)
    convs = with_random_parameters(
        dgl.nn.GraphConv(WIDTH, WIDTH, activation=torch.relu) for _ in range(LAYERS)
    )
    jump = dgl.nn.JumpingKnowledge(mode, WIDTH, LAYERS)

    def theirs(feat):
        return jump([feat := conv(graph, feat) for conv in convs])

    def ours(feat):
        state = {name: stacked(convs, name) for name in ("weight", "bias")}
        states = torch.func.functional_call(stack, state, (graph, feat), {"all_layers": True})
        return jump(list(states))

    assert_same_network(theirs, ours, convs)
