"""The fused layer that aggregates first, on every backend, against dense matrices."""

import pytest
import torch
from internals import native_calls
from samples import TOLERANCE, assert_matches_reference, awkward_edges

from bifurdgl.activations import as_function
from bifurdgl.graph import Adjacency, Edges
from bifurdgl.ops.bank import run_bank
from bifurdgl.ops.normalize import normalized
from bifurdgl.ops.terms import Terms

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
        return run_bank(matrix, terms, feat, own, weight, bias, activation)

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


def test_a_hook_that_spoils_what_was_saved_gets_an_error():
    ours, _, inputs = layer_and_reference(FORMS[0], torch.device("cpu"), "sin")
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t[:1]):
        out = ours(**{name: t.requires_grad_() for name, t in inputs.items()})
    with pytest.raises(ValueError, match="saved must have shape"):
        out.sum().backward()
