"""Full-batch training with Adam and early stopping."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_int, check_number
from ..datasets import Split
from ..runtime.replay import replay
from .metrics import METRICS, accuracy
from .objectives import loss_against
from .task import Task

_CONSISTENCY_TEMPERATURE = 0.5
_CONSISTENCY_RAMP_EPOCHS = 100

# Called after each validation with the epoch and the best validation score so far.
Progress = Callable[[int, float], None]


@dataclass(frozen=True)
class Schedule:
    """How long and how a model is trained. `Recipe` describes the fields."""

    epochs: int
    patience: int
    consistency: float = 0.0
    averaging: float = 0.0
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

    def rate_factor(self, epoch: int) -> float:
        """What multiplies every learning rate after `epoch` finished epochs."""
        if epoch < self.warmup:
            return (epoch + 1) / self.warmup
        if not self.cosine_decay:
            return 1.0
        return (1 + math.cos(math.pi * (epoch - self.warmup) / (self.epochs - self.warmup))) / 2


@dataclass(frozen=True, eq=False)
class Result:
    """One run, at the epoch with the best validation score.

    Attributes:
        model: the trained model, in evaluation mode.
        logits: its outputs (N, outputs). In a regression these are the predictions themselves.
        metric: the name of what `val_score` and `test_score` measure.
        val_accuracy, test_accuracy: from 0 to 1, whatever the metric; None in a regression.
        ending: why training stopped: "epochs", "patience", "diverged" or "interrupted".

    Example:
        >>> result = train.run(recipe, task, split, seed=0)
        >>> print(result.metric, result.test_score)
    """

    model: nn.Module
    split: Split
    logits: Tensor
    val_accuracy: float | None
    test_accuracy: float | None
    best_epoch: int
    epochs: int
    seconds: float
    ending: str
    metric: str
    val_score: float
    test_score: float


class _Snapshot(NamedTuple):
    rank: tuple[float, float]  # the validation score and loss, signed so that more is better
    epoch: int
    logits: Tensor
    state: dict[str, Tensor]


class Training:
    """A run that advances from one validation to the next, so that several can take turns."""

    def __init__(
        self,
        model: nn.Module,
        groups: list[dict[str, Any]],
        task: Task,
        split: Split,
        schedule: Schedule,
    ) -> None:
        start, device = time.perf_counter(), task.labels.device
        self.model, self.task, self.split, self.schedule = model, task, split, schedule
        self.metric = task.metric_for(split)
        self._train, self._val, self._test = (torch.as_tensor(n, device=device) for n in split)
        self._train_loss = loss_against(task.kind, task.labels[self._train])
        self._val_loss = loss_against(task.kind, task.labels[self._val])
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        on_cuda = device.type == "cuda"
        has_fused = on_cuda or torch.__version__ >= "2.4"
        self._optimizer = torch.optim.Adam(
            [dict(group) for group in groups], capturable=on_cuda, fused=has_fused
        )

        # A replayed step sees these tensors change only because they are written in place.
        self._rates: list[tuple[Tensor, float]] = []
        if schedule.warmup or schedule.cosine_decay:
            for group in self._optimizer.param_groups:
                self._rates.append((torch.zeros((), device=device), float(group["lr"])))
                group["lr"] = self._rates[-1][0]
        self._consistency = schedule.consistency if task.kind == "classes" else 0.0
        self._consistency_weight = torch.zeros((), device=device)
        self._sharpened = torch.zeros(len(task.labels), task.num_classes, device=device)

        self._judged = copy.deepcopy(model) if schedule.averaging else model
        tensors = ([*each.parameters(), *each.buffers()] for each in (self._judged, model))
        self._averaged = list(zip(*tensors, strict=True)) if schedule.averaging else []
        self._run_step = replay(self._step, device)
        self.epoch, self.ending = 0, "" if schedule.epochs else "epochs"
        self.best = self._validate()
        self._least_loss, self._least_loss_epoch = -self.best.rank[1], 0
        self.seconds = time.perf_counter() - start

    @property
    def val_score(self) -> float:
        return METRICS[self.metric].sign * self.best.rank[0]

    def _step(self) -> None:
        self._optimizer.zero_grad()
        logits = self.model(self.task.graph, self.task.features)
        loss = self._train_loss(logits.index_select(0, self._train))
        if self._consistency:
            # Softmax is far faster along a long axis than along a few classes.
            distances = (logits.T.contiguous().softmax(0) - self._sharpened.T).square()
            loss = loss + self._consistency_weight * (distances.sum() / len(logits))
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, self.schedule.max_gradient_norm)
        self._optimizer.step()
        with torch.no_grad():
            for average, latest in self._averaged:
                if latest.is_floating_point():
                    average.lerp_(latest, 1 - self.schedule.averaging)
                else:
                    average.copy_(latest)

    @torch.no_grad()
    def _validate(self) -> _Snapshot:
        logits = self._judged.eval()(self.task.graph, self.task.features)
        self.model.train()
        if self._consistency:
            self._sharpened.copy_((logits / _CONSISTENCY_TEMPERATURE).softmax(1))
            ramp = min(1, self.epoch / _CONSISTENCY_RAMP_EPOCHS)
            self._consistency_weight.fill_(self._consistency * ramp)
        metric, outputs = METRICS[self.metric], logits[self._val]
        score = metric.score(outputs, self.task.labels[self._val])
        rank = metric.sign * score, -float(self._val_loss(outputs))
        state = {name: value.clone() for name, value in self._judged.state_dict().items()}
        return _Snapshot(rank, self.epoch, logits, state)

    def advance(self) -> None:
        """Trains up to the next validation, and sets `ending` if that is the last."""
        start, schedule = time.perf_counter(), self.schedule
        try:
            for _ in range(min(schedule.validate_every, schedule.epochs - self.epoch)):
                for rate, peak in self._rates:
                    rate.fill_(peak * schedule.rate_factor(self.epoch))
                self._run_step()
                self.epoch += 1
            latest = self._validate()
        finally:
            self.seconds += time.perf_counter() - start
        if not latest.logits.isfinite().all():
            self.ending = "diverged"
            return
        self.best = max(self.best, latest, key=lambda snapshot: snapshot.rank)
        if -latest.rank[1] < self._least_loss:
            self._least_loss, self._least_loss_epoch = -latest.rank[1], self.epoch
        if self.epoch - max(self.best.epoch, self._least_loss_epoch) >= schedule.patience:
            self.ending = "patience"
        elif self.epoch == schedule.epochs:
            self.ending = "epochs"

    def finish(self, progress: Progress | None = None) -> Result:
        """Trains to the end, or until Ctrl-C, and leaves the model at its best."""
        try:
            while not self.ending:
                self.advance()
                if progress is not None:
                    progress(self.epoch, self.val_score)
        except KeyboardInterrupt:
            self.ending = "interrupted"
        self.model.load_state_dict(self.best.state)
        self.model.eval().zero_grad()
        # The step refers to this object, and such a cycle would keep a CUDA graph's memory.
        self._run_step = lambda: None
        logits, is_regression = self.best.logits, self.task.kind == "regression"
        val, test = ((logits[n], self.task.labels[n]) for n in (self._val, self._test))
        return Result(
            self.model,
            self.split,
            logits,
            val_accuracy=None if is_regression else accuracy(*val),
            test_accuracy=None if is_regression else accuracy(*test),
            best_epoch=self.best.epoch,
            epochs=self.epoch,
            seconds=self.seconds,
            ending=self.ending,
            metric=self.metric,
            val_score=self.val_score,
            test_score=METRICS[self.metric].score(*test),
        )


def fit(
    model: nn.Module,
    groups: list[dict[str, Any]],
    task: Task,
    split: Split,
    *,
    epochs: int,
    patience: int,
    progress: Progress | None = None,
    **settings: Any,
) -> Result:
    """Trains your own `model(graph, features)` with Adam, and leaves it at its best epoch.

    The best epoch is the one with the best validation score in the task's metric. Training stops
    when neither that score nor the validation loss has improved for `patience` epochs. Ctrl-C ends
    the run early, with `ending == "interrupted"`.

    Args:
        groups: the optimiser's parameter groups, each with its own "lr".
        settings: any of `consistency`, `averaging`, `warmup`, `cosine_decay`, `max_gradient_norm`
            and `validate_every`, as `Recipe` describes them.

    Example:
        >>> groups = [{"params": list(model.parameters()), "lr": 0.01}]
        >>> result = train.fit(model, groups, task, split, epochs=300, patience=100, warmup=20)
    """
    schedule = Schedule(epochs, patience, **settings)
    return Training(model, groups, task, split, schedule).finish(progress)
