"""The rivals' dense products.

torch gives a float32 product to MKL, which on an AMD processor with AVX-512 runs at about half of
oneDNN's speed. An expert would go round it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .entry import fastest

Dense = Callable[[Tensor, Tensor], Tensor]


def _linear(feat: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(feat, weight, None, "none", [], "")


def _weight_grad(feat: Tensor, grad: Tensor) -> Tensor:
    """featᵀ grad, as the gradient of a 1 × 1 convolution, which transposes neither operand."""
    images = [rows.contiguous()[None, None].permute(0, 3, 1, 2) for rows in (feat, grad)]
    kernel = feat.new_empty(feat.shape[1], grad.shape[1], 1, 1)
    # A dilation leaves such a kernel as it is, but makes torch choose oneDNN on one thread too.
    layout = {"stride": [1, 1], "padding": [0, 0], "dilation": [2, 2], "output_padding": [0, 0]}
    grads = torch.ops.aten.convolution_backward(
        *images,
        kernel,
        None,
        **layout,
        transposed=False,
        groups=1,
        output_mask=[False, True, False],
    )
    return grads[1].flatten(1).contiguous()


# These ops are opaque, since torch.compile cannot lower oneDNN's own at dynamic shapes.
_OPS = torch.library.Library("benchmarks_dense", "DEF")
_OPS.define("linear(Tensor feat, Tensor weight) -> Tensor")
_OPS.impl("linear", _linear, "CPU")
_OPS.impl("linear", lambda feat, weight: feat @ weight.T, "Meta")
_OPS.define("weight_grad(Tensor feat, Tensor grad) -> Tensor")
_OPS.impl("weight_grad", _weight_grad, "CPU")
_OPS.impl("weight_grad", lambda feat, grad: feat.T @ grad, "Meta")


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feat: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(feat, weight)
        return torch.ops.benchmarks_dense.linear(feat, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (feat, weight), ops = ctx.saved_tensors, torch.ops.benchmarks_dense
        return ops.linear(grad, weight), ops.weight_grad(feat, grad)


def onednn(feat: Tensor, weight: Tensor) -> Tensor:
    return _OneDnn.apply(feat, weight)


def candidates(like: Tensor) -> dict[str, Dense]:
    products: dict[str, Dense] = {"matmul": torch.matmul}
    if like.is_cpu and like.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products["oneDNN"] = onednn
    return products


def best(feat: Tensor, weight: Tensor, backward: bool) -> tuple[str, Dense]:
    """The name of the fastest product at this shape, and the product."""
    inputs = [tensor.detach().to(feat.dtype).requires_grad_(backward) for tensor in (feat, weight)]

    def step(product: Dense) -> object:
        out = product(*inputs)
        return torch.autograd.grad(out, inputs, feat) if backward else out

    products = candidates(feat)
    steps = {name: functools.partial(step, product) for name, product in products.items()}
    for warm_up in steps.values():
        warm_up()
    name = fastest(steps, feat.device.type)
    return name, products[name]
