"""The processes that share a training, on `torch.distributed`. One alone needs no set-up."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
# The others wait while the first validates on the whole graph.
_PATIENCE = datetime.timedelta(days=1)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if count() > 1 else 1


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Joins the processes that torchrun started, if it did, and gives this one's device."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1" or count() > 1:
        yield device
        return
    if device.type == "cuda":
        needed, present = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if needed > (present if device.index is None else 1):
            raise ValueError(
                f"--device: expected cuda, with a GPU for each of {needed} processes, "
                f"got {device} and {present} GPUs"
            )
        device = torch.device("cuda", device.index or int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def from_first(make: Callable[[], Value]) -> Value:
    """What `make` returns in the first process, which alone calls it."""
    values: list[Any] = [None if rank() else make()]
    if count() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(tensor, 0)
