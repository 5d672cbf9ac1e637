"""What a result has to beat: a constant guess, and a model that ignores the graph."""

from __future__ import annotations

from ..datasets import Split
from .metrics import METRICS
from .objectives import constant_guess
from .task import Task

TITLES = {"constant": "a constant guess", "graphless": "a model that ignores the graph"}


def constant_score(task: Task, split: Split) -> float:
    """The test score of giving every node the answer that suits the training nodes best."""
    guess = constant_guess(task.kind, task.labels[split.train], task.num_classes)
    metric = METRICS[task.metric_for(split)]
    return metric.score(guess.expand(len(split.test), -1), task.labels[split.test])


def warning(metric: str, score: float, baselines: dict[str, float], has_raced: bool) -> str | None:
    """A sentence on the baselines that `score` does not beat, if there are any."""
    sign = METRICS[metric].sign
    unbeaten = [name for name, other in baselines.items() if sign * score <= sign * other]
    if len(unbeaten) > 1:
        return "The model beats neither baseline, so its predictions are of little use."
    if unbeaten == ["graphless"]:
        advice = "The graph may not help here." if has_raced else "Try --recipe auto."
        return f"The model is no better than one that ignores the graph. {advice}"
    return f"The model is no better than {TITLES['constant']}." if unbeaten else None
