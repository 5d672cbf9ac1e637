"""The arguments of the fused stack, and the plan that runs it in one native call each way.

`Tensors` and `Settings` are the only lists of those arguments. The ops' schemas, the checks, the
gradients' buffers and the slicing by layer are all derived from them.
"""

import functools
import math
import operator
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
    """The tensors of the layers X ← keep · X + step · dropout(φ(norm(P(A) X W + bias + field))).

    With a bank, the layer is φ(Σₖ Tₖ Wₖ + bias) instead, and `weight` stacks the Wₖ.

    Each name is also a field in csrc/calls.h. Its annotation lists its axes, and its dtype unless
    that is a floating one. The axis "layers" has length 1 if the layers share the tensor. The
    parameters of a single layer may leave that axis out.
    """

    feat: Annotated[Tensor, "nodes in_width"]
    weight: Annotated[Tensor | None, "layers inputs width"] = None  # several layers need it
    coeffs: Annotated[Tensor | None, "layers terms"] = None  # without them, P(A) is A
    bias: Annotated[Tensor | None, "layers width"] = None
    seeds: Annotated[Tensor | None, "layers", torch.int64] = None  # of the dropout masks
    row_ids: Annotated[Tensor | None, "nodes", torch.int32] = None  # node ids before renumbering
    field: Annotated[Tensor | None, "layers nodes width"] = None
    norm_weight: Annotated[Tensor | None, "layers width"] = None
    norm_bias: Annotated[Tensor | None, "layers width"] = None
    own: Annotated[Tensor | None, "nodes in_width"] = None  # a bank's destinations' features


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
    bank: Any = None  # the `Terms` Tₖ of one layer that aggregates first


# The layers' output, and perhaps a byproduct. BatchNorm's is each layer's means and biased
# variances, (layers, 2, width), and a fused bank's is its terms, (terms, nodes, in_width).
Outputs = tuple[Tensor, Tensor | None]
# The `Csr` of csrc/calls.h, or None for P(A) = I.
Csr = dict[str, Any] | None
Shape = tuple[int, ...]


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
FEATURES = "feat", "own"  # only their gradients have the features' dtype
_PARAMETERS = [spec for spec in SPECS if "nodes" not in spec.axes]
_parameters_of = operator.attrgetter(*[spec.name for spec in _PARAMETERS])
Description = tuple[torch.Size, torch.dtype, torch.device] | None
_GENERAL = slice(Settings._fields.index("keep"), Settings._fields.index("bank"))
_AS_IN_THE_PAPER = Settings()[_GENERAL]


def is_general(settings: Settings, has_field: bool) -> bool:
    """Whether the layers use any option that the paper's layer lacks."""
    return has_field or settings[_GENERAL] != _AS_IN_THE_PAPER


def saved_fields(tensors: Tensors, settings: Settings, learns_filter: bool) -> tuple[str, ...]:
    """The arrays, each (slices, nodes, width), that backward needs from forward."""
    if is_general(settings, tensors.field is not None):
        return ("pre", "states") if settings.keep else ("pre",)
    is_linear = settings.layers == 1 and settings.activation == "none" and tensors.seeds is None
    pre = () if is_linear else ("pre",)
    projects = tensors.weight is not None and settings.bank is None
    return (*pre, "projected") if learns_filter and projects else pre


def result_shapes(
    tensors: Tensors, settings: Settings, rows: int, saves: Sequence[str]
) -> tuple[Shape, Shape | None, Shape | None]:
    """The shapes of the `Outputs`, and of the one buffer for the arrays that `saves` names."""
    feat, weight, layers, bank = tensors.feat, tensors.weight, settings.layers, settings.bank
    shape = rows, (feat if weight is None else weight).shape[-1]
    byproduct = (layers, 2, shape[1]) if settings.feature_norm == "batch" else None
    if bank is not None:
        byproduct = bank.order - bank.first + 1, rows, feat.shape[1]
    slices = len(saves) * layers
    if "states" in saves:
        slices = layers + native.extension.saved_states(layers)
    out = (layers, *shape) if settings.all_layers else shape
    return out, byproduct, (slices, *shape) if saves else None


