"""The fused layer that aggregates first, on every backend, against dense matrices."""

import pytest
import torch
from internals import native_calls
from op_samples import bank_samples
from samples import TOLERANCE, assert_matches_reference, awkward_edges
from torch.fx.experimental.proxy_tensor import make_fx

from bifurdgl import nn, prepare
from bifurdgl.activations import as_function
from bifurdgl.graph import Adjacency, Edges
from bifurdgl.ops.normalize import normalized
from bifurdgl.ops.route import run_layers
from bifurdgl.ops.terms import Terms
from bifurdgl.runtime.plan import Settings, Tensors

# The terms, the numbers of destinations and of sources, and whether the former have features.
FORMS = [
    (Terms(1, 1), 61, 61, False),
    (Terms(1, 1), 40, 230, False),
    (Terms(1, 1), 230, 40, False),
    (Terms(1, 1, shift=1.5), 40, 61, False),
    (Terms(1, 1, scale=0.8, shift=0.2), 61, 61, True),
    (Terms(1, 1), 61, 61, True),
    (Terms(1, 0), 40, 61, False),
    (Terms(1, 0, shift=0.5), 40, 61, False),
    (Terms(1, 0, shift=0.5), 61, 40, True),
    (Terms(4, 4), 61, 61, False),
    (Terms(2, 0), 230, 230, False),
    (Terms(4, 0, "chebyshev", -1.0), 61, 61, False),
    (Terms(4, 0, "chebyshev", -1.1, 0.1), 61, 61, False),
]


def layer_and_reference(form, device, activation, widths=(12, 8)):
    terms, rows, cols, has_own = form
    src, dst = awkward_edges(max(rows, cols))
    src, dst = src % cols, dst % rows
    adjacency = Adjacency(Edges(src, dst, cols, rows, None, "bipartite"))
    counts = torch.zeros(rows, cols).double().index_put_((dst, src), torch.ones(1).double(), True)
    dense = counts / counts.sum(1, keepdim=True).clamp(min=1)

    def ours(feat, weight, bias, own=None):
        matrix = normalized(adjacency, "right", feat.dtype, device)
        tensors = Tensors(feat, weight, bias=bias, own=own)
        return run_layers(matrix, tensors, Settings(activation=activation, bank=terms))

    def reference(feat, weight, bias, own=None):
        each = [feat[:rows] if own is None else own]
        for k in range(terms.order):
            term = terms.scale * dense @ (each[k] if k else feat)
            term = term + terms.shift * each[k] if terms.shift else term
            each.append(2 * term - each[k - 1] if k and terms.basis == "chebyshev" else term)
        return as_function(activation)(torch.cat(each[terms.first :], 1) @ weight + bias)

    inputs = {
        "feat": torch.randn(cols, widths[0]),
        "weight": torch.randn((terms.order - terms.first + 1) * widths[0], widths[1]) / 6,
        "bias": torch.randn(widths[1]),
    }
    inputs |= {"own": torch.randn(rows, widths[0])} if has_own else {}
    return ours, reference, inputs


@pytest.mark.parametrize("place", range(len(FORMS)))
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_values_and_gradients_in_one_call_each_way(device, place, dtype):
    turn = place + list(TOLERANCE).index(dtype)
    activation, widths = ("tanh", None)[turn % 2], [(12, 8), (5, 19), (64, 32)][turn % 3]
    ours, reference, inputs = layer_and_reference(FORMS[place], device, activation, widths)
    with native_calls() as calls:
        assert_matches_reference(ours, reference, inputs, device, dtype)
    assert [name for name in calls if name not in ("hop", "edge_dot")] == ["forward", "backward"]
    assert device.type == "cuda" or len(calls) == 2  # a GPU's normalisation takes hops


@pytest.mark.parametrize("form", FORMS[3::2])
def test_each_gradient_alone(device, form):
    ours, reference, inputs = layer_and_reference(form, device, "sin")
    for name in inputs:
        grads = []
        for call, place in ((ours, device), (reference, "cpu")):
            given = {key: t.to(place, torch.float64) for key, t in inputs.items()}
            leaf = given[name].requires_grad_()
            options = {"allow_unused": True, "materialize_grads": True}
            out = call(**given) + 0 * leaf.sum()
            grads.append(torch.autograd.grad(out.square().sum(), leaf, **options)[0].cpu())
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("form", FORMS[2::2])
def test_second_derivatives(form):
    ours, _, inputs = layer_and_reference(form, torch.device("cpu"), "sin", (3, 2))
    leaves = [t.double().requires_grad_() for t in inputs.values()]
    assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True)


