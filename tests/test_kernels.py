"""Every backend against the float64 reference, on values and every gradient."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from internals import INSTRUCTION_SETS, native_calls, was_renumbered
from samples import (
    DTYPES,
    LAYOUTS,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    awkward_edges,
    call_with,
    clustered_edges,
    random_filter,
)

from bifurdgl import poly_aggregate, prepare, reference
from bifurdgl.activations import NAMES
from bifurdgl.nn import PolyConv, PolyStack

ACTIVATIONS = [*NAMES, None]
NORMS = ["both", "right", "left", "none"]


def check_aggregate(
    device, dtype, graph, shape, order, activation, weighted=False, may_cancel=False, **options
):
    inputs = {"feat": torch.randn(shape), "coeffs": random_filter(order + 1)}
    inputs["bias"] = torch.randn(shape[-1] if len(shape) > 1 else 1)
    if weighted:
        inputs["edge_weight"] = torch.rand(graph.shape[1]) + 0.1
    ours = partial(poly_aggregate, graph, activation=activation, **options)
    exact = partial(reference.poly_aggregate, graph, activation=activation, **options)
    assert_matches_reference(ours, exact, inputs, device, dtype, may_cancel)


def check_module(
    device, dtype, graph, nodes, module, weighted=False, layout=torch.clone, may_cancel=False
):
    layers = getattr(module, "num_layers", None)
    inputs = {"feat": torch.randn(nodes, module.weight.shape[-2]), "weight": module.weight}
    inputs["coeffs"] = random_filter(*module.coeffs.shape)
    if module.bias is not None:
        inputs["bias"] = torch.randn(module.bias.shape) / 4
    if weighted:
        edges = graph.shape[1] if isinstance(graph, torch.Tensor) else graph.num_edges
        inputs["edge_weight"] = torch.rand(edges) + 0.1

    def exact(feat, edge_weight=None, **parameters):
        parameters = {name: p if layers else p[None] for name, p in parameters.items()}
        options = {"num_layers": layers, "norm": module.norm, "basis": module.basis}
        options |= {"activation": module.activation, "edge_weight": edge_weight}
        return reference.poly_stack(graph, feat, **parameters, **options)

    def ours(**tensors):
        return call_with(module, graph, **{name: layout(t) for name, t in tensors.items()})

    assert_matches_reference(ours, exact, inputs, device, dtype, may_cancel)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 16, 33, 64, 130])
def test_aggregate_at_any_width(device, dtype, width):
    check_aggregate(device, dtype, awkward_edges(), (61, width), 2, "sin")


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("weighted", [False, True])
def test_aggregate_under_each_norm(device, norm, weighted):
    graph = awkward_edges()
    check_aggregate(device, torch.float64, graph, (61, 5), 2, None, weighted, norm=norm)


@pytest.mark.parametrize("shape", [(61,), (61, 61, 2), (61, 2, 3, 4)])
def test_aggregate_takes_any_trailing_axes(device, shape):
    check_aggregate(device, torch.float32, awkward_edges(), shape, 2, "tanh")


@pytest.mark.parametrize("basis", ["monomial", "chebyshev"])
@pytest.mark.parametrize("order", range(6))
def test_stack_at_any_order(device, order, basis):
    stack = PolyStack(12, 3, order, bias=True, basis=basis)
    check_module(device, torch.float64, awkward_edges(), 61, stack)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 64, 100, 128, 150])
def test_stack_at_any_width(device, dtype, width):
    check_module(device, dtype, awkward_edges(), 61, PolyStack(width, 2, 2, bias=True))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, torch.nn.functional.gelu])
def test_stack_with_each_activation(device, activation):
    check_module(device, torch.float32, awkward_edges(), 61, PolyStack(20, 3, 1, activation))


@pytest.mark.parametrize("sizes", [(1, 9), (9, 1), (70, 16), (16, 70), (300, 7), (512, 520)])
def test_conv_changes_the_width(device, sizes):
    check_module(device, torch.float32, awkward_edges(), 61, PolyConv(*sizes, 2, bias=True))


@pytest.mark.parametrize("device", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_renumbering_inside_a_deep_stack_is_invisible(device, weighted):
    nodes = 2400
    graph = prepare(clustered_edges(nodes), num_nodes=nodes)
    check_module(device, torch.float64, graph, nodes, PolyStack(32, 16, 4), weighted)
    assert was_renumbered(graph)


@pytest.mark.parametrize("basis", ["monomial", "chebyshev"])
@pytest.mark.parametrize("order", range(6))
def test_learned_edge_weights_at_any_order(device, order, basis):
    stack = PolyStack(12, 3, order, bias=True, basis=basis)
    with native_calls() as calls:
        check_module(device, torch.float64, awkward_edges(), 61, stack, weighted=True)
    assert calls.count("forward") == calls.count("backward") == 1


def test_64_layers_do_not_drift(device):
    graph, stack, feat = awkward_edges(hub=20), PolyStack(8, 64), torch.randn(61, 8)
    inputs = {"feat": feat, "weight": stack.weight, "coeffs": stack.coeffs}
    exact = partial(reference.poly_stack, graph)
    assert_matches_reference(partial(call_with, stack, graph), exact, inputs, device, torch.float32)


@pytest.mark.parametrize("learned", ["feat", "weight", "coeffs", "bias"])
@pytest.mark.parametrize("layers", [1, 3])
def test_any_one_gradient_alone(device, learned, layers):
    graph, stack = awkward_edges(), PolyStack(9, layers, 2, bias=True).double()
    fixed = {name: torch.randn_like(p) / 3 for name, p in stack.named_parameters()}
    fixed["feat"] = torch.randn(61, 9, dtype=torch.float64)
    inputs = {learned: fixed.pop(learned)}
    ours = partial(call_with, stack, graph, **{name: t.to(device) for name, t in fixed.items()})
    exact = partial(reference.poly_stack, graph, **fixed)
    assert_matches_reference(ours, exact, inputs, device, torch.float64)


def test_strided_inputs_and_gradients(device):
    graph = awkward_edges()

    def strided(function, feat, coeffs):
        return function(graph, feat.T[:, 1::2], coeffs[::2], "sin").T

    inputs = {"feat": torch.randn(14, 61), "coeffs": random_filter(6)}
    ours, exact = partial(strided, poly_aggregate), partial(strided, reference.poly_aggregate)
    assert_matches_reference(ours, exact, inputs, device, torch.float32)


def test_features_that_start_at_an_odd_address(device):
    graph, feat = awkward_edges(), torch.randn(61 * 16 + 1, device=device)[1:].view(61, 16)
    expected = reference.poly_aggregate(graph, feat.cpu().double(), [0.5, 0.5], "sin")
    assert_near(poly_aggregate(graph, feat, [0.5, 0.5], "sin"), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("nodes", [0, 1, 5])
def test_graphs_without_edges(device, nodes):
    graph = torch.zeros((2, 0), dtype=torch.int64)
    check_module(device, torch.float32, graph, nodes, PolyStack(4, 2, 2, bias=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 16])
def test_a_hub_of_70000_leaves_gets_their_mean(device, dtype, width):
    leaves = torch.arange(1, 70_001)
    graph = torch.stack([leaves, torch.zeros_like(leaves)])
    ones = torch.ones((70_001, width), dtype=dtype, device=device)
    hub = poly_aggregate(graph, ones, [0, 1], norm="right")[0]
    assert (hub.double() - 1).abs().max() <= 1e-5


@pytest.mark.parametrize("device", INSTRUCTION_SETS, indirect=True)
@pytest.mark.parametrize("width", [32, 100])
def test_features_of_over_4_mb_whose_rows_are_prefetched(device, width):
    nodes = 2**20 // width + 1
    check_aggregate(device, torch.float32, awkward_edges(nodes, 2000), (nodes, width), 1, None)


def test_two_runs_give_identical_bits(device):
    graph = prepare(awkward_edges(nodes=400, edges=1500, hub=600), num_nodes=400)
    stack = PolyStack(32, 3, 2, bias=True, dropout=0.2).to(device)
    feat = torch.randn(400, 32, device=device, requires_grad=True)

    def run():
        torch.manual_seed(3)
        out = stack(graph, feat)
        return out, *torch.autograd.grad(out.square().sum(), [feat, *stack.parameters()])

    assert all(torch.equal(a, b) for a, b in zip(run(), run(), strict=True))


@given(data=st.data())
def test_random_cases(device, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    def between(low, high):
        return data.draw(st.integers(low, high))

    seed, nodes, width = between(0, 2**16), between(1, 120), between(1, 70)
    torch.manual_seed(seed)
    graph = awkward_edges(nodes, between(0, 300), pick(0, 0, 40, 300), seed)
    graph = graph.to(pick(torch.int64, torch.int32))
    dtype, order, weighted = pick(*DTYPES), between(0, 4), pick(False, False, True)
    # Rounding can flip ReLU's slope, and is magnified without bound by an unnormalised matrix.
    exact = dtype == torch.float64
    activation = pick(*(a for a in ACTIVATIONS if exact or a != "relu"))
    options = {
        "norm": pick(*NORMS[:3]) if exact else "both",
        "basis": pick("monomial", "chebyshev"),
    }
    if options["basis"] == "chebyshev" and not exact:
        # Tₖ grows off the real line, and magnifies by k² the rounding of many equal parallel edges.
        graph = torch.cat([graph, graph.flip(0)], 1).unique(dim=1) if graph.numel() else graph
    kind = pick("aggregate", "conv", "stack")
    if kind == "aggregate":
        case = device, dtype, graph, (nodes, width), order, activation, weighted
        check_aggregate(*case, may_cancel=True, **options)
        return
    options["bias"] = pick(False, True)
    if kind == "conv":
        module = PolyConv(between(1, 70), width, order, activation, **options)
    else:
        flags = {name: pick(False, True) for name in ("share_filter", "share_weight", "checkpoint")}
        module = PolyStack(width, between(1, 4), order, activation, **flags, **options)
    check_module(device, dtype, graph, nodes, module, weighted, pick(*LAYOUTS), may_cancel=True)
