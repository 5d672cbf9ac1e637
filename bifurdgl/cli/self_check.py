"""`bifurdgl info --check`: each kernel against the reference, on this machine's own devices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from ..checks import FLOAT_DTYPES
from ..nn import PolyStack
from ..ops.normalize import prepare

_NODES, _LAYERS, _ORDER = 100, 2, 3
# Whole and ragged rows, for each size of fused weight and for one too wide to fuse on a GPU.
_WIDTHS = (7, 32, 64, 101, 128, 136)
# Between them, these reach each of the general layer's kernels with whole and with ragged rows.
_GENERAL_WIDTHS = (7, 32)
_GENERAL_LAYERS = (("batch", True), ("layer", False))  # feature_norm and channel_filter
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
        measure = partial(_error, edges, dtype, device, generator)
        errors = [measure(width) for width in _WIDTHS]
        errors += [measure(width, *layer) for width in _GENERAL_WIDTHS for layer in _GENERAL_LAYERS]
        error = float(torch.stack(errors).max())
        yield Outcome(str(device), str(dtype).split(".")[1], error, error <= _TOLERANCE[dtype])


def _error(
    edges: Tensor,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator,
    width: int,
    feature_norm: str | None = None,
    channel_filter: bool = False,
) -> Tensor:
    """That of the paper's layers, or with a `feature_norm` of general ones."""
    draw = partial(torch.randn, generator=generator)
    inputs = {
        "feat": draw(_NODES, width),
        "edge_weight": draw(edges.shape[1]).abs() + 0.5,
        "weight": draw(_LAYERS, width, width) / width**0.5,
        "coeffs": draw(_LAYERS, _ORDER + 1, *[width] * channel_filter) / 8 + 0.25,
        "bias": draw(_LAYERS, width) / 4,
    }
    options: dict[str, Any] = {}
    if feature_norm:
        options = {"keep": 0.6, "step": 0.7, "feature_norm": feature_norm}
        inputs["field"] = draw(_NODES, width)
        inputs["norm_weight"] = draw(_LAYERS, width) / 8 + 0.75
        inputs["norm_bias"] = draw(_LAYERS, width) / 4
    if feature_norm == "batch":  # which leaves a bias no gradient to compare
        del inputs["bias"]
    probe = draw(_NODES, width).to(dtype)
    with torch.random.fork_rng([]):
        stack = PolyStack(
            width, _LAYERS, _ORDER, bias="bias" in inputs, channel_filter=channel_filter, **options
        ).to(device)
    graph = prepare(edges, num_nodes=_NODES)

    def fused(
        feat: Tensor, edge_weight: Tensor, field: Tensor | None = None, **parameters: Tensor
    ) -> Tensor:
        arguments = graph, feat, edge_weight
        return torch.func.functional_call(stack, parameters, arguments, {"field": field})

    def results(function: Callable[..., Tensor], like: Tensor) -> list[Tensor]:
        leaves = {n: t.to(dtype).to(like, copy=True).requires_grad_() for n, t in inputs.items()}
        out = function(**leaves)
        grads = torch.autograd.grad(out, list(leaves.values()), probe.to(like))
        return [result.detach().cpu().double() for result in (out, *grads)]

    ours = results(fused, probe.to(device))
    exact = results(partial(reference.poly_stack, edges, **options), probe.double())
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)]).max()
