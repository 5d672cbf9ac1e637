"""How much memory training needs, and how much there is. docs/large.md checks the formulas."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# Past this, backward recomputes the activations instead of keeping them.
_MOST_SAVED_BYTES = 3 * 2**30
# Arrays of nodes × width, beside those that the layers save.
_TRAINING_ARRAYS, _INFERENCE_ARRAYS = 24, 7
_TRAINING_BYTES_PER_EDGE, _INFERENCE_BYTES_PER_EDGE = 48, 24
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def needs_checkpoints(nodes: int, layers: int, width: int) -> bool:
    return 4 * nodes * width * 2 * layers > _MOST_SAVED_BYTES


def training_bytes(nodes: int, edges: int, features: int, layers: int, width: int) -> int:
    """For a step on the whole graph, whose scaled features are `features` numbers in all."""
    saved = 2.8 * math.sqrt(layers) if needs_checkpoints(nodes, layers, width) else 2 * layers
    arrays = 4 * nodes * width * (saved + _TRAINING_ARRAYS)
    return int(arrays) + _TRAINING_BYTES_PER_EDGE * edges + 12 * features


def inference_bytes(nodes: int, edges: int, width: int) -> int:
    return 4 * nodes * width * _INFERENCE_ARRAYS + _INFERENCE_BYTES_PER_EDGE * edges


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    held = psutil.Process().memory_info()
    within_limits = (limit - (held.rss - held.shared) for limit in _cgroup_limits())
    return min([psutil.virtual_memory().available, *within_limits])


def _cgroup_limits() -> Iterator[int]:
    """A container or a scheduler may allow far less than the machine has."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
                yield int((_CGROUPS / controllers / folder / name).read_text())
