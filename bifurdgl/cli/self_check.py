"""`bifurdgl info --check`: each kernel against the reference, on this machine's own devices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..checks import FLOAT_DTYPES
from ..nn import PolyStack
from ..ops.normalize import prepare

_NODES, _LAYERS, _ORDER = 100, 2, 3
# Whole and ragged rows, for each size of fused weight and for one too wide to fuse on a GPU.
_WIDTHS = (7, 32, 64, 101, 128, 136)
# A wrong kernel is off by about 1. These are a few dozen roundings of each dtype.
_TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


class Outcome(NamedTuple):
    device: str
    dtype: str
    error: float  # the largest, relative to the norm of an output or a gradient
    passed: bool


def check_kernels(device: torch.device) -> Iterator[Outcome]:
    """One outcome for each dtype. The caller's random state is left alone."""
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(_NODES - 1, (2, 4000), generator=generator)
    # A hub each way is too long for a GPU's tile, and the last node has no edges.
    edges[0, :1700], edges[1, -1700:] = 0, 1
    for dtype in FLOAT_DTYPES:
        errors = torch.stack([_error(edges, width, dtype, device, generator) for width in _WIDTHS])
        error = float(errors.max())
        yield Outcome(str(device), str(dtype).split(".")[1], error, error <= _TOLERANCE[dtype])


def _error(
    edges: Tensor, width: int, dtype: torch.dtype, device: torch.device, generator: torch.Generator
) -> Tensor:
    draw = partial(torch.randn, generator=generator)
    inputs = {
        "feat": draw(_NODES, width),
        "edge_weight": draw(edges.shape[1]).abs() + 0.5,
        "weight": draw(_LAYERS, width, width) / width**0.5,
        "coeffs": draw(_LAYERS, _ORDER + 1) / 8 + 0.25,
        "bias": draw(_LAYERS, width) / 4,
    }
    probe = draw(_NODES, width).to(dtype)
    with torch.random.fork_rng([]):
        stack = PolyStack(width, _LAYERS, _ORDER, bias=True)
    graph = prepare(edges, num_nodes=_NODES)

    def fused(feat: Tensor, edge_weight: Tensor, **parameters: Tensor) -> Tensor:
        return torch.func.functional_call(stack, parameters, (graph, feat, edge_weight))

    def results(function: Callable[..., Tensor], like: Tensor) -> list[Tensor]:
        leaves = {n: t.to(dtype).to(like, copy=True).requires_grad_() for n, t in inputs.items()}
        out = function(**leaves)
        grads = torch.autograd.grad(out, list(leaves.values()), probe.to(like))
        return [result.detach().cpu().double() for result in (out, *grads)]

    ours = results(fused, probe.to(device))
    exact = results(partial(reference.poly_stack, edges), probe.double())
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]).max()
