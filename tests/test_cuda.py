"""What is special to the CUDA kernels, on the emulator and on a GPU if there is one."""

import copy
import gc
from functools import partial

import emulator
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TOLERANCE, assert_matches_reference, assert_near, awkward_edges, call_with
from torch.utils.checkpoint import checkpoint

from bifurdgl import poly_aggregate, prepare, reference
from bifurdgl.nn import PolyStack
from bifurdgl.runtime import native
from bifurdgl.runtime.cuda_schedule import cuda_schedule
from bifurdgl.runtime.replay import EAGER_STEPS, replay

only_cuda_kernels = pytest.mark.parametrize(
    "device",
    [
        pytest.param("emulator", marks=pytest.mark.emulator),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
    indirect=True,
)


def graph_with_degrees(degrees):
    """An edge_index whose matrix and transpose both have rows of these lengths."""
    ends = torch.repeat_interleave(torch.tensor(degrees))
    return torch.stack([ends[torch.randperm(len(ends))], ends])


def check_stack(device, dtype, graph, nodes, width, order):
    stack = PolyStack(width, 2, order, bias=True)
    inputs = {"feat": torch.randn(nodes, width), "weight": stack.weight}
    inputs |= {"coeffs": torch.rand(2, order + 1) / (order + 1), "bias": torch.randn(2, width) / 4}
    exact = partial(reference.poly_stack, graph)
    assert_matches_reference(partial(call_with, stack, graph), exact, inputs, device, dtype)


def schedule_of(degrees, col, device=emulator.H100, multiprocessors=2):
    rowptr, extension = torch.tensor([0, *degrees]).cumsum(0).int(), emulator.load().extension
    return cuda_schedule(extension, rowptr, col.int(), len(degrees), device, multiprocessors)


@given(
    runs=st.lists(
        st.tuples(st.sampled_from([0, 1, 9, 32, 1024, 1025, 1536, 1537]), st.integers(1, 70))
    ),
    device=st.sampled_from([emulator.H100, emulator.SM_86]),
    multiprocessors=st.sampled_from([1, 3, 132]),
)
def test_a_schedule_covers_every_row_and_entry_once_within_its_limits(
    runs, device, multiprocessors
):
    degrees = [degree for degree, count in runs for _ in range(count)]
    schedule = schedule_of(degrees, torch.zeros(sum(degrees)), device, multiprocessors)
    limits, tiles = emulator.load().extension.cuda_limits(device), schedule.tiles
    records = schedule.table[: 4 * (tiles + schedule.segments)].view(-1, 4).tolist()
    rowptr = torch.tensor([0, *degrees]).cumsum(0).tolist()
    next_row = next_entry = 0
    for row, rows, begin, end in records[:tiles]:
        assert row == next_row and rows <= limits["tile_rows"]
        next_row += max(rows, 1)
        parts = [(row, rows, begin, end)] if rows else records[tiles + begin : tiles + end]
        for part_row, part_rows, first, last in parts:
            assert (part_row, part_rows, first) == (row, max(rows, 1), next_entry)
            assert last - first <= schedule.longest <= limits["tile_entries"]
            next_entry = last
        assert next_entry == rowptr[next_row]
    assert next_row == len(degrees)


def test_a_small_graph_gives_each_multiprocessor_one_tile():
    degrees = torch.randint(1, 10, (2708,)).tolist()
    schedule = schedule_of(degrees, torch.zeros(sum(degrees)), multiprocessors=132)
    assert 125 <= schedule.tiles <= 132


def test_only_a_graph_with_distant_hubs_has_its_columns_marked():
    rows = torch.arange(1000).repeat_interleave(4)
    assert "marked_col" not in schedule_of([4] * 1000, (rows + 1) % 1000).fields()
    col = torch.where(torch.arange(4000) % 2 == 0, rows % 5, (rows + 500) % 1000)
    marked = schedule_of([4] * 1000, col).table[-4000:]
    assert torch.equal(marked & (2**31 - 1), col.int())
    assert torch.equal(marked < 0, col >= 5)


@only_cuda_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_features_larger_than_the_cache(device, dtype):
    nodes = 450_000 if device.type == "cuda" else 600
    graph = (nodes * torch.rand(2, 2 * nodes) ** 4).long()
    graph = torch.randperm(nodes)[graph]
    adjacency = prepare(graph, num_nodes=nodes, device=device)
    assert "marked_col" in adjacency.entries(device).pattern.scheduled().fields()
    stack, feat = PolyStack(64, 2).to(device), torch.randn(nodes, 64, device=device).to(dtype)
    with torch.no_grad():
        parameters = (parameter.double() for parameter in stack.parameters())
        expected = reference.poly_stack(graph, feat.double(), *parameters)
    assert_near(stack(adjacency, feat), expected.cpu(), TOLERANCE[dtype])


@only_cuda_kernels
@pytest.mark.parametrize("width", [32, 128])
def test_64_layers_on_tensor_cores_keep_float32s_accuracy(device, width):
    graph = awkward_edges(nodes=14, edges=40, hub=5)
    stack = PolyStack(width, 64, coeffs=[0.95, 0.1])
    inputs = {"feat": torch.randn(14, width), "weight": stack.weight, "coeffs": stack.coeffs}
    exact = partial(reference.poly_stack, graph)
    assert_matches_reference(partial(call_with, stack, graph), exact, inputs, device, torch.float32)


@only_cuda_kernels
@pytest.mark.parametrize("width", [20, 64, 128])
def test_torchs_switch_allows_tf32(device, width, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    graph, stack, feat = awkward_edges(), PolyStack(width, 3).to(device), torch.randn(61, width)

    def results(function, dtype):
        inputs = [t.detach().to(device, dtype).requires_grad_() for t in (feat, stack.weight)]
        out = function(inputs[0], weight=inputs[1], coeffs=stack.coeffs.to(dtype))
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    exact = results(partial(reference.poly_stack, graph), torch.float64)
    for allowed, least, most in [(False, 0, 1e-6), (True, 1e-4, 2e-3)]:
        torch.backends.cuda.matmul.allow_tf32 = allowed
        ours = results(partial(call_with, stack, graph), torch.float32)
        for actual, expected in zip(ours, exact, strict=True):
            assert least <= (actual - expected).norm() / expected.norm() <= most
        spoiled = feat.to(device, copy=True).index_fill_(0, torch.tensor(60).to(device), torch.inf)
        assert stack(graph, spoiled).isnan().all(1).tolist() == [False] * 60 + [True]


@only_cuda_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [3, 32, 64, 128, 260])
def test_hubs_and_the_fullest_tiles(device, dtype, width):
    degrees = [48] * 32 + [1537, 0, 0, 1, 511, 0] + [2] * 40 + [1536, 2049]
    check_stack(device, dtype, graph_with_degrees(degrees), len(degrees), width, 2)


@only_cuda_kernels
@pytest.mark.parametrize("width", [4, 130])
def test_edge_weight_gradients_at_hubs(device, width):
    graph = graph_with_degrees([3, 1600, 0, 513, 7])
    inputs = {"feat": torch.randn(5, width), "edge_weight": torch.rand(graph.shape[1]) + 0.1}
    options = {"coeffs": [0.5, 0.5], "activation": "tanh"}
    ours, exact = (partial(f, graph, **options) for f in (poly_aggregate, reference.poly_aggregate))
    assert_matches_reference(ours, exact, inputs, device, torch.float64)


@only_cuda_kernels
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize("shifted", ["feat", "weight", "bias", "out_grad"])
def test_any_one_tensor_at_an_odd_address(device, dtype, shifted):
    graph, stack = awkward_edges(), PolyStack(16, 2, bias=True)
    tensors = {name: torch.randn(61, 16, dtype=dtype) for name in ("feat", "out_grad")}
    tensors |= {name: p.to(native.real_dtype(dtype)) for name, p in stack.named_parameters()}

    def run(shift):
        inputs = {name: tensor.detach().to(device) for name, tensor in tensors.items()}
        flat = inputs[shifted].flatten()
        inputs[shifted] = torch.cat([flat[:shift], flat])[shift:].view_as(inputs[shifted])
        out_grad = inputs.pop("out_grad")
        out = call_with(stack, graph, **{n: t.requires_grad_() for n, t in inputs.items()})
        return out, *torch.autograd.grad(out, list(inputs.values()), out_grad)

    for odd, even in zip(run(1), run(0), strict=True):
        assert_near(odd, even.cpu().double(), TOLERANCE[dtype])


@only_cuda_kernels
def test_sine_of_large_and_small_numbers_side_by_side(device):
    feat = torch.tensor([[0.5, 1e7, -3.0, -3e30], [8192.0, 1.0, 2.0, 3.0]])
    out = poly_aggregate(torch.zeros((2, 0), dtype=torch.int64), feat.to(device), [1.0], "sin")
    assert_near(out, feat.double().sin(), 4e-7)


def training_step(forward, parameters, target):
    optimizer = torch.optim.Adam(parameters, lr=1e-3, capturable=True)

    def step():
        optimizer.zero_grad()
        loss = (forward() - target).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def test_replay_leaves_a_cpu_step_alone():
    assert replay(print, "cpu") is print
    with pytest.raises(TypeError, match="step must be a function"):
        replay(None, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("width", [64, 128, 160])
def test_replayed_training_is_eager_training(width):
    graph = prepare(awkward_edges(nodes=900, edges=4000, hub=1700), num_nodes=900)
    eager = PolyStack(width, 8, 2, bias=True).cuda()
    replayed = copy.deepcopy(eager)
    feat, target = torch.randn(2, 900, width, device="cuda")
    eager_step, step = (
        training_step(partial(model, graph, feat), model.parameters(), target)
        for model in (eager, replayed)
    )
    losses, expected = (
        torch.stack([run() for _ in range(EAGER_STEPS + 4)])
        for run in (replay(step, "cuda"), eager_step)
    )
    torch.testing.assert_close(losses, expected, rtol=1e-6, atol=0)


@pytest.mark.cuda
def test_replay_draws_a_new_dropout_mask_each_time():
    graph, stack = prepare(awkward_edges(), num_nodes=61), PolyStack(16, 2, dropout=0.5).cuda()
    step = replay(partial(stack, graph, torch.randn(61, 16, device="cuda")), "cuda")
    *_, first, second = (step() for _ in range(EAGER_STEPS + 2))
    assert not torch.equal(first == 0, second == 0)


@pytest.mark.cuda
@pytest.mark.parametrize("graph_device", ["cpu", "cuda"])
def test_a_step_after_the_first_never_waits_for_the_device(graph_device):
    graph = prepare(awkward_edges(hub=1700).to(graph_device), num_nodes=61)
    stack, feat = PolyStack(16, 4, 2).cuda(), torch.randn(61, 16, device="cuda")
    stack(graph, feat).sum().backward()
    first = stack.weight.grad.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack(graph, feat).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(stack.weight.grad, 2 * first)


@pytest.mark.cuda
def test_kernels_run_on_the_current_stream():
    graph, feat = prepare(awkward_edges(), num_nodes=61), torch.randn(61, 16, device="cuda")
    expected, late = poly_aggregate(graph, feat, [0.5, 0.5]), torch.zeros_like(feat)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = poly_aggregate(graph, late.copy_(feat), [0.5, 0.5])
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("width", [32, 64, 128])
def test_many_tiles_for_each_block(width):
    graph = awkward_edges(nodes=30_000, edges=100_000, hub=3000)
    check_stack(torch.device("cuda"), torch.float32, graph, 30_000, width, 2)


@pytest.mark.cuda
def test_offsets_beyond_2_to_the_31():
    nodes, width = 2**21 + 64, 1024
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    feat = torch.zeros((nodes, width), dtype=torch.float16, device="cuda")
    feat[-2] = 3
    graph = torch.tensor([[nodes - 2], [nodes - 1]], device="cuda")
    out = poly_aggregate(graph, feat, [0, 1], norm="none")
    assert out[-1].eq(3).all() and not out[:64].any() and not out[-64:-1].any()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("nodes", "width", "order"), [(2700, 64, 1), (20_000, 128, 3)])
def test_overlapping_launches_always_give_the_same_bits(dtype, nodes, width, order):
    graph = prepare(awkward_edges(nodes, 5 * nodes, hub=nodes // 10), num_nodes=nodes)
    stack = PolyStack(width, 32, order, bias=True).cuda()
    feat = torch.randn(nodes, width, device="cuda", dtype=dtype, requires_grad=True)

    def run(scale):
        out = stack(graph, scale * feat)
        return out, *torch.autograd.grad(out, [feat, *stack.parameters()], feat)

    first = run(1)
    for _ in range(30):
        run(-2)  # so that a stale buffer holds other numbers
        assert all(map(torch.equal, run(1), first))


@pytest.mark.cuda
def test_a_capture_survives_an_earlier_replay_that_awaits_collection():
    feat = torch.ones(8, device="cuda")

    def step():
        if torch.cuda.is_current_stream_capturing():
            earlier.clear()
            [[] for _ in range(200_000)]  # enough new objects to start a full collection
        return 2 * feat

    earlier = []
    for _ in range(2):
        replayed = replay(step, "cuda")
        assert all(replayed().eq(2).all() for _ in range(EAGER_STEPS + 2))
        replayed.cycle = replayed
        earlier.append(replayed)
    assert gc.isenabled()


@pytest.mark.cuda
@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpointing_draws_the_same_masks(reentrant):
    graph, stack = prepare(awkward_edges(), num_nodes=61), PolyStack(16, 3, dropout=0.5).cuda()
    grads = []
    for call in (stack, partial(checkpoint, stack, use_reentrant=reentrant)):
        torch.manual_seed(1)
        feat = torch.randn(61, 16, device="cuda", requires_grad=True)
        call(graph, feat).sum().backward()
        grads.append(feat.grad)
    assert grads[0].any() and torch.equal(*grads)


@pytest.mark.cuda
def test_compiling_to_cuda_graphs():
    graph = prepare(awkward_edges(hub=1700), num_nodes=61, device="cuda")
    stack = PolyStack(16, 4, 2).cuda()
    compiled = torch.compile(stack, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        feat = torch.randn(61, 16, device="cuda", requires_grad=True)
        results = []
        for call in (compiled, stack):
            out = call(graph, feat)
            grads = torch.autograd.grad(out.sum(), [feat, stack.weight])
            results.append([result.clone() for result in (out, *grads)])
        torch.testing.assert_close(*results)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
