"""What is special to the general layer's CUDA kernels, on the emulator and on a GPU."""

import copy
from functools import partial

import emulator
import pytest
import torch
from samples import TOLERANCE, assert_matches_reference, assert_near, awkward_edges
from test_cuda import only_cuda_kernels, training_step

from bifurdgl import prepare, reference
from bifurdgl.nn import PolyStack
from bifurdgl.ops.normalize import normalized
from bifurdgl.ops.route import run_layers
from bifurdgl.runtime.plan import Settings, Tensors
from bifurdgl.runtime.replay import EAGER_STEPS, replay

each_norm = pytest.mark.parametrize("feature_norm", [None, "batch", "layer"])
both_norms = pytest.mark.parametrize("feature_norm", ["batch", "layer"])


def general_stack(width, layers, order, feature_norm, **options):
    options = {"keep": 0.6, "step": 0.7, "channel_filter": True, "bias": True} | options
    return PolyStack(width, layers, order, feature_norm=feature_norm, **options)


def results(stack, graph, feat):
    """The output and every gradient, with `feat` as the field too."""
    torch.manual_seed(1)
    out = stack(graph, feat.requires_grad_(), field=feat)
    return out, *torch.autograd.grad(out, [feat, *stack.parameters()], feat)


def check_layer(
    device, dtype, nodes, sizes, order, feature_norm, by_channel=True, shifted=None, bias=True
):
    """One native call each way against the reference. With one of `sizes`, it has no weight.

    The input named `shifted` lies at an odd address.
    """
    edges, width = awkward_edges(nodes, 3 * nodes, hub=nodes), sizes[-1]
    keep = 0.6 if sizes[0] == width else 0.0
    inputs = {"feat": torch.randn(nodes, sizes[0]), "field": torch.randn(1, nodes, width) / 2}
    inputs["coeffs"] = (0.5 + torch.rand(1, order + 1, *[width] * by_channel)) / (order + 1)
    inputs["edge_weight"] = torch.rand(edges.shape[1]) + 0.1
    if bias:
        inputs["bias"] = torch.randn(1, width) / 4
    if len(sizes) == 2:
        inputs["weight"] = torch.randn(1, *sizes) / sizes[0] ** 0.5
    if feature_norm:
        inputs["norm_weight"] = 0.7 + torch.randn(1, width) / 4
        inputs["norm_bias"] = torch.randn(1, width) / 4
    options = {"activation": "tanh", "basis": "chebyshev", "keep": keep, "step": 0.7}
    settings = Settings(**options, channel_filter=by_channel, feature_norm=feature_norm or "none")

    def ours(edge_weight, **tensors):
        if shifted:
            flat = tensors[shifted].flatten()
            tensors[shifted] = torch.cat([flat[:1], flat])[1:].view_as(tensors[shifted])
        matrix = normalized(prepare(edges, num_nodes=nodes), "both", dtype, device, edge_weight)
        out = run_layers(matrix, Tensors(**tensors), settings)
        assert out.grad_fn.name() == "_FusedBackward"
        return out

    def exact(weight=None, **tensors):
        weight = torch.eye(width).double()[None] if weight is None else weight
        return reference.poly_stack(
            edges, weight=weight, feature_norm=feature_norm, **options, **tensors
        )

    assert_matches_reference(ours, exact, inputs, device, dtype)


@only_cuda_kernels
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize(
    ("width", "feature_norm", "by_channel"),
    [(264, "layer", True), (259, "layer", False), (264, "batch", False), (259, "batch", True)],
)
def test_row_kernels_on_rows_of_several_slices(device, dtype, width, feature_norm, by_channel):
    check_layer(device, dtype, 37, [width], 2, feature_norm, by_channel)


@only_cuda_kernels
def test_row_kernels_on_more_slices_than_lanes(device):
    check_layer(device, torch.float64, 3, [33 * 64 + 1], 0, "layer")


@only_cuda_kernels
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("order", [0, 3, 4, 7])
def test_row_kernels_with_more_terms_than_one_launch_holds(device, order, by_channel):
    check_layer(device, torch.float64, 30, [5, 12], order, None, by_channel)


@only_cuda_kernels
@pytest.mark.parametrize("shifted", ["feat", "field", "coeffs", "bias", "norm_weight"])
def test_row_kernels_with_a_tensor_at_an_odd_address(device, shifted):
    check_layer(device, torch.float32, 20, [16], 1, "batch", shifted=shifted)


