"""A graph in the form that the kernels read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.modes import as_literal, is_compiling, lasting_tensors, refuses_lasting_tensors
from .matrix import Pattern, Reordered, compress, compress_in_trace


class Edges(NamedTuple):
    """A graph as lists in edge-id order."""

    src: Tensor
    dst: Tensor
    num_src: int
    num_dst: int
    weight: Tensor | None = None  # a sparse matrix's values, unless they are all 1
    # "graph": one node set. "block": two of one type, as a sampler makes. "bipartite": two types.
    kind: str = "graph"


class Adjacency:
    """A graph's structure, with whatever has been derived from it. `bifurdgl.prepare` makes one.

    It is a snapshot: it holds no reference to its graph, and does not follow changes to it.

    Example:
        >>> bifurdgl.prepare(torch.tensor([[0, 1], [1, 2]]))
        Adjacency(num_src=3, num_dst=3, edges=2)
    """

    def __init__(self, edges: Edges, traced: bool = False) -> None:
        """The edges of one that is `traced` are not known yet, so it keeps nothing."""
        self.num_src, self.num_dst, self.kind = edges.num_src, edges.num_dst, edges.kind
        self.num_edges, self.device = edges.src.shape[0], edges.src.device
        self.weight, self.traced = edges.weight, traced
        self.ids_agree: bool | None = None  # a block's first sources' with its destinations'
        # In a part of a larger graph, (2, N): the weight of each node's cut in- and out-edges.
        self.cut_degrees: Tensor | None = None
        self.cache: dict[Any, Any] = {}
        arguments = edges.dst, edges.src, self.num_dst, self.num_src
        if traced:
            entries, self.has_zero_in_degree = compress_in_trace(*arguments), False
        else:
            with lasting_tensors():
                entries, self.has_zero_in_degree = compress(*arguments)
                if edges.weight is not None and not edges.weight.all():
                    reached = edges.dst[edges.weight != 0].unique()
                    self.has_zero_in_degree = len(reached) < self.num_dst
        self._entries = {self.device: entries}

    def entries(self, device: torch.device) -> Reordered:
        """The in-edges of each node on `device`, which are copied there once."""
        if is_compiling() and not self.traced and not self._is_ready(device):
            torch.compiler.disable(self.make_ready)(device)
        if device not in self._entries:
            if self.traced:
                return self._copied(device)
            with lasting_tensors():
                self._entries[device] = self._copied(device)
        entries = self._entries[device]
        if self.traced or not refuses_lasting_tensors():
            return entries
        return Reordered(entries.pattern.as_literal(), as_literal(entries.order))

    def _copied(self, device: torch.device) -> Reordered:
        pattern, order = self._entries[self.device]
        indices = pattern.rowptr.to(device), pattern.col.to(device)
        return Reordered(Pattern(*indices, self.num_src, pattern.trusted), order.to(device))

    def _is_ready(self, device: torch.device) -> bool:
        """Whether compiled code can run on it. In a CUDA graph, it can work nothing out."""
        if device not in self._entries or device.type == "cpu":
            return device in self._entries
        transpose = self._entries[device].pattern.transpose
        return transpose is not None and transpose.pattern.schedule is not None

    def make_ready(self, device: torch.device) -> None:
        """Works out now all that a training step on `device` needs of the structure."""
        with lasting_tensors():
            pattern = self.entries(device).pattern
            pattern.scheduled()
            pattern.transposed().pattern.scheduled()

    def edges(self) -> Edges:
        pattern, order = self.entries(self.device)
        ends, ids = (pattern.col, pattern.row_of_each_entry()), order.long()
        src, dst = (torch.empty_like(end).index_copy_(0, ids, end) for end in ends)
        return Edges(src, dst, self.num_src, self.num_dst, self.weight, self.kind)

    def __reduce__(self) -> tuple[Any, ...]:
        names = "ids_agree", "cut_degrees", "has_zero_in_degree"
        return Adjacency, (self.edges(),), {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return f"Adjacency(num_src={self.num_src}, num_dst={self.num_dst}, edges={self.num_edges})"
