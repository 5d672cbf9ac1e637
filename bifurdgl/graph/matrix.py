"""Sparse matrices in compressed rows, each owning what is worked out about it once."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import check_indices, check_int, check_tensor
from ..runtime import native
from ..runtime.cuda_schedule import Schedule
from ..runtime.modes import as_literal, is_compiling, is_transforming, lasting_tensors
from ..runtime.registry import register


class Reordered(NamedTuple):
    """A pattern whose entry i comes from the edge, or the other pattern's entry, `order[i]`."""

    pattern: "Pattern"
    order: Tensor

    def take(self, values: Tensor) -> Tensor:
        """`values`, (entries, ...), in this pattern's order."""
        # In torch 2.2, vmap takes only 64-bit indices.
        return values.index_select(0, self.order.long() if is_transforming() else self.order)


class Renumbered(NamedTuple):
    """A square pattern in which node i is the original's `row_ids[i]`."""

    entries: Reordered
    row_ids: Tensor
    permutations: dict[torch.dtype, "Matrix"]  # from the original's rows to these


class Pattern:
    """Where the entries of a matrix are. Columns within a row may repeat and be in any order.

    A `trusted` one has real indices that are known to be in range. Any other belongs to a trace,
    or came through the dispatcher, and reaches the kernels only through the registered ops.
    """

    # How an op's schema spells a pattern, and then its transpose if that is known.
    SCHEMA = (
        "Tensor? {0}rowptr, Tensor? {0}col, SymInt {0}cols, Tensor? {0}schedule, "
        "SymInt[] {0}counts, Tensor? {0}t_rowptr, Tensor? {0}t_col, Tensor? {0}t_order, "
        "Tensor? {0}t_schedule, SymInt[] {0}t_counts"
    )
    ABSENT: tuple[Any, ...] = (None, None, 0, None, (), None, None, None, None, ())

    def __init__(self, rowptr: Tensor, col: Tensor, cols: int, trusted: bool = True) -> None:
        self.rowptr, self.col, self.trusted = rowptr, col, trusted
        self.rows, self.cols, self.entries = rowptr.shape[0] - 1, cols, col.shape[0]
        self.is_square = self.rows == cols
        self.schedule: Schedule | None = None
        self.transpose: Reordered | None = None
        self.numbering: Renumbered | None = None
        self.has_sought_numbering = False
        self.inference_cost = 0.0  # of all calls so far, which ops/numbering.py keeps

    def row_of_each_entry(self) -> Tensor:
        return torch.repeat_interleave(self.rowptr.diff(), output_size=self.entries)

    def transposed(self) -> Reordered:
        if self.transpose is not None:
            return self.transpose
        if is_compiling() or not self.trusted:
            return compress_in_trace(self.col, self.row_of_each_entry(), self.cols, self.rows)
        with lasting_tensors():
            if self.col.is_cpu:
                out = _blank(self.col, self.cols)
                native.extension.transpose(torch.get_num_threads(), matrix=self.fields(), out=out)
                self.transpose = _filled(out, self.rows)
            else:
                ends = self.col, self.row_of_each_entry()
                self.transpose = _compress_by_torch(*ends, self.cols, self.rows)
        return self.transpose

    def renumbered(self) -> Renumbered | None:
        """The pattern with neighbours close together, or None if they are already."""
        if self.has_sought_numbering or is_compiling():
            return self.numbering
        with lasting_tensors():
            on_cpu = Pattern(self.rowptr.cpu(), self.col.cpu(), self.cols)
            out, row_ids = _blank(on_cpu.col, self.rows), on_cpu.col.new_empty(self.rows)
            if native.extension.renumber(1, matrix=on_cpu.fields(), out=out, row_ids=row_ids):
                row_ids = row_ids.to(self.col.device)
                out |= {name: out[name].to(row_ids.device) for name in ("rowptr", "col", "order")}
                steps = torch.arange(self.rows + 1, dtype=torch.int32, device=row_ids.device)
                picks = Pattern(steps, row_ids, self.rows)
                permutations = {
                    real: Matrix(picks, torch.ones_like(row_ids, dtype=real), is_constant=True)
                    for real in (torch.float32, torch.float64)
                }
                self.numbering = Renumbered(_filled(out, self.cols), row_ids, permutations)
        self.has_sought_numbering = True
        return self.numbering

    def with_value(self, value: Tensor) -> "Matrix":
        return Matrix(self, value)

    def halves(self) -> tuple["Pattern", "Pattern"]:
        """The patterns that send each entry its column, and that sum each row's entries."""
        trusted = self.trusted and not is_compiling()
        with lasting_tensors() if trusted else nullcontext():
            ids = torch.arange(self.entries + 1, dtype=torch.int32, device=self.col.device)
            by_row = Pattern(self.rowptr, ids[:-1], self.entries, trusted)
        return Pattern(ids, self.col, self.cols, trusted), by_row

    def scheduled(self) -> Schedule | None:
        """How the backend divides this pattern, if it needs to be told."""
        if self.schedule is None and self.trusted and not is_compiling():
            self.schedule = native.schedule(self.rowptr, self.col, self.cols)
        return self.schedule

    def fields(self, value: Tensor | None = None) -> dict[str, Any]:
        """The `Csr` of csrc/calls.h."""
        fields = {
            "rows": self.rows,
            "cols": self.cols,
            "entries": self.entries,
            "rowptr": self.rowptr,
            "col": self.col,
            "value": value,
        }
        if (schedule := self.scheduled()) is not None:
            fields["schedule"] = schedule.fields()
        return fields

    def _schedule_arguments(self) -> tuple[Tensor | None, Sequence[Any]]:
        schedule = self.scheduled()
        return (None, ()) if schedule is None else (schedule[0], tuple(schedule)[1:])

    def arguments(self) -> tuple[Any, ...]:
        """The pattern as SCHEMA has it, so that an op need read nothing on the host."""
        own = self.rowptr, self.col, self.cols, *self._schedule_arguments()
        if self.trusted and torch.is_grad_enabled() and not is_compiling():
            self.transposed()  # or each backward pass would make it anew
        if self.transpose is None:
            return *own, *self.ABSENT[len(own) :]
        other, order = self.transpose
        return *own, other.rowptr, other.col, order, *other._schedule_arguments()

    @staticmethod
    def of_arguments(arguments: Sequence[Any]) -> "Pattern":
        def untrusted(rowptr: Tensor, col: Tensor, cols: int, records: Any, counts: Any) -> Pattern:
            for name, indices in (("rowptr", rowptr), ("col", col)):
                check_tensor(name, indices, (None,), (torch.int32,), getattr(col, "device", None))
            pattern = Pattern(rowptr, col, cols, trusted=False)
            pattern.schedule = None if records is None else Schedule(records, *counts)
            return pattern

        pattern = untrusted(*arguments[:5])
        rowptr, col, order, records, counts = arguments[5:]
        if rowptr is not None:
            other = untrusted(rowptr, col, pattern.rows, records, counts)
            pattern.transpose = Reordered(other, order)
        return pattern

    def checked(self) -> "Pattern":
        """A trusted copy for one call. As in torch's sparse ops, a GPU's indices are not read."""
        device = self.col.device
        check_size("the matrix", max(self.rows, check_int("cols", self.cols)), self.entries)
        if device.type == "cpu":
            check_compressed("the matrix", self.rowptr, self.col, self.cols)
        elif self.schedule is None and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "graph must be prepared before a CUDA graph is captured, got one that was not; "
                f"call bifurdgl.prepare(graph, device='{device}')"
            )
        pattern = Pattern(self.rowptr.contiguous(), self.col.contiguous(), self.cols)
        pattern.schedule = self.schedule
        return pattern

    def as_literal(self) -> "Pattern":
        return Pattern.of_arguments([as_literal(each) for each in self.arguments()])


