"""What each step of training runs on: the whole graph, or one of its parts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from ..graph import Adjacency
from ..nn.polygnn import Features
from . import processes
from .parts import Parts
from .randomness import RandomState
from .scaling import ScaledFeatures
from .task import Task


class Batch(NamedTuple):
    graph: Adjacency
    features: Features
    trained: Tensor  # the rows that carry a loss
    targets: Tensor | slice = slice(None)  # their places among all the training nodes
    own: Tensor | slice = slice(None)  # the whole graph's numbers of the rows before the margin
    weight: int = 1  # makes the mean loss over an epoch's batches that of the whole graph


class PartBatches:
    """Deals the parts that hold training nodes to the processes, in a new order every epoch."""

    def __init__(self, task: Task, parts: Parts, train: np.ndarray) -> None:
        assert isinstance(task.features, ScaledFeatures)
        self._parts, self._features, self._device = parts, task.features, task.labels.device
        self._places = np.full(parts.num_nodes, -1, np.int32)
        self._places[train] = np.arange(len(train))
        self._used = parts.holding(train)
        drawn = int(torch.randint(2**31, ()))
        self._seed = processes.from_first(lambda: drawn)
        self._sampler: DistributedSampler[int] = DistributedSampler(
            range(len(self._used)),  # type: ignore[arg-type]
            processes.count(),
            processes.rank(),
            seed=self._seed,
        )

    def __len__(self) -> int:
        return len(self._sampler)

    def epoch(self, epoch: int) -> Iterator[tuple[Batch, RandomState]]:
        """Each batch has its own random state, so its dropout is the same in any process."""
        self._sampler.set_epoch(epoch)
        for index in self._sampler:
            seed = self._seed + epoch * len(self._used) + index
            yield self._batch(self._used[index]), RandomState(seed, self._device)

    def _batch(self, index: int) -> Batch:
        graph, nodes, size = self._parts[index]
        places = torch.from_numpy(self._places[nodes[:size].numpy()]).long()
        trained = (places >= 0).nonzero().squeeze(1)
        indices = trained, places[trained], nodes[:size]
        trained, targets, own = (each.to(self._device) for each in indices)
        features = self._features.rows(nodes.numpy(), self._device)
        return Batch(graph, features, trained, targets, own, len(self._used))
