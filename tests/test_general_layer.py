"""The general layer on every backend against the reference, on values and every gradient."""

import copy
import itertools
from functools import partial

import pytest
import torch
from general_cases import (
    EVERYTHING,
    FEATURE_NORMS,
    FIELDS,
    call,
    call_reference,
    check_stack,
    masks_of,
    only_fused,
    random_statistics,
    random_tensors,
)
from hypothesis import given
from hypothesis import strategies as st
from internals import was_renumbered
from samples import (
    DTYPES,
    LAYOUTS,
    TOLERANCE,
    assert_matches_reference,
    assert_near,
    awkward_edges,
    clustered_edges,
    random_filter,
)

from bifurdgl import poly_aggregate, prepare, reference
from bifurdgl.activations import NAMES
from bifurdgl.nn import PolyConv, PolyStack
from bifurdgl.runtime import native

NODES = 61
EDGES = awkward_edges(NODES)
CPU = torch.device("cpu")
each_norm = pytest.mark.parametrize("feature_norm", FEATURE_NORMS)


def check(device, dtype, stack, field="shared", weighted=False, **options):
    edges = EDGES.shape[1] if weighted else None
    tensors = random_tensors(stack, (NODES, stack.feats), field, edges)
    check_stack(device, dtype, EDGES, stack, tensors, **options)


def test_the_reference_is_the_equation():
    """Two nodes and one edge, worked by hand."""
    feat, field = torch.tensor([[1.0, 2], [3, -4]]), torch.tensor([[0.0, 1], [-1, 0]])
    swap, coeffs = torch.tensor([[[0.0, 1], [1, 0]]]), torch.tensor([[[1.0, 2], [3, 0]]])
    options = {"keep": 2, "step": 0.5, "field": field, "bias": torch.ones(1, 2), "num_layers": 2}
    edge = torch.tensor([[0], [1]])
    states = reference.poly_stack(edge, feat, swap, coeffs, "relu", all_layers=True, **options)
    assert states.tolist() == [[[3.5, 6], [7, -4.5]], [[10.5, 16.5], [20.75, -1.5]]]


@pytest.mark.parametrize(
    "option",
    [
        {"keep": 1.0},
        {"keep": -0.5},
        {"step": 0.3},
        {"keep": 0.5, "step": 0.0},
        {"channel_filter": True},
        {"period": 1},
        {"period": 3},
        {"period": 5},
        {"feature_norm": "batch"},
        {"feature_norm": "layer"},
        {"field": "shared"},
        {"field": "each"},
        {"all_layers": True},
    ],
    ids=str,
)
def test_each_option_alone(device, option):
    options = dict(option)
    field, all_layers = options.pop("field", None), options.pop("all_layers", False)
    check(device, torch.float64, PolyStack(9, 5, **options), field, all_layers=all_layers)


@each_norm
@pytest.mark.parametrize("field", FIELDS)
def test_every_combination_is_right_in_one_native_call_each_way(feature_norm, field):
    graph = prepare(awkward_edges(9, 20, 4), num_nodes=9)
    axes = {"keep": (0, 0.6), "step": (1, 0.7), "channel_filter": (False, True)}
    axes |= {"period": (None, 2), "dropout": (0, 0.3), "checkpoint": (False, True)}
    for *values, all_layers in itertools.product(*axes.values(), (False, True)):
        options = dict(zip(axes, values, strict=True))
        stack = PolyStack(3, 3, bias=True, feature_norm=feature_norm, **options)
        tensors = random_tensors(stack, (9, 3), field)
        check_stack(CPU, torch.float64, graph, stack, tensors, all_layers=all_layers)


@each_norm
@pytest.mark.parametrize("basis", ["monomial", "chebyshev"])
@pytest.mark.parametrize("order", range(5))
def test_any_order_with_learned_edge_weights(device, order, basis, feature_norm):
    stack = PolyStack(12, 3, order, basis=basis, feature_norm=feature_norm, **EVERYTHING)
    check(device, torch.float64, stack, FIELDS[1 + order % 2], weighted=True)


