"""Dropout's seeds, and the mask that the kernels draw from one."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import native
from ..runtime.modes import are_plain, is_compiling, is_transforming, is_watched
from ..runtime.plan import Settings, Tensors, plan_for
from ..runtime.registry import register
from .hop import map_over_batch


def draw_seeds(layers: int, device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (layers,), device=device)


def dropped(feat: Tensor, seed: Tensor, row_ids: Tensor | None, rate: float) -> Tensor:
    """`feat` with the mask that the fused route gives it for this seed."""
    arguments = seed, row_ids, feat.shape[0], math.prod(feat.shape[1:]), rate
    draw = _Mask.apply if is_transforming() and not is_compiling() else _Mask.forward
    mask = draw(*arguments, native.real_dtype(feat.dtype))
    return (feat * mask.view(feat.shape)).to(feat.dtype)


def _blank(seed: Tensor, _: Any, rows: int, width: int, rate: float, dtype: torch.dtype) -> Tensor:
    return seed.new_empty((rows, width), dtype=dtype)


def _mask(seed: Tensor, row_ids: Tensor | None, *args: Any) -> Tensor:
    tensors = Tensors(_blank(seed, row_ids, *args).fill_(1), seeds=seed, row_ids=row_ids)
    return plan_for(None, tensors, Settings(dropout=args[2])).forward(None, tensors)[0]


class _Mask(torch.autograd.Function):
    """The mask has no derivative. It is a Function so that `torch.func` unwraps its inputs."""

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return _mask(*args) if not is_watched() and are_plain(args[0]) else _mask_op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        return map_over_batch(_Mask.apply, info.batch_size, in_dims, args)


_mask_op = register(
    "dropout_mask(Tensor seed, Tensor? row_ids, SymInt rows, SymInt width, float rate, "
    "ScalarType dtype) -> Tensor",
    _mask,
    _blank,
)
