"""What `bifurdgl train` reports of its runs, as a JSON object and in words."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from typing import Any

from ..train import baselines
from ..train.metrics import METRICS

SCORES = ("test_score", "val_score", "test_accuracy", "val_accuracy")
Record = dict[str, Any]


def has_failed(run: Record) -> bool:
    return run["ending"] == "diverged" or (run["best_epoch"] == 0 and run["recipe"]["epochs"] > 0)


def best_run(metric: str, runs: list[Record]) -> Record:
    """The run that is saved. An interrupted one may yet end worse than a finished one."""

    def rank(run: Record) -> tuple[bool, bool, float]:
        score = METRICS[metric].sign * run["val_score"]
        return run["ending"] != "interrupted", not has_failed(run), score

    return max(runs, key=rank)


def summarize(metric: str, all_runs: list[Record]) -> Record:
    runs = _counted(all_runs)
    summary: Record = {"metric": metric}
    for name in SCORES:
        values = [run[name] for run in runs if run[name] is not None]
        summary[name] = statistics.fmean(values) if values else None
        if name.startswith("test"):
            summary[f"{name}_std"] = _deviation(values)
    measured = [run["baselines"] for run in runs if "baselines" in run]
    summary["baselines"] = others = {
        name: statistics.fmean(scores[name] for scores in measured)
        for name in (measured[0] if measured else ())
    }
    has_raced = runs[0]["race"] is not None
    summary["warning"] = baselines.warning(metric, summary["test_score"], others, has_raced)
    best = best_run(metric, all_runs)
    summary |= {name: best[name] for name in ("recipe_name", "recipe", "race")}
    return summary | {"runs": all_runs}


def closing_lines(summary: Record) -> Iterator[str]:
    metric, others = METRICS[summary["metric"]], summary["baselines"]
    if (count := len(_counted(summary["runs"]))) > 1:
        mean, spread = (metric.show(summary[name]) for name in ("test_score", "test_score_std"))
        yield f"test {metric.title} {mean} +- {spread} over {count} runs"
    if others:
        shown = (f"{metric.show(others[name])} for {baselines.TITLES[name]}" for name in others)
        yield f"baselines: {', '.join(shown)}"
    if summary["warning"]:
        yield summary["warning"]


def run_lines(metric_name: str, run: Record) -> Iterator[str]:
    metric = METRICS[metric_name]
    for entry in run["race"] or ():
        line = "  {recipe:<11}{layers:>4} layers, {epochs:>4} epochs, {seconds:5.1f} s: "
        score = f"validation {metric.title} {metric.show(entry['val_score'])}"
        is_cut = entry["ending"] in ("dropped", "diverged")
        yield line.format(**entry) + score + f", {entry['ending']}" * is_cut
    if run["race"]:
        layers = run["recipe"]["layers"]
        yield f"the recipe {run['recipe_name']} won, with {layers} layer{'s' * (layers > 1)}"
    yield (
        f"seed {run['seed']}: test {metric.title} {metric.show(run['test_score'])}, validation "
        f"{metric.show(run['val_score'])} at epoch {run['best_epoch']} of {run['epochs']}, "
        f"{run['seconds']:.1f} s"
        + f", {run['ending']}"
        * (run["ending"] in ("interrupted", "diverged"))
    )


def _counted(runs: list[Record]) -> list[Record]:
    """A run cut short would drag the mean down, so it counts only if it is the only one."""
    return [run for run in runs if run["ending"] != "interrupted"] or runs


def _deviation(values: list[float]) -> float | None:
    if len(values) < 2:
        return None
    return statistics.stdev(values) if all(map(math.isfinite, values)) else math.inf