@each_norm
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        *itertools.product([7, 64], DTYPES),
        (32, torch.float32),
        (100, torch.float32),
        (100, torch.float16),
        (150, torch.bfloat16),
    ],
    ids=str,
)
def test_any_width_and_dtype(device, width, dtype, feature_norm):
    stack = PolyStack(width, 3, 2, feature_norm=feature_norm, dropout=0.2, **EVERYTHING)
    fused = native.fuses_product(device, dtype, width, width)  # a GPU has a limit
    check(device, dtype, stack, all_layers=width % 32 > 0, fused=fused)


@each_norm
@pytest.mark.parametrize("width", [1, 2, 520])
def test_the_narrowest_and_widest_rows(device, width, feature_norm):
    stack = PolyStack(width, 2, feature_norm=feature_norm, **EVERYTHING)
    fused = native.fuses_product(device, torch.float64, width, width)
    check(device, torch.float64, stack, fused=fused)


@each_norm
@pytest.mark.parametrize("activation", [*NAMES, None, torch.nn.functional.gelu])
def test_each_activation(device, activation, feature_norm):
    stack = PolyStack(20, 3, 1, activation, feature_norm=feature_norm, dropout=0.2, **EVERYTHING)
    check(device, torch.float32, stack, "each", all_layers=True, fused=not callable(activation))


@each_norm
@pytest.mark.parametrize("layers", [1, 3])
def test_any_one_gradient_alone_or_left_out(device, layers, feature_norm):
    options = EVERYTHING | {"period": min(2, layers), "feature_norm": feature_norm}
    stack, graph = PolyStack(5, layers, 2, **options), awkward_edges(17, 40, 9)
    tensors = random_tensors(stack, (17, 5), "shared", graph.shape[1])
    for name in tensors:
        for frozen in ([name], tensors.keys() - {name}):
            check_stack(device, torch.float64, graph, stack, tensors, frozen)


