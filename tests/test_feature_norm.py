"""BatchNorm and LayerNorm inside a stack: their state, and inputs that are hard to normalise."""

import copy
from functools import partial

import pytest
import torch
from general_cases import (
    EVERYTHING,
    FEATURE_NORMS,
    RUNNING,
    call,
    call_reference,
    check_stack,
    only_fused,
    random_tensors,
)
from samples import DTYPES, STOCK_FACTOR, TOLERANCE, assert_near, awkward_edges, largest

from bifurdgl.nn import PolyStack

NODES = 61
EDGES = awkward_edges(NODES)
NO_EDGES = torch.zeros((2, 0), dtype=torch.int64)
each_norm = pytest.mark.parametrize("feature_norm", FEATURE_NORMS[1:])


def test_the_state_has_the_documented_shapes_and_starts_as_torchs():
    stack = PolyStack(4, 7, 2, feature_norm="batch", **EVERYTHING)
    assert {name: tuple(p.shape) for name, p in stack.named_parameters()} == {
        "weight": (2, 4, 4),
        "coeffs": (2, 3, 4),
        "bias": (2, 4),
        "norm_weight": (2, 4),
        "norm_bias": (2, 4),
    }
    fresh = {"norm_weight": torch.ones(2, 4), "norm_bias": torch.zeros(2, 4)}
    fresh |= {"running_mean": torch.zeros(7, 4), "running_var": torch.ones(7, 4)}
    fresh["num_batches_tracked"] = torch.tensor(0)
    torch.testing.assert_close({name: stack.state_dict()[name] for name in fresh}, fresh)
    stack(EDGES, torch.randn(NODES, 4)).square().sum().backward()
    torch.optim.SGD(stack.parameters(), 0.1).step()
    assert not any(torch.equal(stack.state_dict()[name], fresh[name]) for name in fresh)
    stack.reset_parameters()
    torch.testing.assert_close({name: stack.state_dict()[name] for name in fresh}, fresh)
    layer_norm = PolyStack(4, 7, feature_norm="layer")
    assert layer_norm.norm_weight.shape == (7, 4) and not list(layer_norm.buffers())


def once(loss, stack):
    loss.backward()


def twice(loss, stack):
    loss.backward(retain_graph=True)
    loss.backward()


def to_second_order(loss, stack):
    torch.autograd.grad(loss, stack.weight, create_graph=True)[0].square().sum().backward()


@pytest.mark.parametrize("backward", [once, twice, to_second_order])
@pytest.mark.parametrize("activation", ["tanh", torch.nn.functional.gelu])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_running_statistics_move_once_a_step(checkpoint, activation, backward):
    stack = PolyStack(
        6, 9, 1, activation, feature_norm="batch", checkpoint=checkpoint, **EVERYTHING
    )
    state = copy.deepcopy(stack.double().state_dict())
    del state["num_batches_tracked"]
    for steps in (1, 2):
        feat = torch.randn(NODES, 6, dtype=torch.float64) + 1
        backward(stack(EDGES, feat).square().sum(), stack)
        call_reference(stack, EDGES, feat=feat, **state)
        assert stack.num_batches_tracked == steps
        for name in RUNNING:
            assert_near(getattr(stack, name), state[name], TOLERANCE[torch.float64], name)


@pytest.mark.parametrize(
    ("dtype", "checkpoint"), [*zip(DTYPES, [True, False] * 2, strict=True)], ids=str
)
def test_eval_mode_takes_the_running_statistics_and_leaves_them(device, checkpoint, dtype):
    options = {"feature_norm": "batch", "checkpoint": checkpoint, "dropout": 0.5}
    stack = PolyStack(20, 5, 2, **options, **EVERYTHING).eval()
    check_stack(device, dtype, EDGES, stack, random_tensors(stack, (NODES, 20), "shared"))
    assert stack.num_batches_tracked == 0


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_later_step_does_not_change_an_earlier_calls_gradient(training, checkpoint, create_graph):
    stack = PolyStack(6, 5, feature_norm="batch", checkpoint=checkpoint).double()
    feat = torch.randn(NODES, 6, dtype=torch.float64)
    loss = stack.train(training)(EDGES, feat).square().sum()
    expected = torch.autograd.grad(loss, stack.weight, retain_graph=True)
    stack.train()(EDGES, 3 * feat + 1)
    stack.train(not training)
    actual = torch.autograd.grad(loss, stack.weight, create_graph=create_graph)
    torch.testing.assert_close(actual, expected)


@each_norm
@pytest.mark.parametrize(
    ("nodes", "width", "source"), [(3000, 7, "field"), (200, 100, "bias"), (200, 20, "feat")]
)
def test_a_mean_of_1000_times_the_spread(device, nodes, width, source, feature_norm):
    """A variance taken as E z² − (E z)² would be off by a tenth here."""
    stack = PolyStack(width, 1, feature_norm=feature_norm, bias=True).to(device)
    tensors = random_tensors(stack, (nodes, width), "shared")
    tensors |= {"weight": torch.eye(width)[None], "coeffs": torch.tensor([[1.0, 0]])}
    # In 20 bits, so that the product is exact on tensor cores too.
    tensors[source] = (1024 * tensors[source]).round() / 1024 + 1000
    probe = torch.randn(nodes, width)

    def results(function, *place):
        leaves = {name: t.detach().to(*place).requires_grad_() for name, t in tensors.items()}
        running = {name: torch.zeros(1, width).to(*place) for name in RUNNING}
        running = running if feature_norm == "batch" else {}
        out = function(stack, NO_EDGES, **leaves, **running)
        names = "feat", "field", "norm_weight", "norm_bias"
        grads = torch.autograd.grad(out, [leaves[name] for name in names], probe.to(out))
        return {"output": out, **dict(zip(names, grads, strict=True)), **running}

    with only_fused():
        ours = results(call, device, torch.float32)
    exact, stock = (results(call_reference, dtype) for dtype in (torch.float64, torch.float32))
    for name, expected in exact.items():
        # Z and its mean are each rounded to half a place of 1000.
        tolerance = 1000 * torch.finfo(torch.float32).eps
        if feature_norm == "layer":  # a row whose spread is small by chance magnifies that
            tolerance += STOCK_FACTOR * largest(stock[name] - expected) / largest(expected)
        assert_near(ours[name], expected, tolerance, name)


