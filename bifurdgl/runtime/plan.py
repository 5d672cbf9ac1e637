"""The arguments of the fused stack, and the plan that runs it in one native call each way.

`Tensors` and `Settings` are the only lists of those arguments. The ops' schemas, the checks, the
gradients' buffers, the slicing by layer and the renumbering are all derived from them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from ..checks import (
    FLOAT_DTYPES,
    check_choice,
    check_int,
    check_number,
    check_tensor,
    checked_array,
)
from . import native, workspace


class Tensors(NamedTuple):
    """`layers` times X ← keep · X + step · dropout(φ(norm(P(A) X W + bias + field))).

    Each name is a field of csrc/calls.h too. Each has its axes, and its dtype unless that is a
    floating one. The axis "layers" has length 1 when they share the tensor, and a single layer may
    leave it out of a parameter.
    """

    feat: Annotated[Tensor, "nodes in_width"]
    weight: Annotated[Tensor | None, "layers in_width width"] = None  # several layers need it
    coeffs: Annotated[Tensor | None, "layers terms"] = None  # without them, P(A) is A
    bias: Annotated[Tensor | None, "layers width"] = None
    seeds: Annotated[Tensor | None, "layers", torch.int64] = None  # of the dropout masks
    row_ids: Annotated[Tensor | None, "nodes", torch.int32] = None  # the caller's, if renumbered
    field: Annotated[Tensor | None, "layers nodes width"] = None
    norm_weight: Annotated[Tensor | None, "layers width"] = None
    norm_bias: Annotated[Tensor | None, "layers width"] = None


class Settings(NamedTuple):
    layers: int = 1
    basis: str = "monomial"
    activation: Any = "none"  # the general loop also takes a callable
    dropout: float = 0.0
    checkpoint: bool = False  # backward recomputes what forward would have saved
    keep: float = 0.0
    step: float = 1.0
    channel_filter: bool = False  # coeffs has a last axis "width"
    feature_norm: str = "none"  # "fixed" only scales and shifts
    all_layers: bool = False  # the output has a first axis "layers"


# The layers' output, and with BatchNorm each one's means and biased variances, (layers, 2, width).
Outputs = tuple[Tensor, Tensor | None]


class Spec(NamedTuple):
    name: str
    axes: tuple[str, ...]
    dtype: torch.dtype | None = None

    def axes_for(self, settings: Settings) -> tuple[str, ...]:
        by_channel = settings.channel_filter and self.name == "coeffs"
        return (*self.axes, "width") if by_channel else self.axes


SPECS = tuple(
    Spec(name, tuple(hint.__metadata__[0].split()), *hint.__metadata__[1:])
    for name, hint in get_type_hints(Tensors, include_extras=True).items()
)
_BY_NODE = [i for i, spec in enumerate(SPECS) if "nodes" in spec.axes]
_PARAMETERS = [i for i in range(len(SPECS)) if i not in _BY_NODE]
Description = tuple[torch.Size, torch.dtype, torch.device] | None
_KEEP = Settings._fields.index("keep")
_AS_IN_THE_PAPER = Settings()[_KEEP:]


def is_general(tensors: Tensors, settings: Settings) -> bool:
    """Whether the layers are more than the paper's."""
    return tensors.field is not None or settings[_KEEP:] != _AS_IN_THE_PAPER


def plan_for(matrix: object | None, tensors: Tensors, settings: Settings) -> "Plan":
    feat, parameters = tensors.feat, [tensors[i] for i in _PARAMETERS]
    described = [None if t is None else (t.shape, t.dtype, t.device) for t in parameters]
    kind = matrix is not None, is_general(tensors, settings)
    return _plan(settings, *kind, feat.shape[1], feat.dtype, feat.device, *described)


