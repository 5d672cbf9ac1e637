"""Large CPU buffers, reused between calls: fresh pages cost as much as the arithmetic on them."""

import bisect
import math
import threading
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALLEST_POOLED = 1 << 18
_HUGE_PAGE = 1 << 21

# From the smallest block to the largest, and among equals the latest first.
_idle: list[np.ndarray] = []
_lock = threading.Lock()
# A block may come back at any point, even while its own thread holds the lock, so it waits here.
_returned: deque[np.ndarray] = deque()


class _Lease(np.ndarray):
    """The start of a block, which is given back when the last tensor on it goes."""

    block: np.ndarray

    def __del__(self, returned: deque[np.ndarray] = _returned) -> None:
        returned.append(self.block)


def idle_blocks() -> list[np.ndarray]:
    while _returned:
        bisect.insort_left(_idle, _returned.popleft(), key=len)
    return _idle


def _reuse(size: int) -> np.ndarray | None:
    """An idle block of at most twice `size` bytes.

    If there is none, every smaller one makes way for the new block. That bounds the pool at about
    twice the most that was ever in use at once.
    """
    # Without waiting, as a forked child may have inherited the lock held.
    if not _lock.acquire(blocking=False):
        return None
    try:
        idle = idle_blocks()
        smaller = bisect.bisect_left(idle, size, key=len)
        if smaller < len(idle) and len(idle[smaller]) <= 2 * size:
            return idle.pop(smaller)
        del idle[:smaller]
        return None
    finally:
        _lock.release()


def _new_block(size: int) -> np.ndarray:
    # NumPy asks the kernel for huge pages, which it can give only to aligned ranges.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 64
    size += min(size // 8, _HUGE_PAGE)  # the next batch may be a little larger
    try:
        memory = np.empty(size + alignment, np.uint8)
    except MemoryError:
        release_workspaces()
        memory = np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, for buffers that never reach the user."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED or device.type != "cpu":
        return torch.empty(*shape, dtype=dtype, device=device)
    block = _reuse(size)
    if block is None:
        block = _new_block(size)
    lease = _Lease(size, np.uint8, block)
    lease.block = block
    flat = torch.frombuffer(lease, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def release_workspaces() -> None:
    """Return all idle CPU buffers to the system."""
    with _lock:
        idle_blocks().clear()