class Matrix:
    """A pattern with a value for each entry, in the dtype that features are computed in.

    One that `is_constant` never changes and needs no gradient, so it keeps its other forms.
    """

    SCHEMA = "Tensor? {0}value, " + Pattern.SCHEMA
    ABSENT = (None, *Pattern.ABSENT)

    def __init__(self, pattern: Pattern, value: Tensor, is_constant: bool = False) -> None:
        self.pattern, self.value, self.is_constant = pattern, value, is_constant
        self.rows, self.cols = pattern.rows, pattern.cols
        self._forms: dict[str, Matrix] = {}
        self._fields: dict[str, Any] | None = None

    @property
    def held(self) -> "Matrix | Pattern":
        """What a Function holds on to. Values that may change go through autograd instead."""
        return self if self.is_constant else self.pattern

    def with_value(self, _: Tensor | None) -> "Matrix":
        """What `held` turns back into, if it was this constant matrix."""
        return self

    def transposed(self) -> "Matrix":
        return self._forms.get("transposed") or self.form("transposed", self.pattern.transposed())

    def knowing(self, transposed: "Matrix") -> "Matrix":
        self._forms["transposed"] = transposed
        return self

    def form(self, name: str, entries: Reordered) -> "Matrix":
        """The same values on a reordering of the pattern."""
        if name in self._forms:
            return self._forms[name]
        if not self.is_constant or is_compiling():
            return Matrix(entries.pattern, entries.take(self.value))
        with lasting_tensors():
            self._forms[name] = Matrix(entries.pattern, entries.take(self.value), True)
        return self._forms[name]

    def fields(self, feat: Tensor | None = None) -> dict[str, Any]:
        """The `Csr` of csrc/calls.h. Given `feat`, it checks that the kernels can take the two."""
        if feat is not None:
            value, real, col = self.value, native.real_dtype(feat.dtype), self.pattern.col
            is_alike = value.dtype == real and value.shape == col.shape
            if not (is_alike and value.device == feat.device == col.device):
                check_tensor("feat", feat, device=col.device)
                check_tensor("the matrix's value", value, col.shape, (real,), col.device)
        if self._fields is None or native.runs_cuda(self.value.device):
            self._fields = self.pattern.fields(self.value.contiguous())
        return self._fields

    def arguments(self) -> tuple[Any, ...]:
        return self.value, *self.pattern.arguments()

    @staticmethod
    def of_arguments(arguments: Sequence[Any]) -> "Matrix":
        return Matrix(Pattern.of_arguments(arguments[1:]), arguments[0])

    def checked(self) -> "Matrix":
        return Matrix(self.pattern.checked(), self.value)

    def as_literal(self) -> "Matrix":
        return Matrix(self.pattern.as_literal(), as_literal(self.value))