class Plan:
    """The checked calls for one set of settings, widths and dtypes, on a graph of any size.

    A `matrix` is the fields of a square `Csr` with a row for each of feat's, or None for P(A) = I.
    """

    def __init__(
        self,
        settings: Settings,
        has_matrix: bool,
        general: bool,
        in_width: int,
        dtype: torch.dtype,
        device: torch.device,
        *described: Description,
    ) -> None:
        self.layers, self.dtype, self.device = (
            check_int("layers", settings.layers, 1),
            dtype,
            device,
        )
        check_choice("feat's dtype", dtype, FLOAT_DTYPES)
        check_choice("basis", settings.basis, native.BASES)
        check_choice("activation", settings.activation, native.ACTIVATIONS)
        check_choice("feature_norm", settings.feature_norm, native.FEATURE_NORMS)
        self.settings, self.is_general = settings, general
        self.real = native.real_dtype(dtype)
        self.sizes = {"in_width": in_width}
        given = {SPECS[i]: d for i, d in zip(_PARAMETERS, described, strict=True) if d}
        names = {spec.name for spec in given}
        if self.layers > 1 or settings.keep or "weight" not in names:
            self.sizes["width"] = in_width
        strides = {spec.name: self._checked_stride(spec, *given[spec]) for spec in given}
        self.width = self.sizes["width"]
        self._row_bytes = self.width * dtype.itemsize
        order = check_int("the number of coeffs", self.sizes.get("terms", 1 + has_matrix), 1) - 1
        if order and not has_matrix:
            raise ValueError(f"the matrix must be given for order {order}, got None")
        self.order, self.has_weight = order, "weight" in names
        if self.layers > 1 and not self.has_weight:
            raise ValueError(f"weight must be given for {self.layers} layers, got None")
        for name in ("norm_weight", "norm_bias"):
            if (name in names) == (settings.feature_norm == "none"):
                raise ValueError(
                    f"{name} must be given exactly with a feature_norm, got "
                    f"{'one' if name in names else None} with {settings.feature_norm!r}"
                )
        if self.has_weight and not native.fuses_product(device, dtype, in_width, self.width):
            raise ValueError(
                f"weight must have widths that {device} can fuse, got {in_width} and {self.width}"
            )
        stack: dict[str, Any] = {
            "dtype": native.DTYPES[dtype],
            "basis": native.BASES[settings.basis],
            "activation": native.ACTIVATIONS[settings.activation],
            "dropout": check_number("dropout", settings.dropout, 0, 1),
            "is_general": general,
            "keep": check_number("keep", settings.keep),
            "step": check_number("step", settings.step),
            "channel_filter": settings.channel_filter,
            "feature_norm": native.FEATURE_NORMS[settings.feature_norm],
            "all_layers": settings.all_layers,
        }
        stack |= {"layers": self.layers, "order": order, "in_width": in_width, "width": self.width}
        stack |= {name: {"stride": stride} for name, stride in strides.items()}
        self._shared = [name for name, stride in strides.items() if self.layers > 1 and not stride]
        extension = native.extension
        self._forward_work, self._backward_work = (
            [getattr(extension, "general_" * general + name)(order, more) for more in (False, True)]
            for name in ("forward_work_buffers", "backward_work_buffers")
        )
        self._out_axes = (self.layers,) * settings.all_layers
        self._moments = (self.layers, 2, self.width) if settings.feature_norm == "batch" else None
        self._forward = extension.ForwardCall(stack=stack)
        self._backward = extension.BackwardCall(stack=stack)

    def _checked_stride(
        self, spec: Spec, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> int:
        """How far apart the layers' slices of a parameter are. Learns the sizes of its axes."""
        axes = spec.axes_for(self.settings)[1:]
        slices = shape[: len(shape) - len(axes)]
        if len(shape) < len(axes) or slices not in ((), (1,), (self.layers,)):
            raise ValueError(
                f"{spec.name} must have shape (1 or {self.layers}, {', '.join(axes)}), "
                f"got {tuple(shape)}"
            )
        one = shape[len(slices) :]
        wanted = [self.sizes.setdefault(*pair) for pair in zip(axes, one, strict=True)]
        dtypes = (spec.dtype,) if spec.dtype else FLOAT_DTYPES
        like = torch.empty(shape, dtype=dtype, device="meta")
        check_tensor(spec.name, like, (*slices, *wanted), dtypes)
        if device != self.device:
            raise ValueError(f"{spec.name} must be on device {self.device}, got {device}")
        return one.numel() if math.prod(slices) > 1 else 0

    def _square(self, matrix: dict[str, Any] | None, nodes: int) -> dict[str, Any]:
        if matrix is None or not self.order:
            return {"rows": nodes, "cols": nodes}
        if not matrix["rows"] == matrix["cols"] == nodes:
            raise ValueError(
                f"the matrix must have {nodes} rows and columns, "
                f"got {matrix['rows']} and {matrix['cols']}"
            )
        return matrix

    def _stack(self, matrix: dict[str, Any] | None, tensors: Tensors, work: int) -> dict[str, Any]:
        nodes = tensors.feat.shape[0]
        stack: dict[str, Any] = {"matrix": self._square(matrix, nodes)}
        for (name, axes, dtype), tensor in zip(SPECS, tensors, strict=True):
            if tensor is None:
                continue
            if "nodes" not in axes:
                if not dtype and tensor.dtype != self.real:
                    tensor = tensor.to(self.real)
            elif name != "feat":
                slices = 1 if tensor.shape[:1] == (1,) else self.layers
                shape = tuple([(self.sizes | {"layers": slices}).get(axis, nodes) for axis in axes])
                check_tensor(name, tensor, shape, (dtype or self.dtype,), self.device)
            stack[name] = tensor.contiguous()
        if (field := stack.get("field")) is not None:
            stack["field"] = {"data": field, "stride": (len(field) > 1) * nodes * self.width}
        if work:
            stack["work"] = workspace.borrow(self.device, work * nodes * self._row_bytes)
        return stack

    def _addresses(self, saved: Tensor, names: Sequence[str]) -> dict[str, int]:
        start, step = saved.data_ptr(), self.layers * saved.shape[1] * self._row_bytes
        return {name: start + i * step for i, name in enumerate(names)}

    def forward(
        self, matrix: dict[str, Any] | None, tensors: Tensors, saves: Sequence[str] = ()
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The `Outputs`, and in one buffer the arrays that `saves` names."""
        if self.is_general:
            work = self._forward_work[self._moments is not None and not saves]
        else:
            work = self._forward_work[self.has_weight and "projected" not in saves]
        stack, nodes, saved = self._stack(matrix, tensors, work), tensors.feat.shape[0], None
        if saves:
            shape = saved_slices(saves, self.layers), nodes, self.width
            saved = workspace.empty(shape, self.dtype, self.device)
            stack |= self._addresses(saved, saves)
        out, moments = tensors.feat.new_empty((*self._out_axes, nodes, self.width)), None
        if self._moments:
            moments = stack["moments"] = out.new_zeros(self._moments, dtype=self.real)
        if nodes and self.width:
            native.entry("forward", self.device)(self._forward, {"stack": stack, "out": out})
        return out, moments, saved

    def backward(
        self,
        matrix: dict[str, Any] | None,
        transposed: dict[str, Any] | None,
        tensors: Tensors,
        saves: Sequence[str],
        moments: Tensor | None,
        saved: Tensor | None,
        out_grad: Tensor,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """The `wanted` gradients, of the matrix's values and then of each of `tensors`."""
        by_value = wanted[0] and self.order > 0
        stack = self._stack(transposed, tensors, self._backward_work[by_value])
        shape = tensors.feat.shape[0], self.width
        whole = *self._out_axes, *shape
        out_grad = checked_array("out_grad", out_grad, whole, self.dtype, self.device)
        if saves:
            whole = saved_slices(saves, self.layers), *shape
            saved = checked_array("saved", saved, whole, self.dtype, self.device)
            stack |= self._addresses(saved, saves)
        call: dict[str, Any] = {"stack": stack, "out_grad": out_grad}
        if self._moments:
            moments = checked_array("moments", moments, self._moments, self.real, self.device)
            stack["moments"] = moments
            # BatchNorm's other gradients are made from these two, wanted or not.
            call["norm_weight_grad"], call["norm_bias_grad"] = moments.new_empty(
                2, self.layers, self.width
            )
        grads: list[Tensor | None] = [None] * len(wanted)
        runs = out_grad.numel() > 0
        allocate = torch.empty_like if runs else torch.zeros_like
        if matrix is not None and wanted[0]:
            grads[0] = (allocate if by_value else torch.zeros_like)(matrix["value"])
            call["forward_matrix"] = self._square(matrix, shape[0])
            call["value_grad"] = grads[0] if by_value else None
        for i, name in enumerate(Tensors._fields, 1):
            if wanted[i]:
                like = stack[name]
                if name in self._shared:
                    like = like.new_empty(self.layers, like.numel())
                elif name == "field":
                    like = like["data"].new_empty(like["data"].shape, dtype=self.real)
                grads[i] = call[name + "_grad"] = allocate(like)
        if runs:
            native.entry("backward", self.device)(self._backward, call)
        for name in self._shared:
            if wanted[i := Tensors._fields.index(name) + 1]:
                grads[i] = call[name + "_grad"].sum(0).view_as(stack[name])
        return grads


_plan = functools.lru_cache(maxsize=1024)(Plan)


def is_linear(tensors: Tensors, settings: Settings) -> bool:
    is_plain = settings.layers == 1 and settings.activation == "none" and tensors.seeds is None
    return is_plain and not is_general(tensors, settings)


def saved_fields(tensors: Tensors, settings: Settings, learns_filter: bool) -> tuple[str, ...]:
    """The arrays, each (slices, nodes, width), that backward needs from forward."""
    if is_general(tensors, settings):
        return ("pre", "states") if settings.keep else ("pre",)
    pre = () if is_linear(tensors, settings) else ("pre",)
    return (*pre, "projected") if learns_filter and tensors.weight is not None else pre


def saved_slices(saves: Sequence[str], layers: int) -> int:
    """Each array has a slice for each layer, except that `states` has one for every second."""
    return layers + (layers - 1) // 2 if "states" in saves else len(saves) * layers