def test_the_features_may_be_overwritten_before_second_derivatives():
    ours, reference, inputs = layer_and_reference(FORMS[10], torch.device("cpu"), "sin", (3, 3))
    leaves, results = [t.double().requires_grad_() for t in inputs.values()], []
    for call, add in ((ours, torch.Tensor.add_), (reference, torch.add)):
        hidden = leaves[0] @ leaves[1][:3]  # so the weight is also the features' ancestor
        out = add(hidden, call(hidden, *leaves[1:]))
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("width", "spoiled"), [(8, "saved"), (12, "the saved terms")])
def test_a_hook_that_spoils_what_was_saved_gets_an_error(width, spoiled):
    ours, _, inputs = layer_and_reference(FORMS[0], torch.device("cpu"), "sin")

    def unpack(tensor):
        return tensor[:, :1] if tensor.shape == (1, 61, width) else tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        out = ours(**{name: t.requires_grad_() for name, t in inputs.items()})
    with pytest.raises(ValueError, match=f"^{spoiled} must have shape"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS[3::3])
def test_a_trace_makes_one_call_each_way_and_lets_the_features_be_overwritten(form):
    ours, reference, inputs = layer_and_reference(form, torch.device("cpu"), "sin")
    trace = torch.jit.trace(ours, tuple(inputs.values()), check_trace=False)
    leaves, results = [t.requires_grad_() for t in inputs.values()], []
    with native_calls() as calls:
        for call in (trace, lambda *given: reference(*[t.double() for t in given]).float()):
            feat = leaves[0] * 2
            out = call(feat, *leaves[1:])
            feat.zero_()
            results.append((out, torch.autograd.grad(out.sum(), leaves)))
    assert calls == ["forward", "backward"]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [nn.GraphConv, nn.TAGConv])
def test_a_tracer_sees_a_drop_in_as_one_op(make):
    layer, graph = make(4, 6).requires_grad_(False), prepare(torch.arange(9).expand(2, -1))
    trace = make_fx(lambda feat: layer(graph, feat))(torch.randn(9, 4))
    ours = [str(node.target) for node in trace.graph.nodes if "bifurdgl" in str(node.target)]
    assert ours == ["bifurdgl.stack_forward.default"]


def test_a_first_layer_never_transposes_its_graph():
    graph = prepare(torch.arange(9).expand(2, -1))
    graph.cache.clear()
    pattern = graph.entries(graph.device).pattern
    pattern.transpose, layer = None, nn.GraphConv(4, 6)
    layer(graph, torch.randn(9, 4)).sum().backward()
    assert layer.weight.grad.any() and pattern.transpose is None


def test_the_op_is_differentiable_in_the_matrix_too():
    """A trace that was made with fixed edge weights may be run with learned ones."""
    arguments = list(bank_samples()["stack"])
    places = [i for i, a in enumerate(arguments) if getattr(a, "dtype", None) == torch.float32]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return torch.ops.bifurdgl.stack(*[given.get(i, a) for i, a in enumerate(arguments)])

    leaves = [arguments[i].double().requires_grad_() for i in places]
    assert places[0] == 0 and torch.autograd.gradcheck(call, leaves)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@pytest.mark.skipif(not hasattr(torch.library, "opcheck"), reason="this torch has no opcheck")
@pytest.mark.parametrize("op", bank_samples())
def test_opcheck(op):
    report = torch.library.opcheck(getattr(torch.ops.bifurdgl, op).default, bank_samples(True)[op])
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bank_order": 2, "weight": torch.ones(12, 5)}, "must have order 1 on a block"),
        ({"bank_order": -1}, "order must be at least 1"),
        ({"bank_first": 2}, "first term must be one of 0, 1"),
        ({"bank_first": 1}, r"weight must have shape \(4, 5\)"),
        ({"bank_basis": "fourier"}, "basis must be one of"),
        ({"bank_order": 0}, r"weight must have shape \(4, 5\)"),
        ({"bank_order": 0, "weight": torch.ones(4, 5)}, "own must"),
        ({"layers": 2}, "must be one layer"),
        ({"keep": 1.0}, "must be one layer"),
        ({"weight": None}, "must be one layer with a weight"),
        ({"coeffs": torch.ones(2)}, "must be one layer with a weight"),
        ({"own": torch.ones(3, 4)}, r"own must have shape \(2, 4\)"),
        ({"own": torch.ones(2, 4).double()}, "own must have dtype"),
        ({"own": None, "feat": torch.ones(1, 4)}, "feat must have at least 2 rows"),
        ({"feat": torch.ones(0, 4)}, "feat must have at least 1 rows"),
        ({"feat": torch.ones(4, 4)}, "the matrix must have"),
    ],
)
@pytest.mark.parametrize("name", ["stack", "stack_backward"])
def test_the_ops_refuse_a_bank_that_does_not_fit(name, changes, message):
    op = getattr(torch.ops.bifurdgl, name).default
    names = [argument.name for argument in op._schema.arguments]
    arguments = dict(zip(names, bank_samples()[name], strict=True))
    op(**arguments)
    with pytest.raises((TypeError, ValueError), match=message if name == "stack" else "must"):
        op(**arguments | changes)
