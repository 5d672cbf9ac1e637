"""PolyStack's options: dropout, checkpointing, and what it keeps for backward."""

import copy
import pickle

import pytest
import torch
from internals import was_renumbered
from samples import assert_near, awkward_edges

from bifurdgl import prepare, reference
from bifurdgl.nn import PolyConv, PolyStack

GRAPH = prepare(awkward_edges(), num_nodes=61)


def saved_numbers(stack):
    """How many activations one forward pass keeps."""
    sizes = []

    def count(tensor):
        if tensor.shape[-2:] == (61, stack.feats):
            sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        stack(GRAPH, torch.randn(61, stack.feats))
    return sum(sizes) // (61 * stack.feats)


@pytest.mark.parametrize("order", [1, 10])
def test_saved_activations_do_not_grow_with_the_order(order):
    assert saved_numbers(PolyStack(8, 64, order)) == 1 + 2 * 64
    assert saved_numbers(PolyStack(8, 64, order, learn_filter=False)) == 1 + 64
    assert saved_numbers(PolyStack(8, 64, order, checkpoint=True)) <= 16


@pytest.mark.parametrize("feature_norm", [None, "batch", "layer"])
@pytest.mark.parametrize("order", [1, 10])
def test_a_general_stack_keeps_each_z_and_every_fourth_state(order, feature_norm):
    options = {"feature_norm": feature_norm, "channel_filter": True, "dropout": 0.1}
    assert saved_numbers(PolyStack(8, 64, order, **options)) == 1 + 64
    assert saved_numbers(PolyStack(8, 64, order, keep=1, **options)) == 64 + 16
    assert saved_numbers(PolyStack(8, 64, order, keep=1, checkpoint=True, **options)) <= 16


@pytest.mark.parametrize("activation", ["sin", torch.nn.functional.gelu])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpointing_gives_the_same_gradients(device, activation, dropout):
    stack = PolyStack(8, 11, 2, activation, dropout=dropout, bias=True).to(device)
    feat = torch.randn(61, 8, device=device, requires_grad=True)
    results = []
    for stack.checkpoint in (False, True):
        torch.manual_seed(1)
        out = stack(GRAPH, feat)
        results.append([out, *torch.autograd.grad(out.sum(), [feat, *stack.parameters()])])
    for plain, checkpointed in zip(*results, strict=True):
        assert_near(checkpointed, plain.cpu().double(), 1e-6)


def passes_through(device, layers, dropout):
    stack = PolyStack(64, layers, 0, None, dropout=dropout).to(device)
    with torch.no_grad():
        stack.weight.copy_(torch.eye(64))
    return stack


@pytest.mark.parametrize("layers", [1, 2])
def test_dropout_keeps_the_stated_share_in_each_layer(device, layers):
    stack, ones = passes_through(device, layers, 0.25), torch.ones(61, 64, device=device)
    first, second = (stack(GRAPH, ones) for _ in range(2))
    share = 0.75**layers
    kept = first[first != 0]
    assert torch.allclose(kept, torch.full_like(kept, 1 / share))
    assert kept.numel() / first.numel() == pytest.approx(share, abs=0.03)
    assert (first * second != 0).float().mean().item() == pytest.approx(share**2, abs=0.03)
    assert torch.equal(stack.eval()(GRAPH, ones), ones)


def test_dropout_of_one_drops_everything(device):
    assert not passes_through(device, 2, 1.0)(GRAPH, torch.ones(61, 64, device=device)).any()


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_use_the_masks_of_the_forward_pass(device, create_graph):
    stack = PolyStack(5, 3, 2, dropout=0.4).to(device, torch.float64)
    feat, direction = torch.randn(2, 61, 5, dtype=torch.float64, device=device)

    def loss(feat):
        torch.manual_seed(2)
        return stack(GRAPH, feat).square().sum()

    feat = feat.clone().requires_grad_()
    (grad,) = torch.autograd.grad(loss(feat), feat, create_graph=create_graph)
    difference = (loss(feat + 1e-6 * direction) - loss(feat - 1e-6 * direction)) / 2e-6
    assert (grad * direction).sum().item() == pytest.approx(difference.item(), rel=1e-6)


def test_a_second_backward_and_a_later_forward_leave_saved_activations_intact():
    graph = prepare(awkward_edges(nodes=2000, edges=5000), num_nodes=2000)
    stack, feat = PolyStack(16, 4, 2), torch.randn(2000, 16)
    loss = stack(graph, feat).sum()
    first = torch.autograd.grad(loss, stack.weight, retain_graph=True)[0]
    stack(graph, -2 * feat).sum().backward()
    assert torch.equal(torch.autograd.grad(loss, stack.weight)[0], first)


def test_training_follows_the_reference_step_by_step(device):
    graph = awkward_edges(hub=10)
    ours = PolyStack(8, 64).to(device, torch.float64)
    theirs, (feat, target) = copy.deepcopy(ours).cpu(), torch.randn(2, 61, 8, dtype=torch.float64)
    forwards = (
        lambda: ours(graph, feat.to(device)).cpu(),
        lambda: reference.poly_stack(graph, feat, theirs.weight, theirs.coeffs),
    )
    losses = []
    for module, forward in zip((ours, theirs), forwards, strict=True):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append((forward() - target).square().mean())
            losses[-1].backward()
            optimizer.step()
    assert losses[2] < losses[0]
    torch.testing.assert_close(losses[:3], losses[3:], rtol=1e-9, atol=0)


def test_parameters_have_the_documented_shapes():
    def shapes(module):
        return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}

    assert shapes(PolyConv(3, 5, 2)) == {"weight": (3, 5), "coeffs": (3,)}
    assert shapes(PolyStack(4, 7, 2, bias=True, learn_filter=False)) == {
        "weight": (7, 4, 4),
        "coeffs": (7, 3),
        "bias": (7, 4),
    }
    shared = PolyStack(4, 7, share_weight=True, share_filter=True)
    assert shapes(shared) == {"weight": (1, 4, 4), "coeffs": (1, 2)}


def test_a_wide_linear_stack_of_order_0_is_a_product_of_its_weights(device):
    stack, feat = PolyStack(100, 3, 0, None), torch.randn(61, 100)
    expected = torch.linalg.multi_dot([feat, *stack.weight.detach()]).double()
    with torch.no_grad():
        assert_near(stack.to(device)(GRAPH, feat.to(device)), expected, 1e-5)


def test_a_used_module_pickles():
    stack, feat = PolyStack(4, 3), torch.randn(61, 4)
    out = stack(GRAPH, feat)
    assert torch.equal(pickle.loads(pickle.dumps(stack))(GRAPH, feat), out)


def test_a_callable_activation_sees_the_callers_node_order_in_a_deep_stack():
    graph = prepare(torch.randint(1100, (2, 2500)), num_nodes=1100)
    feat = torch.randn(1100, 32, dtype=torch.float64)
    PolyStack(32, 16, 4).double()(graph, feat)
    assert was_renumbered(graph), "a fused activation must renumber this graph"
    gain = torch.linspace(0.9, 1.1, 1100, dtype=torch.float64).unsqueeze(1)
    stack = PolyStack(32, 16, 4, activation=lambda z: gain * z.sin()).double()
    expected = feat
    for weight, coeffs in zip(stack.weight, stack.coeffs, strict=True):
        expected = gain * reference.poly_aggregate(graph, expected @ weight, coeffs, "sin")
    torch.testing.assert_close(stack(graph, feat), expected)
