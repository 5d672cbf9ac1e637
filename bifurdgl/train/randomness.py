"""A random state of one's own, which stands in for torch's while it is in use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


class RandomState:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        devices = [torch.device("cpu"), *self._gpus]
        self.states = [torch.Generator(each).manual_seed(seed).get_state() for each in devices]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=self._gpus):
            torch.set_rng_state(self.states[0])
            for gpu, state in zip(self._gpus, self.states[1:], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            yield
            self.states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]
