"""What is special to the CUDA kernels, on the emulator and on a GPU if there is one."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TOLERANCE, assert_matches_reference, assert_near, awkward_edges, call_with

from bifurdgl import poly_aggregate, prepare, reference
from bifurdgl.nn import PolyStack
from bifurdgl.runtime import native
from bifurdgl.runtime.cuda_schedule import SEGMENT_ENTRIES, TILE_ENTRIES, TILE_ROWS, cuda_schedule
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


@given(
    runs=st.lists(
        st.tuples(st.sampled_from([0, 1, 9, 32, 511, 512, 513, 2000]), st.integers(1, 70))
    ),
    multiprocessors=st.sampled_from([1, 3, 132]),
)
def test_a_schedule_covers_every_row_and_entry_once_within_its_limits(runs, multiprocessors):
    degrees = [degree for degree, count in runs for _ in range(count)]
    rowptr = torch.tensor([0, *degrees]).cumsum(0).int()
    schedule = cuda_schedule(rowptr, multiprocessors)
    records, rowptr = schedule.records.tolist(), rowptr.tolist()
    tiles = len(records) - schedule.segments
    next_row = next_entry = 0
    for row, rows, begin, end in records[:tiles]:
        assert row == next_row and rows <= TILE_ROWS
        next_row += max(rows, 1)
        parts = [(row, rows, begin, end)] if rows else records[tiles + begin : tiles + end]
        for part_row, part_rows, first, last in parts:
            assert (part_row, part_rows, first) == (row, max(rows, 1), next_entry)
            assert last - first <= (TILE_ENTRIES if rows else SEGMENT_ENTRIES)
            next_entry = last
        assert next_entry == rowptr[next_row]
    assert next_row == len(degrees)


@only_cuda_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [3, 32, 64, 128, 260])
def test_hubs_and_the_fullest_tiles(device, dtype, width):
    degrees = [32] * 31 + [512, 513, 1025, 0, 0, 1, 511, 0] + [2] * 40 + [1536]
    check_stack(device, dtype, graph_with_degrees(degrees), len(degrees), width, 2)


@only_cuda_kernels
@pytest.mark.parametrize("width", [4, 130])
def test_edge_weight_gradients_at_hubs(device, width):
    graph = graph_with_degrees([3, 1100, 0, 513, 7])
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
    graph = prepare(awkward_edges(nodes=900, edges=4000, hub=700), num_nodes=900)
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
    graph = prepare(awkward_edges(hub=700).to(graph_device), num_nodes=61)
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
