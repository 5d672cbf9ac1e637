"""Registers an op with torch's dispatcher, for whatever compiles, exports or traces."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("bifurdgl", "DEF")


def register(
    schema: str,
    kernel: Callable[..., Any],
    meta: Callable[..., Any],
    autograd: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    _library.impl(name, meta, "Meta")
    if autograd is not None:
        _library.impl(name, autograd, "Autograd")
    return getattr(torch.ops.bifurdgl, name).default


def register_differentiable(
    schema: str, kernel: Callable[..., Any], meta: Callable[..., Any], autograd: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The op, and a twin without a derivative, which its Function can call without recursing."""
    twin = register(schema.replace("(", "_forward(", 1), kernel, meta)
    return register(schema, kernel, meta, autograd), twin
