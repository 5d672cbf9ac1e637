"""How long a model is trained, and how its learning rates change."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..checks import check_int, check_number


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The settings of training that apply to any model. `Recipe` describes them."""

    epochs: int = 1000
    patience: int = 100
    consistency: float = 0.0
    averaging: float = 0.0
    averaging_ramp: bool = False
    warmup: int = 0
    cosine_decay: bool = False
    max_gradient_norm: float = 1.0
    validate_every: int = 10

    def __post_init__(self) -> None:
        for name, least in {"epochs": 0, "patience": 1, "warmup": 0, "validate_every": 1}.items():
            check_int(name, getattr(self, name), least)
        check_number("consistency", self.consistency, 0)
        check_number("averaging", self.averaging, 0, 1)
        check_number("max_gradient_norm", self.max_gradient_norm, 0)

    def newest_share(self, step: int) -> float:
        """How far the moving average goes towards the weights, after `step` finished steps."""
        return max(1 - self.averaging, self.averaging_ramp * 4 / (4 + step))

    def rate_factor(self, step: int, steps_per_epoch: int) -> float:
        """What multiplies every learning rate after `step` finished steps."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if not self.cosine_decay:
            return 1.0
        steps = self.epochs * steps_per_epoch
        return (1 + math.cos(math.pi * (step - self.warmup) / (steps - self.warmup))) / 2