@each_norm
@pytest.mark.parametrize("all_layers", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_without_gradients(device, training, all_layers, feature_norm):
    """Nothing is saved then, so the layers take turns in a few buffers."""
    stack = PolyStack(20, 5, 3, feature_norm=feature_norm, dropout=0.2, **EVERYTHING)
    tensors = random_tensors(stack.train(training), (NODES, 20), "each") | random_statistics(stack)
    mine = {name: t.to(device, torch.float32, copy=True) for name, t in tensors.items()}
    with torch.no_grad(), only_fused() as calls:
        out = call(stack.to(device), EDGES, all_layers=all_layers, **mine)
    assert calls.count("forward") == 1
    exact = {name: t.float().double() for name, t in tensors.items()}
    masks = masks_of(stack, (NODES, 20), device)
    expected = call_reference(stack, EDGES, masks, all_layers=all_layers, **exact)
    assert_near(out, expected, TOLERANCE[torch.float32])
    for name, tensor in mine.items():  # only the running statistics may have changed
        assert_near(tensor, exact[name], TOLERANCE[torch.float32] * ("running" in name), name)


@pytest.mark.parametrize(
    ("layers", "feature_norm"), [(16, None), (17, "batch"), (18, "layer"), (19, "batch")]
)
def test_a_deep_stack_replays_the_states_that_it_did_not_save(device, layers, feature_norm):
    assert native.extension.saved_states(layers) < (layers - 1) // 2
    stack = PolyStack(6, layers, feature_norm=feature_norm, dropout=0.2, **EVERYTHING)
    check(device, torch.float64, stack, weighted=layers % 2 > 0, all_layers=layers > 17)


@each_norm
@pytest.mark.parametrize(("layers", "period"), [(2, None), (11, 2), (19, 7)])
def test_checkpoints_that_fall_inside_a_period(layers, period, feature_norm):
    options = EVERYTHING | {"period": period, "feature_norm": feature_norm, "dropout": 0.2}
    stack = PolyStack(6, layers, 2, checkpoint=True, **options)
    check(CPU, torch.float64, stack, FIELDS[1 + (layers > 11)], True, all_layers=period != 2)


@each_norm
@pytest.mark.parametrize("checkpoint", [False, True])
def test_dropout_is_that_of_the_general_loop(device, checkpoint, feature_norm):
    fused = PolyStack(20, 5, feature_norm=feature_norm, dropout=0.4, **EVERYTHING)
    fused.to(device, torch.float64).checkpoint = checkpoint
    looped = copy.deepcopy(fused)
    looped.activation = lambda z: z.sin()
    tensors = random_tensors(fused, (NODES, 20), "shared")
    leaves = {name: t.to(device, torch.float64).requires_grad_() for name, t in tensors.items()}

    def results(stack):
        out = call(stack, EDGES, all_layers=True, **leaves)
        grads = torch.autograd.grad(out, list(leaves.values()), out.detach().cos())
        return out, grads, list(stack.buffers())

    with only_fused():
        ours = results(fused)
        if not checkpoint:  # an old torch leaves its hooks on after an error in a checkpoint
            with pytest.raises(AssertionError, match="general loop"):
                results(copy.deepcopy(looped))
    torch.testing.assert_close(ours, results(looped), rtol=1e-10, atol=1e-10)


def test_the_masks_that_the_reference_is_given_drop_the_stated_share(device):
    masks = masks_of(PolyStack(64, 3, dropout=0.25), (NODES, 64), device)
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (masks == 0).double().mean((1, 2)).tolist() == pytest.approx([0.25] * 3, abs=0.03)
    assert (masks.sum(0) == 0).double().mean().item() == pytest.approx(0.25**3, abs=0.01)


def test_dropout_spares_what_is_kept(device):
    stack = PolyStack(8, 3, keep=0.5, dropout=1.0).to(device)
    feat = torch.randn(NODES, 8, device=device)
    assert torch.equal(stack(EDGES, feat), feat / 8)


@each_norm
@pytest.mark.parametrize("field", FIELDS[1:])
def test_features_with_middle_axes(device, field, feature_norm):
    stack = PolyStack(5, 3, 2, feature_norm=feature_norm, dropout=0.2, **EVERYTHING)
    # As many nodes as layers, and as many again on the next axis, so only rank tells the fields.
    tensors = random_tensors(stack, (3, 3, 2, 5), field)
    graph = torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
    check_stack(device, torch.float64, graph, stack, tensors, all_layers=True, fused=False)


def test_a_field_that_is_the_features_or_a_broadcast_view(device):
    stack = PolyStack(8, 3, **EVERYTHING).to(device)
    tensors = random_tensors(stack, (NODES, 8))

    def twice(function, feat, **state):
        feat = function(feat=feat, field=feat, **state)
        return function(feat=feat, field=feat[0].expand(3, NODES, 8), all_layers=True, **state)[1]

    ours, exact = (partial(twice, partial(f, stack, EDGES)) for f in (call, call_reference))
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    assert_matches_reference(ours, exact, tensors, device, torch.float32)


@pytest.mark.parametrize(
    ("feature_norm", "field", "all_layers"),
    [(None, "shared", False), ("batch", "shared", False), ("layer", "each", True)],
)
def test_the_renumbering_inside_a_deep_stack_is_invisible(feature_norm, field, all_layers):
    graph = prepare(clustered_edges(2400), num_nodes=2400)
    options = {"feature_norm": feature_norm, "dropout": 0.2, "checkpoint": feature_norm == "batch"}
    stack = PolyStack(32, 16, 4, **options, **EVERYTHING)
    tensors = random_tensors(stack, (2400, 32), field)
    if all_layers:  # such a call seeks no numbering, but may meet a graph that has one
        stack(graph, tensors["feat"])
    check_stack(CPU, torch.float64, graph, stack, tensors, all_layers=all_layers, fused=False)
    assert was_renumbered(graph)


@each_norm
def test_a_result_has_the_same_bits_before_and_after_the_graph_is_renumbered(feature_norm):
    graph, feat = prepare(clustered_edges(2400), num_nodes=2400), torch.randn(2400, 32).double()
    stack = PolyStack(32, 16, 1, feature_norm=feature_norm, **EVERYTHING).double()
    with torch.no_grad():
        before = stack(graph, feat, field=feat)
    assert not was_renumbered(graph)
    PolyStack(32, 16, 4).double()(graph, feat)
    assert was_renumbered(graph)
    with torch.no_grad():
        assert torch.equal(stack(graph, feat, field=feat), before)


@each_norm
def test_two_runs_give_identical_bits(device, feature_norm):
    graph = prepare(awkward_edges(nodes=400, edges=1500, hub=600), num_nodes=400)
    stack = PolyStack(32, 3, 2, feature_norm=feature_norm, dropout=0.2, **EVERYTHING).to(device)
    tensors = random_tensors(stack, (400, 32), "shared")
    leaves = {name: t.to(device, torch.float32).requires_grad_() for name, t in tensors.items()}

    def run():
        out = call(stack, graph, **leaves)
        return out, *torch.autograd.grad(out.square().sum(), list(leaves.values()))

    torch.testing.assert_close(run(), run(), rtol=0, atol=0)


@each_norm
@pytest.mark.parametrize("checkpoint", [False, True])
def test_second_derivatives(device, checkpoint, feature_norm):
    options = {"feature_norm": feature_norm, "checkpoint": checkpoint, "dropout": 0.2}
    stack = PolyStack(5, 5, 2, **options, **EVERYTHING)
    tensors = random_tensors(stack, (NODES, 5), "shared", EDGES.shape[1])

    def gradients(function, **leaves):
        loss = function(all_layers=True, **leaves).sin().mean()
        grads = torch.autograd.grad(loss, list(leaves.values()), create_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    ours = partial(gradients, partial(call, stack.to(device, torch.float64), EDGES))
    masks = masks_of(stack, (NODES, 5), device)
    exact = partial(gradients, partial(call_reference, stack, EDGES, masks))
    assert_matches_reference(ours, exact, tensors, device, torch.float64)


@each_norm
@pytest.mark.parametrize("checkpoint", [False, True])
def test_backward_leaves_what_it_reads_intact(device, checkpoint, feature_norm):
    stack = PolyStack(16, 5, 2, feature_norm=feature_norm, checkpoint=checkpoint, **EVERYTHING)
    feat, field = (torch.randn(NODES, 16, device=device, requires_grad=True) for _ in range(2))
    out = stack.to(device)(EDGES, feat, field=field, all_layers=True)
    probe, leaves = torch.randn_like(out), [feat, field, *stack.parameters()]
    before = out.detach().clone(), probe.clone()
    first = torch.autograd.grad(out, leaves, probe, retain_graph=True)
    stack(EDGES, -2 * feat, field=feat, all_layers=True).sum().backward()
    torch.testing.assert_close(torch.autograd.grad(out, leaves, probe), first, rtol=0, atol=0)
    torch.testing.assert_close((out, probe), before, rtol=0, atol=0)


def test_64_layers_of_a_relaxation_do_not_drift(device):
    stack = PolyStack(8, 64, **EVERYTHING | {"keep": 0.5, "step": 0.5})
    check(device, torch.float32, stack)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "order", "basis"),
    [
        ((1,), 1, "monomial"),
        ((33,), 0, "monomial"),
        ((130,), 2, "chebyshev"),
        ((2, 3), 3, "legendre"),
    ],
)
def test_aggregate_with_a_filter_for_each_column(device, dtype, shape, order, basis):
    inputs = {"feat": torch.randn(NODES, *shape), "bias": torch.randn(shape[-1])}
    inputs["coeffs"] = random_filter(shape[-1], order + 1).T
    inputs["edge_weight"] = torch.rand(EDGES.shape[1]) + 0.1
    options = {"activation": "tanh", "basis": basis, "channel_filter": True}
    ours, exact = (partial(f, EDGES, **options) for f in (poly_aggregate, reference.poly_aggregate))
    assert_matches_reference(ours, exact, inputs, device, dtype)


