"""How the CUDA kernels divide a sparsity pattern. csrc/cuda/schedule.h describes the records."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_RECORD = 4  # int32 numbers in one record
# The cache keeps two copies of what all multiprocessors read, and a common row has 256 bytes.
_CACHE_BYTES_PER_ROW = 512


class Schedule(NamedTuple):
    table: Tensor  # in int32: the records, and then the marked columns, if there are any
    tiles: int
    segments: int
    longest: int

    def fields(self) -> dict[str, Any]:
        """The `Schedule` of csrc/calls.h."""
        table, tiles, segments, longest = self
        size = _RECORD * (tiles + segments)
        fields = {"records": table, "tiles": tiles, "segments": segments, "longest": longest}
        if table.shape[0] > size:
            fields["marked_col"] = table.data_ptr() + size * table.element_size()
        return fields


def cuda_schedule(
    extension: Any, rowptr: Tensor, col: Tensor, cols: int, device: int, multiprocessors: int
) -> Schedule:
    """This waits for the device, so do it once for a pattern."""
    limits = extension.cuda_limits(device)
    sizes = len(rowptr) - 1, limits["tile_entries"], multiprocessors
    records, *counts = extension.cuda_tiles(rowptr.cpu(), *sizes)
    table = torch.from_numpy(np.frombuffer(records, np.int32)).to(rowptr.device, copy=True)
    marked = _marked_columns(rowptr, col, cols, limits["cache_bytes"] // _CACHE_BYTES_PER_ROW)
    return Schedule(table if marked is None else torch.cat([table, marked]), *counts)


def _marked_columns(rowptr: Tensor, col: Tensor, cols: int, cached_rows: int) -> Tensor | None:
    """`col` with the sign bit set on the sources to evict from the cache first, so that hubs stay.

    Returns None if too few of the reads go to hubs for that to help.
    """
    if cols <= 2 * cached_rows:
        return None
    reads = torch.bincount(col, minlength=cols)
    is_seldom = (reads <= reads.topk(cached_rows, sorted=False).values.min()).index_select(0, col)
    # A source near its row is read again by the rows around it.
    row = torch.repeat_interleave(rowptr.diff(), output_size=len(col))
    is_far = (row - col).abs() > cached_rows // 16
    if 4 * int((is_far & ~is_seldom).sum()) < len(col):
        return None
    return torch.where(is_far & is_seldom, col | -(2**31), col)
