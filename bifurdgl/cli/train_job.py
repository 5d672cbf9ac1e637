"""The runs of one `bifurdgl train` command."""

from __future__ import annotations

import argparse
import math
import sys
from dataclasses import asdict, replace
from typing import Any

import torch

from .. import datasets, train
from ..checks import check_int, check_number
from ..datasets.assemble import in_memory
from ..train import baselines, processes
from ..train.objectives import KINDS, may_be_amounts, targets_of
from ..train.progress import progress_bar
from ..train.racing import CANDIDATES
from ..train.task import with_features
from . import train_options, train_outputs, train_parts, train_resume
from .outputs import check_outputs
from .train_summary import SCORES, Record, best_run, run_lines, summarize

_RUN_FIELDS = (*SCORES, "best_epoch", "epochs", "seconds", "epoch_seconds", "ending")
# The default metric is one that suits the splits of this many runs.
_SPLITS_CHECKED = 20


class Job:
    """Bad options are refused before the graph is read. Only the first process speaks or writes."""

    def __init__(self, arguments: argparse.Namespace, device: torch.device) -> None:
        self.arguments, self.changes = arguments, train_options.recipe_changes(arguments)
        names = CANDIDATES if arguments.recipe == "auto" else [arguments.recipe]
        recipes = [train.RECIPES[name](**self.changes) for name in names]
        self._check_options()
        self.quiet = arguments.quiet or processes.rank() > 0
        self.journal = train_resume.open_journal(arguments)
        arguments.regression |= arguments.metric in KINDS["regression"]

        self.dataset, batch_nodes = self._read(recipes, device)
        if self.journal.path is not None:
            checksum = train_resume.checksum(self.dataset)
            train_resume.expect(self.journal, {"the data's checksum": checksum})
        if batch_nodes and processes.rank() == 0:
            train_parts.check_validation_fits(self.dataset, recipes, device)
        targets_of(self.dataset)  # refuses a graph without labels, before features are made
        self._with_features = with_features(self.dataset)
        self.task = self._first_task(recipes[0].scaling, device, batch_nodes)
        self._tasks = {recipes[0].scaling: self.task}

        notes = self.journal.notes
        self.outputs = train_outputs.Outputs(arguments, self.dataset, set(notes.get("written", ())))
        self.runs: list[Record] = list(notes.get("runs", ()))
        self.errors: list[str] = list(notes.get("errors", ()))
        self.seed, self.interrupted = self.seeds.start, False
        if arguments.resume:
            found = (
                "going on from" if self.journal.is_on_disk else "starting afresh, as there is no"
            )
            self.say(f"{found} {self.journal.path}")
        elif (kept := self.journal.set_aside()) is not None:
            self.say(f"starting afresh without --resume; the interrupted run's state is now {kept}")

    def _check_options(self) -> None:
        arguments = self.arguments
        if arguments.race_budget != math.inf:
            check_number("--race-budget", arguments.race_budget, 1)
        if arguments.batch_nodes is not None:
            check_int("--batch-nodes", arguments.batch_nodes, int(processes.count() > 1))
        first_seed = check_int("--seed", arguments.seed)
        self.seeds = range(first_seed, first_seed + check_int("--runs", arguments.runs, 1))
        if self.seeds.stop > 2**63:
            raise ValueError(f"--seed plus --runs must be at most 2^63, got {self.seeds.stop}")
        if processes.rank() == 0:
            check_outputs(arguments, *train_outputs.OPTIONS)

    def _read(
        self, recipes: list[train.Recipe], device: torch.device
    ) -> tuple[datasets.Dataset, int]:
        """The data set, and the size of its parts or 0. Only for parts do features stay on disk."""
        arguments, notes = self.arguments, self.journal.notes
        dataset = datasets.load(arguments.graph, **datasets.given_options(arguments), mapped=True)
        batch_nodes, reason = notes.get("batch_nodes", arguments.batch_nodes), ""
        if batch_nodes is None:
            batch_nodes, reason = processes.from_first(
                lambda: train_parts.choose_batch_nodes(dataset, recipes, device)
            )
        notes["batch_nodes"] = batch_nodes
        if not batch_nodes:
            dataset = in_memory(dataset)
        self.say(dataset.statement)
        if reason:
            self.say(reason)
        return dataset, batch_nodes

    def _first_task(self, scaling: str, device: torch.device, batch_nodes: int) -> train.Task:
        dataset, metric = self.dataset, self.arguments.metric
        task = train.Task.from_dataset(
            self._with_features, scaling, device, metric, batch_nodes or None
        )
        if dataset.features is None:
            self.say(f"made {task.features.shape[1]} features from the graph's structure")
        if may_be_amounts(dataset):
            self.say("each whole number is taken for a class; for amounts, pass --regression")
        if task.parts is not None:
            count, most = len(task.parts), task.parts.most_nodes
            self.say(
                f"cut the graph into {count:,} parts of up to {most:,} nodes with their margin"
            )
        self.metric = task.metric_for(*map(self._split, self.seeds[:_SPLITS_CHECKED]))
        return replace(task, metric=self.metric)

    def say(self, text: str) -> None:
        if processes.rank() == 0:
            print(text, file=sys.stderr if self.arguments.json else sys.stdout, flush=True)

    def _split(self, seed: int) -> datasets.Split:
        return train.choose_split(self.dataset, self.arguments.split, seed)

    def _task_for(self, scaling: str) -> train.Task:
        if scaling not in self._tasks:
            self._tasks[scaling] = self.task.rescaled(self._with_features, scaling)
        return self._tasks[scaling]

    def add_runs(self) -> None:
        for seed in self.seeds[len(self.runs) :]:
            self.seed = seed
            self._add_run(self._split(seed))
            # A run whose files are not written yet stays in the journal, to be written again.
            if seed != self.seeds[-1] and not processes.from_first(lambda: self.outputs.unwritten):
                written = sorted(self.outputs.written)
                self.journal.settle(runs=list(self.runs), errors=list(self.errors), written=written)

    def _add_run(self, split: datasets.Split) -> None:
        name, entries = self.arguments.recipe, None
        if name == "auto":
            race = self._race(split)
            name, recipe, result, entries = race.winner, race.recipe, race.result, race.entries
        else:
            recipe = train.recipe_for(train.RECIPES[name], self.task, split, **self.changes)
            recipe, result = self._run(f"seed {self.seed}", recipe, split)
        scores = {"seed": self.seed, **{field: getattr(result, field) for field in _RUN_FIELDS}}
        record = scores | {"recipe_name": name, "recipe": asdict(recipe), "race": entries}
        self.runs.append(record)
        if processes.rank() == 0 and best_run(self.metric, self.runs) is record:
            self.outputs.write(result, recipe, self._task_for(recipe.scaling), record)
        for line in run_lines(self.metric, record):
            self.say(line)
        if self.task.kind == "classes" and len(result.logits.argmax(1).unique()) == 1:
            self.say("It predicts one class for every node; only its probabilities can differ.")
        if result.ending == "diverged":
            advice = "try a lower --lr, --stack-lr or --filter-lr"
            self.errors.append(f"seed {self.seed} diverged; {advice}")
        if result.ending == "interrupted":
            raise KeyboardInterrupt
        if self.arguments.baselines:
            record["baselines"] = self._baselines(split)

    def _run(
        self, title: str, recipe: train.Recipe, split: datasets.Split
    ) -> tuple[train.Recipe, train.Result]:
        run = self.journal.start(recipe, self._task_for(recipe.scaling), split, self.seed)
        with progress_bar(title, run.recipe.epochs, self.quiet) as progress:
            return run.recipe, run.finish(progress)

    def _race(self, split: datasets.Split) -> train.Race:
        options: dict[str, Any] = {"budget": self.arguments.race_budget}
        options |= {"graphless": self._has_features, "start": self.journal.start, **self.changes}
        with progress_bar("racing recipes", None, self.quiet) as progress:
            return train.race(self._task_for, split, self.seed, progress, **options)

    @property
    def _has_features(self) -> bool:
        """Features that were made from the structure would bring the graph into `graphless`."""
        return self.dataset.features is not None

    def _baselines(self, split: datasets.Split) -> dict[str, float]:
        scores = {"constant": baselines.constant_score(self.task, split)}
        if self._has_features and self.arguments.recipe != "graphless":
            recipe = train.recipe_for(train.RECIPES["graphless"], self.task, split)
            epochs = min(recipe.epochs, self.changes.get("epochs", math.inf))
            _, result = self._run("baseline", replace(recipe, epochs=epochs), split)
            if result.ending == "interrupted":
                raise KeyboardInterrupt
            scores["graphless"] = result.test_score
        return scores

    def close_journal(self, is_finished: bool) -> None:
        if is_finished and not self.outputs.unwritten:
            self.journal.discard()
        else:
            self.journal.write()

    def summary(self) -> Record:
        parts = self.task.parts
        return {
            "dataset": self.dataset.name,
            "nodes": self.dataset.num_nodes,
            "edges": self.dataset.num_edges,
            "split": self.arguments.split,
            "kind": self.task.kind,
            "parts": None if parts is None else len(parts),
            "interrupted": self.interrupted,
            **summarize(self.metric, self.runs),
        }