def _blank(like: Tensor, rows: int) -> dict[str, Any]:
    """The `Structure` of csrc/cpu/edges.h, for as many entries as `like` has."""
    entries = like.shape[0]
    sizes = {"rowptr": rows + 1, "col": entries, "order": entries}
    arrays = {name: like.new_empty(size, dtype=torch.int32) for name, size in sizes.items()}
    return {"rows": rows, "entries": entries, **arrays}


def _filled(out: dict[str, Any], cols: int) -> Reordered:
    return Reordered(Pattern(out["rowptr"], out["col"], cols), out["order"])


def compress(dst: Tensor, src: Tensor, rows: int, cols: int) -> tuple[Reordered, bool]:
    """Checks the ids, and sorts the edges stably by `dst`. Also tells whether a row is empty."""
    if dst.is_cpu:
        row, partner, out = dst.contiguous(), src.to(dst.dtype).contiguous(), _blank(dst, rows)
        fields = {"row": row, "partner": partner, "id_bytes": row.element_size(), "cols": cols}
        empty_rows = native.extension.compress(torch.get_num_threads(), out=out, **fields)
        if empty_rows >= 0:
            return _filled(out, cols), empty_rows > 0
    check_ids(src, dst, cols, rows)
    entries = _compress_by_torch(dst, src, rows, cols)
    return entries, not entries.pattern.rowptr.diff().all()


def _compress_by_torch(row: Tensor, partner: Tensor, rows: int, cols: int) -> Reordered:
    ordered, order = torch.sort(row.int(), stable=True)
    bounds = torch.arange(rows + 1, dtype=torch.int32, device=row.device)
    rowptr = torch.searchsorted(ordered, bounds, out_int32=True)
    return Reordered(Pattern(rowptr, partner.int().index_select(0, order), cols), order.int())


def compress_in_trace(dst: Tensor, src: Tensor, rows: int, cols: int) -> Reordered:
    rowptr, col, order = _compress_op(dst, src, rows, cols)
    return Reordered(Pattern(rowptr, col, cols, trusted=False), order)


def _compress_kernel(dst: Tensor, src: Tensor, rows: int, cols: int) -> tuple[Tensor, ...]:
    check_tensor("dst", dst, (None,), (torch.int64, torch.int32))
    check_tensor("src", src, dst.shape, (torch.int64, torch.int32), dst.device)
    check_size("graph", max(check_int("rows", rows), check_int("cols", cols)), dst.shape[0])
    pattern, order = compress(dst, src, rows, cols)[0]
    return pattern.rowptr, pattern.col, order


def _compress_meta(dst: Tensor, src: Tensor, rows: int, cols: int) -> tuple[Tensor, ...]:
    out = _blank(dst, rows)
    return out["rowptr"], out["col"], out["order"]


_compress_op = register(
    "compress(Tensor dst, Tensor src, SymInt rows, SymInt cols) -> (Tensor, Tensor, Tensor)",
    _compress_kernel,
    _compress_meta,
)


def check_ids(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> None:
    check_indices("graph's source ids", src, num_src)
    check_indices("graph's destination ids", dst, num_dst)


def check_compressed(name: str, rowptr: Tensor, col: Tensor, cols: int) -> None:
    ends = rowptr[:1].tolist() + rowptr[-1:].tolist()
    if ends != [0, col.shape[0]] or bool((rowptr[1:] < rowptr[:-1]).any()):
        raise ValueError(
            f"{name}'s rowptr must rise from 0 to {col.shape[0]} and never fall, got {rowptr}"
        )
    check_indices(f"{name}'s col", col, cols)


def check_size(name: str, nodes: int, edges: int) -> None:
    if max(nodes, edges) > native.MAX_SIZE:
        raise ValueError(
            f"{name} must have at most {native.MAX_SIZE:,} nodes and as many edges, "
            f"got {nodes:,} nodes and {edges:,} edges"
        )