@only_cuda_kernels
@both_norms
@pytest.mark.parametrize("shape", [(1500, 24), (70, 300)])
def test_a_variance_does_not_cancel_under_a_large_mean(device, feature_norm, shape):
    feat, ones = 1000 + torch.randn(shape), torch.ones(shape[1], device=device)
    tensors = Tensors(feat.to(device), norm_weight=ones, norm_bias=0 * ones)
    out = run_layers(None, tensors, Settings(feature_norm=feature_norm))
    # The mean's last bit is 6e-5 of the spread. Sums of squares would leave errors of a tenth.
    spread = out.double().std(int(feature_norm == "layer"), correction=0)
    assert_near(spread, torch.ones(len(spread)), 5e-5)
    assert out.double().mean(int(feature_norm == "layer")).abs().max() < 2e-4


@pytest.mark.emulator
@each_norm
def test_bits_do_not_depend_on_the_order_of_threads(monkeypatch, feature_norm):
    graph, feat = awkward_edges(300, 900), torch.randn(300, 24)
    stack, runs = general_stack(24, 2, 2, feature_norm, dropout=0.2), []
    for order in (emulator.ASCENDING, emulator.DESCENDING, emulator.RANDOM):
        emulator.load().install(monkeypatch, order=order)
        runs.append(results(stack, graph, feat))
    assert all(all(map(torch.equal, runs[0], other)) for other in runs[1:])


@pytest.mark.emulator
@each_norm
@pytest.mark.parametrize("by_channel", [False, True])
def test_launches_are_few_and_none_starts_early(monkeypatch, feature_norm, by_channel):
    gpu, graph, launches = emulator.load(), prepare(awkward_edges(20, 40, 9), num_nodes=20), []
    gpu.install(monkeypatch)
    stack = partial(general_stack, 8, order=1, feature_norm=feature_norm, channel_filter=by_channel)
    results(stack(1), graph, torch.randn(20, 8))  # normalises the matrix
    early = gpu.count("early_launches")
    for layers in (2, 4):
        before = gpu.count("launches")
        results(stack(layers), graph, torch.randn(20, 8))
        launches.append(gpu.count("launches") - before)
    # Three each way, and every second layer forms its input again.
    each_layer = 6.5 + 4 * (feature_norm == "batch") + 2 * by_channel
    assert launches[1] - launches[0] == 2 * each_layer
    assert gpu.count("early_launches") == early


@pytest.mark.cuda
@each_norm
@pytest.mark.parametrize("width", [32, 128])
def test_many_rows_for_each_block(feature_norm, width):
    device = torch.device("cuda", torch.cuda.current_device())
    bias = feature_norm != "batch"  # whose gradient is then only the rounding of 30,000 terms
    check_layer(device, torch.float32, 30_000, [width, width], 2, feature_norm, bias=bias)


@pytest.mark.cuda
@each_norm
def test_replayed_training_is_eager_training(feature_norm):
    graph = prepare(awkward_edges(nodes=900, edges=4000, hub=1700), num_nodes=900)
    eager = general_stack(64, 8, 2, feature_norm, period=2).cuda()
    replayed = copy.deepcopy(eager)
    feat, field, target = torch.randn(3, 900, 64, device="cuda")
    eager_step, step = (
        training_step(partial(model, graph, feat, field=field), model.parameters(), target)
        for model in (eager, replayed)
    )
    losses, expected = (
        torch.stack([run() for _ in range(EAGER_STEPS + 4)])
        for run in (replay(step, "cuda"), eager_step)
    )
    torch.testing.assert_close(losses, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict())


@pytest.mark.cuda
@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("nodes", "width", "order"), [(2700, 32, 1), (20_000, 128, 3)])
def test_every_run_gives_the_same_bits(feature_norm, dtype, nodes, width, order):
    graph = prepare(awkward_edges(nodes, 5 * nodes, hub=nodes // 10), num_nodes=nodes)
    stack = general_stack(width, 16, order, feature_norm, channel_filter=order == 1, dropout=0.1)
    feat = torch.randn(nodes, width, device="cuda", dtype=dtype)
    first = results(stack.cuda(), graph, feat.clone())
    for _ in range(10):
        results(stack, graph, -2 * feat)  # so that a stale buffer holds other numbers
        assert all(map(torch.equal, results(stack, graph, feat.clone()), first))
