"""`bifurdgl train`: learns to predict a class, several labels or a number for each node."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import signal
import statistics
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from .. import datasets, train
from ..checks import check_int, check_number
from ..train import baselines
from ..train.metrics import METRICS
from ..train.objectives import KINDS, may_be_amounts
from ..train.progress import progress_bar
from ..train.racing import CANDIDATES
from . import train_options, train_outputs
from .device import parse_device
from .outputs import check_outputs

_SCORES = ("test_score", "val_score", "test_accuracy", "val_accuracy")
_RUN_FIELDS = (*_SCORES, "best_epoch", "epochs", "seconds", "ending")
# The default metric is one that suits the splits of this many runs.
_SPLITS_CHECKED = 20


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("train", help="train a model for nodes", description=__doc__)
    train_options.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    job = _Job(arguments)
    with _terminate_as_interrupt():
        try:
            for seed in job.seeds:
                job.add_run(seed)
        except (KeyboardInterrupt, ValueError, MemoryError, RuntimeError) as error:
            if not job.runs:
                raise
            job.interrupted = isinstance(error, KeyboardInterrupt)
            if not job.interrupted:
                job.errors.append(f"seed {seed}: {str(error) or type(error).__name__}")
    job.summarize()
    errors = [*job.errors, *job.outputs.errors.values()]
    for message in errors:
        print(f"bifurdgl train: error: {message}", file=sys.stderr)
    return 130 if job.interrupted else int(bool(errors))


class _Job:
    """The runs of one command. Bad options are refused before the graph is read."""

    recipe: train.Recipe
    outputs: train_outputs.Outputs

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.changes = arguments, train_options.recipe_changes(arguments)
        self.name = arguments.recipe
        names = CANDIDATES if self.name == "auto" else [self.name]
        scaling, *_ = [train.RECIPES[name](**self.changes).scaling for name in names]
        if arguments.race_budget != math.inf:
            check_number("--race-budget", arguments.race_budget, 1)
        first_seed = check_int("--seed", arguments.seed)
        self.seeds = range(first_seed, first_seed + check_int("--runs", arguments.runs, 1))
        if self.seeds.stop > 2**63:
            raise ValueError(f"--seed plus --runs must be at most 2^63, got {self.seeds.stop}")
        device = parse_device(arguments.device)
        check_outputs(arguments, *train_outputs.OPTIONS)
        arguments.regression |= arguments.metric in KINDS["regression"]

        self.dataset = datasets.load_from_arguments(arguments.graph, arguments)
        self.say(self.dataset.statement)
        task = train.Task.from_dataset(self.dataset, scaling, device, arguments.metric)
        if self.dataset.features is None:
            self.say(f"made {task.features.shape[1]} features from the graph's structure")
        if may_be_amounts(self.dataset):
            self.say("each whole number is taken for a class; for amounts, pass --regression")
        self.metric = task.metric_for(*map(self.split, self.seeds[:_SPLITS_CHECKED]))
        self.task = replace(task, metric=self.metric)
        self._tasks = {scaling: self.task}
        self.runs: list[dict[str, Any]] = []
        self.race: list[dict[str, Any]] | None = None
        self.errors: list[str] = []
        self.interrupted = False

    def say(self, text: str) -> None:
        print(text, file=sys.stderr if self.arguments.json else sys.stdout, flush=True)

    def split(self, seed: int) -> datasets.Split:
        return train.choose_split(self.dataset, self.arguments.split, seed)

    def task_for(self, scaling: str) -> train.Task:
        if scaling not in self._tasks:
            self._tasks[scaling] = self.task.rescaled(self.dataset, scaling)
        return self._tasks[scaling]

    def add_run(self, seed: int) -> None:
        split, result = self.split(seed), None
        if not self.runs:
            result = self._choose_recipe(split, seed)
            self.outputs = train_outputs.Outputs(
                self.arguments, self.dataset, self.task, self.recipe
            )
        result = result or self._run(f"seed {seed}", self.recipe, split, seed)
        record = {"seed": seed, **{name: getattr(result, name) for name in _RUN_FIELDS}}
        self.runs.append(record)
        self.outputs.offer(result, dict(record))
        metric, remarks = METRICS[self.metric], ("interrupted", "diverged")
        self.say(
            f"seed {seed}: test {metric.title} {metric.show(result.test_score)}, validation "
            f"{metric.show(result.val_score)} at epoch {result.best_epoch} of {result.epochs}, "
            f"{result.seconds:.1f} s" + f", {result.ending}" * (result.ending in remarks)
        )
        if self.task.kind == "classes" and len(result.logits.argmax(1).unique()) == 1:
            self.say("It predicts one class for every node; only its probabilities can differ.")
        if result.ending == "diverged":
            self.errors.append(f"seed {seed} diverged; try a lower --lr, --stack-lr or --filter-lr")
        if result.ending == "interrupted":
            raise KeyboardInterrupt
        if self.arguments.baselines:
            record["baselines"] = self._baselines(split, seed)

    def _run(
        self, title: str, recipe: train.Recipe, split: datasets.Split, seed: int
    ) -> train.Result:
        with progress_bar(title, recipe.epochs, self.arguments.quiet) as progress:
            return train.run(recipe, self.task_for(recipe.scaling), split, seed, progress)

    def _choose_recipe(self, split: datasets.Split, seed: int) -> train.Result | None:
        """Sets the recipe of all runs. A race also gives the result of the first."""
        if self.name != "auto":
            make = train.RECIPES[self.name]
            self.recipe = train.recipe_for(make, self.task, split, **self.changes)
            return None
        with progress_bar("racing recipes", None, self.arguments.quiet) as progress:
            budget = self.arguments.race_budget
            race = train.race(self.task_for, split, seed, progress, budget=budget, **self.changes)
        self.name, self.recipe, self.task = race.winner, race.recipe, race.task
        self.race, metric = race.entries, METRICS[self.metric]
        for entry in race.entries:
            score = f"validation {metric.title} {metric.show(entry['val_score'])}"
            line = "  {recipe:<11}{layers:>4} layers, {epochs:>4} epochs, {seconds:5.1f} s: "
            is_cut = entry["ending"] in ("dropped", "diverged")
            self.say(line.format(**entry) + score + f", {entry['ending']}" * is_cut)
        self.say(f"the recipe {race.winner} won, with {race.recipe.layers} layers")
        return race.result

    def _baselines(self, split: datasets.Split, seed: int) -> dict[str, float]:
        scores = {"constant": baselines.constant_score(self.task, split)}
        # Features that were made from the structure would bring the graph back in.
        if self.dataset.features is not None and self.name != "graphless":
            recipe = train.RECIPES["graphless"]()
            recipe = replace(
                recipe, epochs=min(recipe.epochs, self.changes.get("epochs", math.inf))
            )
            result = self._run("baseline", recipe, split, seed)
            if result.ending == "interrupted":
                raise KeyboardInterrupt
            scores["graphless"] = result.test_score
        return scores

    def summarize(self) -> None:
        # A run cut short would drag the mean down, so it counts only if it is the only one.
        runs = [run for run in self.runs if run["ending"] != "interrupted"] or self.runs
        summary: dict[str, Any] = {
            "dataset": self.dataset.name,
            "nodes": self.dataset.num_nodes,
            "edges": self.dataset.num_edges,
            "split": self.arguments.split,
            "kind": self.task.kind,
            "metric": self.metric,
        }
        for name in _SCORES:
            values = [run[name] for run in runs if run[name] is not None]
            summary[name] = statistics.fmean(values) if values else None
            if name.startswith("test"):
                summary[f"{name}_std"] = _deviation(values)
        measured = [run["baselines"] for run in runs if "baselines" in run]
        others = {
            name: statistics.fmean(scores[name] for scores in measured)
            for name in (measured[0] if measured else ())
        }
        summary["baselines"] = others
        summary["warning"] = baselines.warning(self.metric, summary["test_score"], others)
        summary |= {"interrupted": self.interrupted, "runs": self.runs, "race": self.race}
        summary |= {"recipe_name": self.name, "recipe": asdict(self.recipe)}

        metric = METRICS[self.metric]
        if len(runs) > 1:
            mean, spread = (metric.show(summary[name]) for name in ("test_score", "test_score_std"))
            self.say(f"test {metric.title} {mean} +- {spread} over {len(runs)} runs")
        if others:
            shown = (f"{metric.show(others[name])} for {baselines.TITLES[name]}" for name in others)
            self.say(f"baselines: {', '.join(shown)}")
        if summary["warning"]:
            self.say(summary["warning"])
        if self.arguments.json:
            # JSON has no infinity, which is the error of a model that diverged from the start.
            print(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None)))


def _deviation(values: list[float]) -> float | None:
    if len(values) < 2:
        return None
    return statistics.stdev(values) if all(map(math.isfinite, values)) else math.inf


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM then keeps the best model, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
