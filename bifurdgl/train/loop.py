"""Training with Adam and early stopping, on the whole graph or on its parts."""

from __future__ import annotations

import copy
import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..datasets import Split
from ..runtime.replay import replay
from . import processes
from .batches import Batch, PartBatches
from .inference import whole_graph_logits
from .metrics import METRICS, accuracy
from .objectives import loss_against
from .schedule import Schedule
from .task import Task

_CONSISTENCY_TEMPERATURE = 0.5
_CONSISTENCY_RAMP_STEPS = 100
_PROGRESS = "epoch ending seconds history _step_seconds _least_loss _least_loss_epoch"

# Called after each validation with the epoch and the best validation score so far.
Progress = Callable[[int, float], None]


@dataclass(frozen=True, eq=False)
class Result:
    """One run, at the epoch with the best validation score.

    Attributes:
        model: the trained model, in evaluation mode.
        logits: its outputs (N, outputs). In a regression these are the predictions themselves.
        metric: the name of what `val_score` and `test_score` measure.
        val_accuracy, test_accuracy: from 0 to 1, whatever the metric; None in a regression.
        seconds, epoch_seconds: the whole run's time, and an epoch's without validation.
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
    epoch_seconds: float | None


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
        self._peak_rates: list[float] = []
        if schedule.warmup or schedule.cosine_decay:
            for group in self._optimizer.param_groups:
                self._peak_rates.append(float(group["lr"]))
                group["lr"] = torch.zeros((), device=device)
        self._consistency = schedule.consistency if task.kind == "classes" else 0.0
        self._consistency_weight, self._newest_share = torch.zeros(2, device=device)
        rows = len(task.labels) if self._consistency else 0
        self._sharpened = torch.zeros(rows, task.num_classes, device=device)

        self._parts = None if task.parts is None else PartBatches(task, task.parts, split.train)
        self._steps_per_epoch = 1 if self._parts is None else len(self._parts)
        self._is_shared = self._parts is not None and processes.count() > 1
        self._learner = nn.parallel.DistributedDataParallel(model) if self._is_shared else model
        whole = Batch(task.graph, task.features, self._train)
        # With a cycle of references, a run that is dropped would keep its CUDA graph's memory.
        step = functools.partial(Training._step, weakref.proxy(self), whole)
        self._step_on_whole = replay(step, device)

        self._judged = copy.deepcopy(model) if schedule.averaging else model
        tensors = ([*each.parameters(), *each.buffers()] for each in (self._judged, model))
        self._averaged = list(zip(*tensors, strict=True)) if schedule.averaging else []
        self.epoch, self.ending = 0, "" if schedule.epochs else "epochs"
        self.best = self._validate()
        self._least_loss, self._least_loss_epoch = -self.best.rank[1], 0
        self.history = [self.best.rank]  # the best rank after each validation
        self.seconds, self._step_seconds = time.perf_counter() - start, 0.0

    @property
    def val_score(self) -> float:
        return METRICS[self.metric].sign * self.best.rank[0]

    def _train_epoch(self) -> None:
        if self._parts is None:
            self._set_rates(self.epoch)
            self._step_on_whole()
            return
        first = self.epoch * self._steps_per_epoch
        for step, (batch, random) in enumerate(self._parts.epoch(self.epoch), first):
            self._set_rates(step)
            with random.in_use():
                self._step(batch)

    def _set_rates(self, step: int) -> None:
        self._newest_share.fill_(self.schedule.newest_share(step))
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=False):
            group["lr"].fill_(peak * self.schedule.rate_factor(step, self._steps_per_epoch))

    def _step(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        logits = self._learner(batch.graph, batch.features)
        loss = self._train_loss(logits.index_select(0, batch.trained), batch.targets)
        if self._consistency:
            sharpened = self._sharpened[batch.own]
            # Softmax is far faster along a long axis than along a few classes.
            distances = (logits[: len(sharpened)].T.contiguous().softmax(0) - sharpened.T).square()
            loss = loss + self._consistency_weight * (distances.sum() / len(self._sharpened))
        (loss * batch.weight).backward()
        nn.utils.clip_grad_norm_(self._parameters, self.schedule.max_gradient_norm)
        self._optimizer.step()
        with torch.no_grad():
            for average, latest in self._averaged:
                if latest.is_floating_point():
                    average.lerp_(latest, self._newest_share.to(latest.dtype))
                else:
                    average.copy_(latest)

    @torch.no_grad()
    def _validate(self) -> _Snapshot:
        task = self.task
        if self._is_shared and processes.rank():
            logits = torch.empty(len(task.labels), task.num_classes, device=task.labels.device)
        else:
            logits = whole_graph_logits(self._judged, task.graph, task.features)
        if self._is_shared:
            processes.copy_from_first([logits, *self._judged.buffers()])
        self.model.train()
        if self._consistency:
            self._sharpened.copy_((logits / _CONSISTENCY_TEMPERATURE).softmax(1))
            ramp = min(1, self.epoch * self._steps_per_epoch / _CONSISTENCY_RAMP_STEPS)
            self._consistency_weight.fill_(self._consistency * ramp)
        metric, outputs = METRICS[self.metric], logits[self._val]
        score = metric.score(outputs, task.labels[self._val])
        rank = metric.sign * score, -float(self._val_loss(outputs, slice(None)))
        state = {name: value.clone() for name, value in self._judged.state_dict().items()}
        return _Snapshot(rank, self.epoch, logits, state)

    def advance(self) -> None:
        """Trains up to the next validation, and sets `ending` if that is the last."""
        start, schedule = time.perf_counter(), self.schedule
        try:
            for _ in range(min(schedule.validate_every, schedule.epochs - self.epoch)):
                self._train_epoch()
                self.epoch += 1
            self._newest_share.item()  # waits for a GPU
            self._step_seconds += time.perf_counter() - start
            latest = self._validate()
        finally:
            self.seconds += time.perf_counter() - start
        if not latest.logits.isfinite().all():
            self.ending = "diverged"
            return
        self.best = max(self.best, latest, key=lambda snapshot: snapshot.rank)
        self.history.append(self.best.rank)
        if -latest.rank[1] < self._least_loss:
            self._least_loss, self._least_loss_epoch = -latest.rank[1], self.epoch
        if self.epoch - max(self.best.epoch, self._least_loss_epoch) >= schedule.patience:
            self.ending = "patience"
        elif self.epoch == schedule.epochs:
            self.ending = "epochs"

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that training needs in order to go on from its latest validation."""
        state = {name: getattr(self, name) for name in _PROGRESS.split()}
        state |= {"model": self.model.state_dict(), "judged": self._judged.state_dict()}
        state |= {"optimizer": self._optimizer.state_dict()["state"]}
        return copy.deepcopy(state) | {"best": self.best.state, "best_epoch": self.best.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The outputs for every node are not stored, but worked out again."""
        self._judged.load_state_dict(state["best"])
        self.best = self._validate()._replace(rank=state["history"][-1], epoch=state["best_epoch"])
        for name in _PROGRESS.split():
            setattr(self, name, copy.copy(state[name]))
        self.model.load_state_dict(state["model"])
        self._judged.load_state_dict(state["judged"])
        moments = copy.deepcopy(state["optimizer"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        if self._consistency:
            self._validate()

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
        self._step_on_whole = lambda: None  # frees a CUDA graph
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
            epoch_seconds=self._step_seconds / self.epoch if self.epoch else None,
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
    the run early, with `ending == "interrupted"`. If the task has parts, they are shared among the
    processes of `torch.distributed`, which must all make this call.

    Args:
        groups: the optimiser's parameter groups, each with its own "lr".
        settings: any of `consistency`, `averaging`, `averaging_ramp`, `warmup`, `cosine_decay`,
            `max_gradient_norm` and `validate_every`, as `Recipe` describes them.

    Example:
        >>> groups = [{"params": list(model.parameters()), "lr": 0.01}]
        >>> result = train.fit(model, groups, task, split, epochs=300, patience=100, warmup=20)
    """
    schedule = Schedule(epochs=epochs, patience=patience, **settings)
    return Training(model, groups, task, split, schedule).finish(progress)