def plan_for(matrix: object | None, tensors: Tensors, settings: Settings) -> "Plan":
    feat, kind = tensors.feat, (matrix is not None, tensors.field is not None)
    described = [t if t is None else (t.shape, t.dtype, t.device) for t in _parameters_of(tensors)]
    return _plan(settings, *kind, feat.shape[1], feat.dtype, feat.device, *described)


class Plan:
    """The checked calls for one set of settings, widths and dtypes, on a graph of any size.

    A `matrix` has a column for each of feat's rows, and is square unless the plan is a bank's.
    """

    def __init__(
        self,
        settings: Settings,
        has_matrix: bool,
        has_field: bool,
        in_width: int,
        dtype: torch.dtype,
        device: torch.device,
        *described: Description,
    ) -> None:
        layers, bank = check_int("layers", settings.layers, 1), settings.bank
        basis = settings.basis if bank is None else bank.basis
        general = is_general(settings, has_field)
        check_choice("feat's dtype", dtype, FLOAT_DTYPES)
        check_choice("basis", basis, native.BASES)
        check_choice("activation", settings.activation, native.ACTIVATIONS)
        check_choice("feature_norm", settings.feature_norm, native.FEATURE_NORMS)
        self.settings, self.is_general, self.layers, self.bank = settings, general, layers, bank
        self.dtype, self.real, self.device = dtype, native.real_dtype(dtype), device
        given = {spec: d for spec, d in zip(_PARAMETERS, described, strict=True) if d}
        names = {spec.name for spec in given}
        self.sizes, self.has_weight = {"in_width": in_width, "inputs": in_width}, "weight" in names
        if layers > 1 or settings.keep or not self.has_weight:
            self.sizes["width"] = in_width
        if bank is not None:
            _check_bank(bank, layers == 1 and not general and names - {"bias"} == {"weight"})
            self.sizes["terms"] = bank.order + 1
            self.sizes["inputs"] *= bank.order - bank.first + 1
        strides = {spec.name: self._checked_stride(spec, *given[spec]) for spec in given}
        self.width = width = self.sizes["width"]
        terms = check_int("the number of coeffs", self.sizes.get("terms", 1 + has_matrix), 1)
        self.order = order = terms - 1
        if order and not has_matrix:
            raise ValueError(f"the matrix must be given for order {order}, got None")
        if layers > 1 and not self.has_weight:
            raise ValueError(f"weight must be given for {layers} layers, got None")
        for name in ("norm_weight", "norm_bias"):
            if (name in names) == (settings.feature_norm == "none"):
                raise ValueError(
                    f"{name} must be given exactly with a feature_norm, got "
                    f"{'one' if name in names else None} with {settings.feature_norm!r}"
                )
        if self.has_weight and not native.fuses_product(device, dtype, in_width, width):
            raise ValueError(
                f"weight must have widths that {device} can fuse, got {in_width} and {width}"
            )
        stack: dict[str, Any] = {
            "dtype": native.DTYPES[dtype],
            "basis": native.BASES[basis],
            "activation": native.ACTIVATIONS[settings.activation],
            "dropout": check_number("dropout", settings.dropout, 0, 1),
            "is_general": general,
            "keep": check_number("keep", settings.keep),
            "step": check_number("step", settings.step),
            "channel_filter": settings.channel_filter,
            "feature_norm": native.FEATURE_NORMS[settings.feature_norm],
            "all_layers": settings.all_layers,
        }
        stack |= {"layers": layers, "order": order, "in_width": in_width, "width": width}
        stack |= {name: {"stride": stride} for name, stride in strides.items()}
        self._shared = [name for name, stride in strides.items() if layers > 1 and not stride]
        # Each direction has two counts of work buffers, and each call picks the one that it needs.
        extension, self._row_bytes = native.extension, width * dtype.itemsize
        if bank is None:
            self._work_bytes, self._byproduct_dtype = self._row_bytes, self.real
            self._forward_work, self._backward_work = (
                [getattr(extension, "general_" * general + name)(order, i) for i in (False, True)]
                for name in ("forward_work_buffers", "backward_work_buffers")
            )
            if settings.keep:
                replayed = extension.replayed_states(self.layers)
                self._backward_work = [count + replayed for count in self._backward_work]
        else:
            stack["bank"] = {"first": bank.first, "scale": bank.scale, "shift": bank.shift}
            self._work_bytes, self._byproduct_dtype = max(in_width, width) * dtype.itemsize, dtype
            self._forward_work, self._backward_work = (
                [extension.bank_work_buffers(order, bank.first, i)] * 2 for i in (False, True)
            )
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

    def _fitted(self, matrix: Csr, rows: int, cols: int) -> dict[str, Any]:
        """Checks and returns `matrix`. If no hop will read it, returns only its shape."""
        if matrix is None or not self.order:
            return {"rows": rows, "cols": cols}
        if (matrix["rows"], matrix["cols"]) != (rows, cols):
            raise ValueError(
                f"the matrix must have {rows} rows and {cols} columns, "
                f"got {matrix['rows']} and {matrix['cols']}"
            )
        return matrix

    def _stack(
        self,
        tensors: Tensors,
        rows: int,
        work: int,
        saves: Sequence[str],
        byproduct: Tensor | None,
        saved: Tensor | None,
        unread: Sequence[str] = (),
    ) -> dict[str, Any]:
        """The arrays of the `Stack` of csrc/calls.h, for an output of `rows` nodes."""
        stack: dict[str, Any] = {}
        for (name, axes, dtype), tensor in zip(SPECS, tensors, strict=True):
            if tensor is None:
                continue
            if "nodes" not in axes:
                if not dtype and tensor.dtype != self.real:
                    tensor = tensor.to(self.real)
            elif name != "feat":
                slices = 1 if tensor.shape[:1] == (1,) else self.layers
                sizes = self.sizes | {"layers": slices, "nodes": rows}
                shape = tuple(map(sizes.get, axes))
                check_tensor(name, tensor, shape, (dtype or self.dtype,), self.device)
            stack[name] = tensor if name in unread else tensor.contiguous()
        if tensors.field is not None:
            stride = (len(tensors.field) > 1) * rows * self.width
            stack["field"] = {"data": stack["field"], "stride": stride}
        if self.bank is not None:
            if (cols := tensors.feat.shape[0]) != rows or tensors.own is not None:
                _check_destinations(self.bank, rows, cols, tensors.own is not None)
            stack["bank"] = {"terms": byproduct, "own": stack.pop("own", None)}
        elif tensors.own is not None:
            raise ValueError("own must be None without a bank, got a tensor")
        elif self.settings.feature_norm == "batch":
            stack["moments"] = byproduct
        if saved is not None:
            for i, name in enumerate(saves):
                stack[name] = saved.data_ptr() + i * self.layers * rows * self._row_bytes
        if work:
            stack["work"] = workspace.borrow(self.device, work * rows * self._work_bytes)
        return stack

    def forward(
        self, matrix: Csr, tensors: Tensors, saves: Sequence[str] = ()
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The `Outputs`, and in one buffer the arrays that `saves` names."""
        feat, byproduct, saved = tensors.feat, None, None
        rows = feat.shape[0] if self.bank is None or matrix is None else matrix["rows"]
        out_shape, by_shape, saved_shape = result_shapes(tensors, self.settings, rows, saves)
        if by_shape and self.bank is not None:
            byproduct = workspace.empty(by_shape, self.dtype, self.device)
        elif by_shape:
            byproduct = feat.new_zeros(by_shape, dtype=self.real)
        if saved_shape:
            saved = workspace.empty(saved_shape, self.dtype, self.device)
        if self.is_general:
            work = self._forward_work[byproduct is not None and not saves]
        else:
            work = self._forward_work[self.has_weight and "projected" not in saves]
        stack = self._stack(tensors, rows, work, saves, byproduct, saved)
        stack["matrix"], out = self._fitted(matrix, rows, feat.shape[0]), feat.new_empty(out_shape)
        if rows and self.width:
            native.entry("forward", self.device)(self._forward, {"stack": stack, "out": out})
        return out, byproduct, saved

    def backward(
        self,
        matrix: Csr,
        transposed: Csr,
        tensors: Tensors,
        saves: Sequence[str],
        byproduct: Tensor | None,
        saved: Tensor | None,
        out_grad: Tensor,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """The `wanted` gradients, of the matrix's values and then of each of `tensors`.

        `matrix` is needed for its own gradient, and to form `saved` again if that is None. A bank
        reads neither feat nor own, and needs `transposed` only for feat's gradient.
        """
        cols, is_bank, device = tensors.feat.shape[0], self.bank is not None, self.device
        rows = out_grad.shape[0] if is_bank and out_grad.ndim else cols
        out_shape, by_shape, saved_shape = result_shapes(tensors, self.settings, rows, saves)
        out_grad = checked_array("out_grad", out_grad, out_shape, self.dtype, device)
        if by_shape:
            name = "the saved terms" if is_bank else "moments"
            byproduct = checked_array(name, byproduct, by_shape, self._byproduct_dtype, device)
        if saved_shape:
            saved = self.forward(matrix, tensors, saves)[2] if saved is None else saved
            saved = checked_array("saved", saved, saved_shape, self.dtype, device)
        by_value, unread = wanted[0] and self.order > 0, ("feat", "own") if is_bank else ()
        work = self._backward_work[by_value]
        stack = self._stack(tensors, rows, work, saves, byproduct, saved, unread)
        stack["matrix"] = self._fitted(transposed, cols, rows)
        call: dict[str, Any] = {"stack": stack, "out_grad": out_grad}
        if self.settings.feature_norm == "batch":
            # BatchNorm's other gradients are made from these two, wanted or not.
            sums = out_grad.new_empty((2, self.layers, self.width), dtype=self.real)
            call["norm_weight_grad"], call["norm_bias_grad"] = sums
        grads: list[Tensor | None] = [None] * len(wanted)
        runs = rows and self.width
        allocate = out_grad.new_empty if runs else out_grad.new_zeros
        if matrix is not None and wanted[0]:
            grads[0] = (allocate if by_value else out_grad.new_zeros)(
                matrix["entries"], dtype=self.real
            )
            call["forward_matrix"] = self._fitted(matrix, rows, cols)
            call["value_grad"] = grads[0] if by_value else None
        for i, (name, tensor) in enumerate(zip(Tensors._fields, tensors, strict=True), 1):
            if tensor is not None and wanted[i]:
                shape = (self.layers, *tensor.shape) if name in self._shared else tensor.shape
                dtype = self.dtype if name in FEATURES else self.real
                grads[i] = call[name + "_grad"] = allocate(shape, dtype=dtype)
        if runs:
            native.entry("backward", device)(self._backward, call)
        for name in self._shared:
            if wanted[i := Tensors._fields.index(name) + 1]:
                grads[i] = call[name + "_grad"].sum(0)
        return grads


_plan = functools.lru_cache(maxsize=1024)(Plan)


def _check_bank(bank: Any, is_alone: bool) -> None:
    check_choice("a bank's first term", bank.first, (0, check_int("its order", bank.order, 1)))
    if not is_alone:
        raise ValueError("a bank must be one layer with a weight and perhaps a bias, got another")


def _check_destinations(bank: Any, rows: int, cols: int, has_own: bool) -> None:
    """Checks a bank whose destinations are not simply its sources."""
    if bank.order > 1:
        raise ValueError(f"a bank must have order 1 on a block or with own, got {bank.order}")
    fewest = rows if not has_own and (bank.shift or not bank.first) else rows > 0
    if cols < fewest:
        raise ValueError(f"feat must have at least {fewest:d} rows for this bank, got {cols}")
