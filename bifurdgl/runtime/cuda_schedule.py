"""How the CUDA kernels divide a sparse matrix: the records of `Tile` in csrc/cuda/gather.cuh."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# These two limits are shared with csrc/cuda/block.cuh.
TILE_ROWS = 32
TILE_ENTRIES = 1536
# A longer row is a hub, and is cut into segments of this length.
SEGMENT_ENTRIES = 512


class Schedule(NamedTuple):
    """Tiles of adjacent rows and nearly equal cost, and then the segments of the hubs."""

    records: Tensor  # (tiles + segments, 4), in int32: row, rows, begin, end
    segments: int

    def fields(self) -> tuple[int, int]:
        """`schedule` and `schedule_size` of csrc/calls.h."""
        return self.records.data_ptr(), (len(self.records) - self.segments) | self.segments << 32


def cuda_schedule(rowptr: Tensor, multiprocessors: int) -> Schedule:
    """Divide a matrix, on its own device. This waits for the device, so do it once."""
    rowptr = rowptr.long()
    rows, entries = len(rowptr) - 1, int(rowptr[-1])
    if rows == 0:
        return Schedule(rowptr.new_empty((0, 4), dtype=torch.int32), 0)
    degree = rowptr.diff()
    hub = degree > SEGMENT_ENTRIES

    # A small graph gets shorter tiles, to occupy every multiprocessor. A tile's last row may
    # overshoot its budget, and no row costs less than `floor`, which bounds both of its sizes.
    height = min(max(-(-rows // multiprocessors), 4), TILE_ROWS)
    floor = min(max(4 * entries // rows, 16), (TILE_ENTRIES - SEGMENT_ENTRIES) // height)
    cost = degree.clamp(min=floor)
    bucket = (cost.cumsum(0) - cost) // (height * floor)
    opens = torch.ones_like(hub)
    opens[1:] = (bucket[1:] != bucket[:-1]) | hub[1:] | hub[:-1]
    first = opens.nonzero().squeeze(1)
    last = torch.cat([first[1:], first.new_full((1,), rows)])
    tiles = torch.stack([first, last - first, rowptr[first], rowptr[last]], dim=1)

    alone = hub[first].nonzero().squeeze(1)
    if len(alone) == 0:
        return Schedule(tiles.int(), 0)
    hubs = first[alone]
    pieces = (degree[hubs] + SEGMENT_ENTRIES - 1) // SEGMENT_ENTRIES
    piece_end = pieces.cumsum(0)
    piece_begin = piece_end - pieces
    tiles[alone] = torch.stack([hubs, torch.zeros_like(hubs), piece_begin, piece_end], dim=1)
    owner = torch.repeat_interleave(pieces)
    row = hubs[owner]
    position = torch.arange(len(owner), device=owner.device) - piece_begin[owner]
    begin = rowptr[row] + position * SEGMENT_ENTRIES
    end = torch.minimum(begin + SEGMENT_ENTRIES, rowptr[row + 1])
    segments = torch.stack([row, torch.ones_like(row), begin, end], dim=1)
    return Schedule(torch.cat([tiles, segments]).int(), len(segments))
