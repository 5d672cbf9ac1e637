"""Table 1 of the paper: four shallow models on 11 data sets.

By default this is appendix B's protocol: 50 random configurations, then 10 runs of the best.
With --minutes, every cell first gets one trial and one run, and the rest of the time is shared.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import statistics
import time
import zlib
from collections.abc import Sequence

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy import sparse

from bifurdgl import datasets, train
from bifurdgl.train.loop import Progress
from bifurdgl.train.recipe import shallow

from .tables import Record, Table, accuracy, cell_key, make_parser, markdown

MODELS = ("relu-sh", "relu-pl", "sin-sh", "sin-pl")
# Test accuracy in the paper's Table 1, in the order of MODELS.
PAPER = {
    "texas": (92.79, 90.09, 85.59, 93.69),
    "wisconsin": (82.27, 84.31, 85.62, 80.39),
    "cornell": (67.57, 76.58, 76.58, 76.87),
    "cora": (89.33, 89.33, 89.78, 89.89),
    "citeseer": (77.56, 77.68, 78.18, 78.15),
    "chameleon": (69.63, 69.89, 70.81, 70.85),
    "squirrel": (53.57, 53.67, 60.81, 61.79),
    "photo": (94.27, 94.24, 95.69, 95.55),
    "pubmed": (88.44, 88.29, 89.71, 88.67),
    "coauthorcs": (93.43, 93.47, 95.84, 95.42),
    "computers": (91.35, 91.43, 91.56, 91.94),
}
DIRECTED = ("texas", "wisconsin", "cornell", "chameleon", "squirrel")
SPACE = {
    "hidden": CategoricalDistribution((64, 128, 256)),
    "dropout": FloatDistribution(0, 0.7),
    "lr": FloatDistribution(10**-3.5, 10**-1.5, log=True),
    "weight_decay": FloatDistribution(1e-5, 10**-1.5, log=True),
    "depth": IntDistribution(2, 5),  # counts the head
    "order": IntDistribution(1, 3),
}
# A short search cannot afford to start at random.
STARTS = [
    dict(zip(SPACE, values, strict=True))
    for values in (
        (64, 0.5, 1e-2, 5e-4, 3, 2),
        (64, 0.5, 1e-2, 2e-5, 2, 2),
        (64, 0.5, 1e-2, 5e-3, 2, 3),
        (256, 0.2, 3e-3, 1e-5, 3, 1),
        (256, 0.15, 2.5e-2, 5e-5, 3, 1),
    )
]
SEARCH_SEED = 1000  # its split is none of the reported runs'
SEARCH_SHARE = 0.6  # of a time budget
PRUNE_AFTER_EPOCHS = 40


@functools.cache
def load_task(name: str, data_dir: str | None, device: str) -> tuple[datasets.Dataset, train.Task]:
    """As the authors have it: a node gathers from those it points at, scaled by out-degrees."""
    direction = "reversed" if name in DIRECTED else "symmetric"
    dataset = datasets.load(name, data_dir=data_dir, direction=direction)
    scale = sparse.diags(np.asarray(dataset.adjacency.sum(axis=0), np.float64).ravel() ** -0.5)
    dataset = dataclasses.replace(dataset, adjacency=(scale @ dataset.adjacency @ scale).tocsr())
    return dataset, train.Task.from_dataset(dataset, "none", device)


def best_trial(trials: Sequence[Record]) -> int:
    finished = [index for index, trial in enumerate(trials) if not trial["pruned"]]
    return max(finished, key=lambda index: trials[index]["val_accuracy"])


class Search:
    """A cell holds its `trials`, the `runs` of trial number `chosen`, and `searched`: how many
    trials there were when that one was last the best."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.table = arguments, Table("table1", arguments, render)
        self.budgeted = math.isfinite(arguments.minutes)
        self.keys = [(name, model) for name in arguments.datasets for model in arguments.models]

    def trials(self, name: str, model: str) -> list[Record]:
        return self.table.cell(name, model).setdefault("trials", [])

    def runs(self, name: str, model: str) -> list[Record]:
        """Those of the cell's best trial so far."""
        cell = self.table.cell(name, model)
        return cell["runs"] if cell.get("chosen") == best_trial(cell["trials"]) else []

    def step(self) -> bool:
        for key in self.keys:
            if not self.trials(*key):
                return self.add_trial(*key)
            if self.budgeted and "runs" not in self.table.cell(*key):
                return self.add_run(*key)
        to_search = [key for key in self.keys if len(self.trials(*key)) < self.arguments.trials]
        to_run = [key for key in self.keys if len(self.runs(*key)) < self.arguments.runs]
        settled = [key for key in to_run if key not in to_search]
        if not self.budgeted:
            queue = settled or to_search
            return bool(queue) and (self.add_run if settled else self.add_trial)(*queue[0])
        if to_search and (self.table.share_spent() < SEARCH_SHARE or not to_run):
            return self.add_trial(*min(to_search, key=lambda k: self.load(k, self.trials(*k))))
        if to_run:
            return self.add_run(*min(to_run, key=lambda k: self.load(k, self.runs(*k))))
        return False

    def load(self, key: tuple[str, str], jobs: Sequence[Record]) -> float:
        """The least loaded cell goes next: a data set four times as slow gets half the jobs."""
        firsts = [self.trials(key[0], model)[0]["seconds"] for model in self.arguments.models]
        return len(jobs) * math.sqrt(statistics.fmean(firsts))

    def train(
        self, name: str, model: str, params: Record, seed: int, title: str, watch: Progress | None
    ) -> Record:
        dataset, task = load_task(name, self.arguments.data_dir, self.arguments.device)
        activation, sharing = model.split("-")
        changes = {key: value for key, value in params.items() if key != "depth"}
        changes |= {"activation": activation, "share_filter": sharing == "sh", "norm": "none"}
        if self.arguments.epochs is not None:
            changes["epochs"] = self.arguments.epochs
        recipe = shallow(params["depth"] - 1, **changes)
        split = train.choose_split(dataset, "random", seed)

        def job(progress: Progress) -> train.Result:
            def report(epoch: int, val_accuracy: float) -> None:
                progress(epoch, val_accuracy)
                if watch is not None:
                    watch(epoch, val_accuracy)

            return train.run(recipe, task, split, seed, report)

        return self.table.job(f"{name} {model} {title}", recipe.epochs, job)

    def study(self, name: str, model: str) -> optuna.Study:
        """Rebuilt from the result file, which is the only state."""
        trials = self.trials(name, model)
        seed = zlib.crc32(cell_key(name, model, len(trials)).encode())
        if not self.budgeted:
            sampler, pruner = optuna.samplers.RandomSampler(seed), optuna.pruners.NopPruner()
            return optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=len(STARTS), seed=seed),
            pruner=optuna.pruners.MedianPruner(len(STARTS), PRUNE_AFTER_EPOCHS),
        )
        states = optuna.trial.TrialState
        for trial in trials:
            frozen = optuna.trial.create_trial(
                state=states.PRUNED if trial["pruned"] else states.COMPLETE,
                value=trial["val_accuracy"],
                params=trial["params"],
                distributions=SPACE,
                intermediate_values=dict(trial["curve"]),
            )
            study.add_trial(frozen)
        # What suits one model on this data set is the best guess for the others.
        others = [self.trials(name, other) for other in self.arguments.models]
        guesses = STARTS + [other[best_trial(other)]["params"] for other in others if other]
        tried = [trial["params"] for trial in trials]
        if untried := [params for params in guesses if params not in tried]:
            study.enqueue_trial(untried[0])
        return study

    def add_trial(self, name: str, model: str) -> bool:
        trials, trial = self.trials(name, model), self.study(name, model).ask(SPACE)
        curve, start = [], time.monotonic()

        def watch(epoch: int, val_accuracy: float) -> None:
            curve.append((epoch, val_accuracy))
            trial.report(val_accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        record = {"params": trial.params, "guided": self.budgeted, "pruned": False}
        try:
            title, hook = f"trial {len(trials) + 1}", watch if self.budgeted else None
            result = self.train(name, model, trial.params, SEARCH_SEED, title, hook)
            record |= {"val_accuracy": result["val_accuracy"], "seconds": result["seconds"]}
        except optuna.TrialPruned:
            seconds = time.monotonic() - start
            record |= {"val_accuracy": curve[-1][1], "seconds": seconds, "pruned": True}
        trials.append(record | {"curve": curve})
        if self.runs(name, model):
            self.table.cell(name, model)["searched"] = len(trials)
        return True

    def add_run(self, name: str, model: str) -> bool:
        trials, runs = self.trials(name, model), self.runs(name, model)
        chosen, seed = best_trial(trials), len(runs)
        run = self.train(name, model, trials[chosen]["params"], seed, f"run {seed + 1}", None)
        self.table.cell(name, model).update(chosen=chosen, searched=len(trials), runs=[*runs, run])
        return True


def render(data: Record) -> str:
    rows, extremes = [], []
    for name, figures in PAPER.items():
        row, extreme = [name], [name]
        for model, figure in zip(MODELS, figures, strict=True):
            cell = data["cells"].get(cell_key(name, model), {})
            runs = cell.get("runs")
            ours = f"{accuracy(runs)} ({cell['searched']}, {len(runs)})" if runs else "not run"
            row += [ours, f"{figure:.1f}"]
            scores = [100 * run["test_accuracy"] for run in runs or ()]
            extreme += [f"{min(scores):.1f} to {max(scores):.1f}" if runs else ours, row[-1]]
        rows.append(row)
        extremes.append(extreme)
    caption = (
        "Test accuracy in %, mean ± standard deviation, with (trials, runs). A configuration is "
        "chosen by validation accuracy on one random 60/20/20 split, and each run draws a new one."
    )
    if any(trial["guided"] for cell in data["cells"].values() for trial in cell.get("trials", ())):
        caption += (
            " Under a time budget the search is not the paper's random one: it tries five fixed "
            "configurations and the other models' best, goes on by TPE, and stops trials that fall "
            "below the median. Stopped trials are counted."
        )
    header = ["data set", *(title for model in MODELS for title in (model, "paper"))]
    ranges = markdown(header, extremes, "The worst and the best single split.", data)
    return f"{markdown(header, rows, caption, data)}\n\n{ranges}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("table1", __doc__, list(PAPER), MODELS, runs=10)
    parser.add_argument("--trials", type=int, default=50, help="per cell (default: 50)")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    search = Search(parser.parse_args(argv))
    return search.table.fill(search.step)


if __name__ == "__main__":
    raise SystemExit(main())