@pytest.mark.parametrize("sizes", [(3, 40), (40, 3), (3, 3)])
@pytest.mark.parametrize("basis", ["monomial", "bernstein"])
def test_a_conv_filters_the_columns_of_the_product(device, sizes, basis):
    """A widening layer would rather aggregate first, which a filter for each column forbids."""
    conv = PolyConv(*sizes, 2, bias=True, basis=basis, channel_filter=True)
    inputs = {"feat": torch.randn(NODES, sizes[0]), "weight": conv.weight}
    inputs |= {"coeffs": random_filter(sizes[1], 3).T, "bias": torch.randn(sizes[1])}

    def ours(feat, **state):
        return torch.func.functional_call(conv, state, (EDGES, feat))

    def exact(feat, **state):
        stacked = {name: tensor[None] for name, tensor in state.items()}
        return reference.poly_stack(EDGES, feat, basis=basis, **stacked)

    assert_matches_reference(ours, exact, inputs, device, torch.float32)


@given(data=st.data())
def test_random_cases(device, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    def between(low, high):
        return data.draw(st.integers(low, high))

    seed, dtype, feature_norm = between(0, 2**16), pick(*DTYPES), pick(*FEATURE_NORMS)
    torch.manual_seed(seed)
    # Rounding can flip ReLU's slope, and a norm of a few close numbers magnifies it 300 times.
    exact = dtype == torch.float64
    nodes = between((4 if exact else 24) if feature_norm == "batch" else 1, 120)
    width = between((4 if exact else 12) if feature_norm == "layer" else 1, 70)
    graph = awkward_edges(nodes, between(0, 300), pick(0, 0, 40, 300), seed)
    options = {"basis": pick("monomial", "chebyshev"), "feature_norm": feature_norm}
    if options["basis"] == "chebyshev" and not exact and graph.numel():
        # Tₖ grows off the real line, and magnifies by k² the rounding of many equal parallel edges.
        graph = torch.cat([graph, graph.flip(0)], 1).unique(dim=1)
    layers = between(1, 5)
    options |= {"keep": pick(0, 0.5, 1, -0.3), "step": pick(1, 0.5, -0.7), "dropout": pick(0, 0.3)}
    options["norm"] = pick("both", "right", "left") if exact else "both"
    options |= {name: pick(False, True) for name in ("channel_filter", "bias", "checkpoint")}
    options |= pick(
        {}, {"period": between(1, layers)}, {"share_weight": True}, {"share_filter": True}
    )
    activation = pick(None, *(name for name in NAMES if exact or name != "relu"))
    stack = PolyStack(width, layers, between(0, 4), activation, **options).train(pick(True, False))
    # At λ = 0 the terms of a Chebyshev filter may cancel, and leave a norm only their rounding.
    needs_field = feature_norm and options["basis"] == "chebyshev" and not exact
    field = pick(*FIELDS[1:] if needs_field else FIELDS)
    tensors = random_tensors(stack, (nodes, width), field, pick(None, graph.shape[1]))
    # At order 0 the edge weights have no part in the result, so something else must be learned.
    names = [name for name in tensors if name != "edge_weight"]
    frozen = data.draw(st.sets(st.sampled_from(list(tensors)), max_size=len(names) - 1))
    case = device, dtype, graph, stack, tensors, frozen, pick(False, True), pick(*LAYOUTS)
    check_stack(*case, may_cancel=True, fused=native.fuses_product(device, dtype, width, width))
