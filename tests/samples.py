"""Graphs that have hurt sparse kernels, and the comparison with the reference."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

HALVES = (torch.float16, torch.bfloat16)
# How many times stock PyTorch's error ours may be, in half precision.
STOCK_FACTOR = 2
# The largest error allowed, as a share of the largest expected value. In half precision it is only
# a ceiling, for an input on which stock PyTorch does badly.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
DTYPES = list(TOLERANCE)
# The same values, contiguous, strided, and at an odd address.
LAYOUTS = [
    torch.clone,
    lambda t: torch.stack([t, t], -1)[..., 0],
    lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
]


def random_filter(*shape):
    coeffs = torch.randn(shape, dtype=torch.float64)
    return coeffs / coeffs.abs().sum(-1, keepdim=True)


def awkward_edges(nodes=61, edges=200, hub=300, seed=0):
    """A directed edge_index with a hub each way, parallel edges, loops, and empty rows."""
    generator = torch.Generator().manual_seed(seed)
    linked = max(1, nodes - 3)
    edge_index = torch.randint(linked, (2, edges + 2 * hub), generator=generator)
    edge_index[1, :hub] = linked // 2
    edge_index[0, hub : 2 * hub] = 0
    return edge_index[:, torch.randperm(edge_index.shape[1], generator=generator)]


def clustered_edges(nodes, size=40):
    """Tight communities under shuffled ids, which a new numbering helps most."""
    inside = torch.randint(size, (2, 6 * nodes)) + size * torch.randint(nodes // size, (6 * nodes,))
    return torch.randperm(nodes)[torch.cat([inside, awkward_edges(nodes, 100, 50)], 1)]


def assert_near(actual, expected, tolerance, name="output", floor=0.0):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error = (actual.detach().cpu().double() - expected.detach()).abs().max().item()
        allowed = tolerance * max(expected.abs().max().item(), floor)
        assert error <= allowed, f"{name} is off by {error:.3g}, more than {allowed:.3g}"


class StoredIn(TorchDispatchMode):
    """Makes float64 code err as stock PyTorch does in `dtype`: each op's result is rounded to it.

    Unlike a real run, this also works through DGL, which has no half precision on a CPU. It is the
    stricter of the two, since some of torch's own long sums round every term.
    """

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for out in result if isinstance(result, tuple | list) else [result]:
            if not op.is_view and getattr(out, "dtype", None) == torch.float64:
                out.copy_(out.to(self.dtype))
        return result


def largest(tensor):
    return float(tensor.detach().abs().max()) if tensor.numel() else 0.0


def earned_tolerance(dtype, stock_error, size):
    """What a half-precision result of `size` may be off by, as a share of it.

    One unit in the last place is added, as stock PyTorch can be exact by luck.
    """
    earned = STOCK_FACTOR * stock_error / (size or 1) + torch.finfo(dtype).eps
    return earned if earned < TOLERANCE[dtype] else TOLERANCE[dtype]  # also if stock overflowed


def assert_as_near_as_stock(actual, compute, dtype):
    """Compare tensors computed in half precision with those that `compute()` gives in float64."""
    with StoredIn(dtype):
        stock = compute()
    for place, (ours, theirs, expected) in enumerate(zip(actual, stock, compute(), strict=True)):
        if expected is not None:
            tolerance = earned_tolerance(dtype, largest(theirs - expected), largest(expected))
            assert_near(ours, expected, tolerance, f"result {place}")


def assert_matches_reference(
    ours, reference, inputs, device, dtype, may_cancel=False, cancelled=()
):
    """Compare values and every gradient. Both functions take `inputs` as keywords.

    In half precision the bound comes from the error that `reference` makes in that precision.

    Of many random inputs, some give a result that cancels to nothing, while its terms' rounding
    stays. With `may_cancel`, errors are a share of those terms: 1 for the output, and for a
    gradient of a few long sums, its size under other probes. The gradients of the inputs in
    `cancelled` may cancel under every probe, so only stock PyTorch's error shows their terms' size.
    """
    inputs = {name: tensor.to(dtype) for name, tensor in inputs.items()}
    mine = {name: t.detach().to(device).requires_grad_() for name, t in inputs.items()}
    out = ours(**mine)
    # The error of a few numbers varies widely, so stock PyTorch's is taken under several probes.
    count = 8 if dtype in HALVES or cancelled else 4 if may_cancel else 1
    generator = torch.Generator().manual_seed(1)
    probes = [torch.randn(out.shape, generator=generator).to(dtype) for _ in range(count)]
    options = {"allow_unused": True, "materialize_grads": True, "retain_graph": True}

    def reference_results(arithmetic):
        """The output, then each gradient, all with one row for each probe."""
        leaves = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
        with arithmetic:
            value = reference(**leaves)
            grads = [
                torch.autograd.grad(value, list(leaves.values()), probe.double(), **options)
                for probe in probes
            ]
        return [value[None], *map(torch.stack, zip(*grads, strict=True))]

    exact = reference_results(contextlib.nullcontext())
    is_earned = dtype in HALVES or (cancelled and dtype == torch.float32)
    stock = reference_results(StoredIn(dtype)) if is_earned else None
    grads = torch.autograd.grad(out, list(mine.values()), probes[0].to(device), **options)
    names = ["output", *(f"{name}'s gradient" for name in inputs)]
    for place, (name, actual, expected) in enumerate(zip(names, [out, *grads], exact, strict=True)):
        assert actual.dtype == dtype, name
        # A gradient is a sum of terms of about unit size, which may cancel to nothing.
        floor = 1.0 if place or may_cancel else 0.0
        if place and may_cancel and actual.numel() <= 8:
            floor = max(floor, largest(expected[:4]))
        tolerance = TOLERANCE[dtype]
        if stock is not None:
            size, stock_error = max(floor, largest(expected[0])), largest(stock[place] - expected)
            if dtype in HALVES:
                tolerance = earned_tolerance(dtype, stock_error, size)
            if place and list(inputs)[place - 1] in cancelled:
                tolerance += STOCK_FACTOR * stock_error / size
        assert_near(actual, expected[0], tolerance, name, floor)


def call_with(module, graph, feat, edge_weight=None, **parameters):
    return torch.func.functional_call(module, parameters, (graph, feat, edge_weight))