@pytest.mark.parametrize("width", [1, 2, 32])
@pytest.mark.parametrize("outliers", [slice(1), slice(0, None, 192), slice(2000, None)], ids=str)
def test_the_variance_does_not_depend_on_where_outliers_lie(device, outliers, width):
    """Sums of squares taken about an outlying row would cancel."""
    stack = PolyStack(width, 1, 0, feature_norm="batch").to(device)
    torch.nn.init.zeros_(stack.weight)
    torch.nn.init.zeros_(stack.running_var)
    field = torch.randn(3000, width)
    field[outliers] += 300
    stack(NO_EDGES, field.to(device), field=field.to(device))
    # The bound of a sum of a few hundred rounded squares.
    tolerance = 16 * torch.finfo(torch.float32).eps
    assert_near(10 * stack.running_var[0], field.double().var(0), tolerance, "variance")


@each_norm
def test_half_precision_whose_squares_overflow(device, feature_norm):
    stack = PolyStack(16, 2, feature_norm=feature_norm)
    tensors = random_tensors(stack, (NODES, 16), "shared")
    tensors["field"] *= 400
    check_stack(device, torch.float16, EDGES, stack, tensors)


@each_norm
def test_numbers_that_are_all_equal_give_the_shift(device, feature_norm):
    stack = PolyStack(20, 2, 1, None, feature_norm=feature_norm).to(device)
    torch.nn.init.zeros_(stack.weight)
    torch.nn.init.normal_(stack.norm_bias)
    field = torch.full((NODES, 20), 3.0, device=device, requires_grad=True)
    out = stack(EDGES, torch.ones_like(field), field=field)
    # Rounding the mean by one place, and dividing by √ε, moves the result by 7.5·10⁻⁵.
    torch.testing.assert_close(out, stack.norm_bias[1].expand_as(out), rtol=0, atol=1e-4)
    assert torch.autograd.grad(out, field, torch.randn_like(out))[0].isfinite().all()


@each_norm
def test_a_nan_reaches_its_own_column_or_row_only(device, feature_norm):
    stack = PolyStack(20, 1, feature_norm=feature_norm).to(device)
    feat, field = torch.randn(2, NODES, 20, device=device)
    field[5, 17] = torch.nan
    expected = torch.zeros(NODES, 20, dtype=torch.bool)
    expected[(..., 17) if feature_norm == "batch" else 5] = True
    assert torch.equal(stack(EDGES, feat, field=field).isnan().cpu(), expected)


@pytest.mark.parametrize("activation", ["sin", torch.nn.functional.gelu])
def test_one_row_has_no_variance_to_train_on(device, activation):
    stack = PolyStack(4, 2, 1, activation, feature_norm="batch").to(device)
    with pytest.raises(ValueError, match=r"feat must have more than one row.*got 1"):
        stack(NO_EDGES, torch.ones(1, 4, device=device))
    assert stack.num_batches_tracked == 0 and not stack.running_mean.any()
    case = partial(check_stack, device, torch.float64, NO_EDGES, fused=False)
    stack.cpu()
    case(stack, random_tensors(stack, (1, 3, 4)))
    case(stack.eval(), random_tensors(stack.cpu(), (1, 4)))


@pytest.mark.parametrize("feature_norm", FEATURE_NORMS)
@pytest.mark.parametrize("checkpoint", [False, True])
def test_zero_rows_give_zero_gradients_and_leave_the_statistics(device, checkpoint, feature_norm):
    stack = PolyStack(4, 3, feature_norm=feature_norm, checkpoint=checkpoint, **EVERYTHING)
    feat = torch.ones(0, 4, device=device, requires_grad=True)
    out = stack.to(device)(NO_EDGES, feat, field=feat, all_layers=True)
    assert out.shape == (3, 0, 4)
    assert not any(g.any() for g in torch.autograd.grad(out.sum(), [feat, *stack.parameters()]))
    if feature_norm == "batch":
        assert not stack.running_mean.any() and stack.running_var.eq(1).all()


@each_norm
def test_autocast_keeps_the_state_in_float32(device, feature_norm):
    stack = PolyStack(16, 3, feature_norm=feature_norm, **EVERYTHING).to(device)
    plain, (feat, field) = copy.deepcopy(stack), torch.randn(2, NODES, 16, device=device)
    with torch.autocast(device.type, torch.bfloat16), only_fused():
        out = stack(EDGES, feat, field=field.requires_grad_())
    assert out.dtype == torch.bfloat16
    expected = plain(EDGES, feat, field=field)
    results = [
        [y, *torch.autograd.grad(y, [field, m.weight, m.norm_weight], feat.to(y)), *m.buffers()]
        for y, m in ((out, stack), (expected, plain))
    ]
    assert [t.dtype for t in results[0][1:]] == [t.dtype for t in results[1][1:]]
    for ours, exact in zip(*results, strict=True):
        assert_near(ours, exact.cpu().double(), TOLERANCE[torch.bfloat16])
