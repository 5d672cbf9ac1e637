"""Large CPU buffers, reused between calls: fresh pages cost as much as the arithmetic on them."""

import bisect
import math
import operator
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SMALLEST_POOLED = 1 << 18
_HUGE_PAGE = 1 << 21


class Block(NamedTuple):
    size: int
    address: int
    memory: np.ndarray


# From the smallest block to the largest, and among equals the latest first, as it is in cache.
_idle: list[Block] = []
_SIZE = operator.itemgetter(0)
_lock = threading.Lock()
# A block may come back at any point, even while its own thread holds the lock, so it waits here.
_returned: deque[Block] = deque()


class Loan:
    """A block of at least `size` bytes, for as long as this lives."""

    def __init__(self, size: int) -> None:
        self.block = block = _reuse(size) or _new_block(size)
        self.data_ptr = block.address.__int__

    def __del__(self, returned: deque[Block] = _returned) -> None:
        if hasattr(self, "block"):  # unless there was no memory for it
            returned.append(self.block)


class _Buffer(np.ndarray):
    """Keeps a loan alive for as long as a tensor uses its memory."""

    loan: Loan


def idle_blocks() -> list[Block]:
    while _returned:
        bisect.insort_left(_idle, _returned.popleft(), key=_SIZE)
    return _idle


def _reuse(size: int) -> Block | None:
    """An idle block of at most twice `size` bytes.

    If there is none, all smaller idle blocks are freed before a new one is made. That bounds the
    pool at about twice the most that was ever in use at once.
    """
    # Never wait for the lock, as a forked child may have inherited it while it was held.
    if not _lock.acquire(blocking=False):
        return None
    try:
        idle = idle_blocks()
        smaller = bisect.bisect_left(idle, size, key=_SIZE)
        if smaller < len(idle) and idle[smaller].size <= 2 * size:
            return idle.pop(smaller)
        del idle[:smaller]
        return None
    finally:
        _lock.release()


def _new_block(size: int) -> Block:
    # NumPy asks the kernel for huge pages, which it can give only to aligned ranges.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 64
    size += min(size // 8, _HUGE_PAGE)  # the next batch may be a little larger
    try:
        memory = np.empty(size + alignment, np.uint8)
    except MemoryError:
        release_workspaces()
        memory = np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return Block(size, memory.ctypes.data + start, memory[start : start + size])


def borrow(device: torch.device, size: int) -> Loan | Tensor:
    """`size` bytes for the length of one native call, which needs only their `data_ptr()`."""
    if size < _SMALLEST_POOLED or device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    return Loan(size)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, for buffers that never reach the user."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED or device.type != "cpu":
        return torch.empty(*shape, dtype=dtype, device=device)
    loan = Loan(size)
    buffer = _Buffer(size, np.uint8, loan.block.memory)
    buffer.loan = loan
    flat = torch.frombuffer(buffer, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def release_workspaces() -> None:
    """Return all idle CPU buffers to the system.

    Example:
        >>> stack(graph, feat).sum().backward()
        >>> release_workspaces()  # training is over, so its buffers are not needed again
    """
    with _lock:
        idle_blocks().clear()
