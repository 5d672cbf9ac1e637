"""Whether `bifurdgl train` trains on parts of the graph, and how large they are."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from .. import datasets, train
from ..train import memory, processes
from ..train.scaling import scaled_numbers
from ..train.structure import STRUCTURAL_FEATURES

# Larger parts would leave an epoch with few steps, and smaller ones would cut more edges.
_USUAL_NODES, _FEWEST_NODES = 25_000, 1_000


def choose_batch_nodes(
    dataset: datasets.Dataset, recipes: Sequence[train.Recipe], device: torch.device
) -> tuple[int, str]:
    """A part's size and why parts are needed, or 0 if one process can take the whole graph."""
    nodes, edges, features = dataset.num_nodes, dataset.num_edges, dataset.features
    numbers = nodes * STRUCTURAL_FEATURES if features is None else scaled_numbers(features)

    def needed(share: float) -> int:
        sizes = int(share * nodes), int(share * edges), int(share * numbers)
        each = [memory.training_bytes(*sizes, recipe.layers, recipe.hidden) for recipe in recipes]
        # On a CPU the runs of a race share their buffers, but each CUDA graph keeps its own.
        return sum(each) if device.type == "cuda" else max(each)

    # On the whole graph, features that are still on disk would be read as well.
    is_unread = isinstance(features, np.memmap) and device.type == "cpu"
    whole, free = needed(1) + 4 * numbers * is_unread, memory.free_bytes(device)
    if processes.count() > 1:
        reason = f"{processes.count()} processes share the training, so it runs on parts"
    elif whole > free:
        reason = (
            f"a step on the whole graph needs about {whole / 1e9:.3g} GB and {free / 1e9:.3g} "
            "GB are free, so training runs on parts; --batch-nodes sets their size"
        )
    else:
        return 0, ""
    sharers = processes.on_this_machine() if device.type == "cpu" else 1
    batch_nodes = min(_USUAL_NODES, math.ceil(nodes / max(2, processes.count())))
    while batch_nodes >= 2 * _FEWEST_NODES and needed(2 * batch_nodes / nodes) * sharers > free:
        batch_nodes //= 2
    return batch_nodes, reason


def check_validation_fits(
    dataset: datasets.Dataset, recipes: Sequence[train.Recipe], device: torch.device
) -> None:
    width = max(recipe.hidden for recipe in recipes)
    needed = memory.inference_bytes(dataset.num_nodes, dataset.num_edges, width)
    if needed > (free := max(map(memory.free_bytes, {device, torch.device("cpu")}))):
        raise MemoryError(
            f"--hidden: validating on the whole graph at width {width} needs about "
            f"{needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free; choose a smaller width"
        )
