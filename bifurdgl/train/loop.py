"""Full-batch training with Adam and early stopping."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ..datasets import Split
from ..runtime.replay import replay
from .task import Task

EVALUATE_EVERY = 10
_MAX_GRADIENT_NORM = 1.0
_CONSISTENCY_TEMPERATURE = 0.5
_CONSISTENCY_RAMP_EPOCHS = 100

# Called after each evaluation with the epoch and the best validation accuracy so far.
Progress = Callable[[int, float], None]


@dataclass(frozen=True, eq=False)
class Result:
    """One run. The model, its `logits` (N, classes) and the accuracies are the best epoch's."""

    model: nn.Module
    split: Split
    logits: torch.Tensor
    val_accuracy: float
    test_accuracy: float
    best_epoch: int
    epochs: int
    seconds: float
    ending: str  # "epochs", "patience", "diverged" or "interrupted"


class _Best(NamedTuple):
    score: tuple[float, float]  # validation accuracy, then minus the validation loss
    epoch: int
    logits: torch.Tensor
    state: dict[str, torch.Tensor]


def fit(
    model: nn.Module,
    groups: list[dict[str, Any]],
    task: Task,
    split: Split,
    *,
    epochs: int,
    patience: int,
    consistency: float = 0.0,
    averaging: float = 0.0,
    progress: Progress | None = None,
) -> Result:
    """Trains `model(graph, features)` with Adam on the parameter `groups`; leaves it at its best.

    Validation runs every ten epochs, and the best accuracy is kept. Training stops when neither the
    validation accuracy nor the validation loss has improved for `patience` epochs.
    `consistency` weighs a loss on all nodes that needs no label: the squared distance between the
    class probabilities under dropout and the sharpened ones of the last evaluation.
    With `averaging`, what is evaluated and kept is a moving average of the weights with that decay.
    Ctrl-C ends the run early, with `ending == "interrupted"`.
    """
    start, device = time.perf_counter(), task.labels.device
    train, val, test = (torch.as_tensor(nodes, device=device) for nodes in split)
    train_labels = task.labels[train]
    parameters = [parameter for group in groups for parameter in group["params"]]
    on_cuda = device.type == "cuda"
    has_fused = on_cuda or torch.__version__ >= "2.4"
    optimizer = torch.optim.Adam(groups, capturable=on_cuda, fused=has_fused)
    # A replayed step sees these change only because they are written in place.
    targets = torch.zeros(len(task.labels), task.num_classes, device=device)
    consistency_weight = torch.zeros((), device=device)
    judged = copy.deepcopy(model) if averaging else model
    pairs = list(zip(judged.parameters(), model.parameters(), strict=True)) if averaging else []

    def step() -> None:
        optimizer.zero_grad()
        logits = model(task.graph, task.features)
        loss = cross_entropy(logits.index_select(0, train), train_labels)
        if consistency:
            # Softmax is far faster along a long axis than along a few classes.
            distance = (logits.T.contiguous().softmax(0) - targets.T).square().sum() / len(logits)
            loss = loss + consistency_weight * distance
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
        optimizer.step()
        for average, latest in pairs:
            average.detach().lerp_(latest.detach(), 1 - averaging)

    def accuracy(logits: torch.Tensor, nodes: torch.Tensor) -> float:
        return int((logits[nodes].argmax(1) == task.labels[nodes]).sum()) / len(nodes)

    @torch.no_grad()
    def evaluate(epoch: int) -> _Best:
        logits = judged.eval()(task.graph, task.features)
        model.train()
        if consistency:
            targets.copy_((logits / _CONSISTENCY_TEMPERATURE).softmax(1))
            consistency_weight.fill_(consistency * min(1, epoch / _CONSISTENCY_RAMP_EPOCHS))
        score = accuracy(logits, val), -float(cross_entropy(logits[val], task.labels[val]))
        state = {name: value.clone() for name, value in judged.state_dict().items()}
        return _Best(score, epoch, logits, state)

    run_step, best, epoch, ending = replay(step, device), evaluate(0), 0, "epochs"
    least_loss, least_loss_epoch = -best.score[1], 0
    try:
        while epoch < epochs:
            run_step()
            epoch += 1
            if epoch % EVALUATE_EVERY and epoch < epochs:
                continue
            latest = evaluate(epoch)
            if not latest.logits.isfinite().all():
                ending = "diverged"
                break
            best = max(best, latest, key=lambda candidate: candidate.score)
            if -latest.score[1] < least_loss:
                least_loss, least_loss_epoch = -latest.score[1], epoch
            if progress is not None:
                progress(epoch, best.score[0])
            if epoch - max(best.epoch, least_loss_epoch) >= patience:
                ending = "patience"
                break
    except KeyboardInterrupt:
        ending = "interrupted"
    model.load_state_dict(best.state)
    model.eval().zero_grad()
    accuracies = best.score[0], accuracy(best.logits, test)
    seconds = time.perf_counter() - start
    return Result(model, split, best.logits, *accuracies, best.epoch, epoch, seconds, ending)
