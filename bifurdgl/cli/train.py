"""`bifurdgl train`: node classification on a graph file."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import statistics
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from .. import activations, datasets, train
from ..checks import check_int
from ..nn.polygnn import INPUT_LAYERS
from ..train.progress import progress_bar
from ..train.splits import SPLITS
from ..train.task import SCALINGS
from .device import parse_device
from .outputs import check_outputs, output_path

_SWITCH = {"action": argparse.BooleanOptionalAction}
# Each is a field of Recipe, and defaults to the recipe's own value.
_RECIPE_OPTIONS: dict[str, dict[str, Any]] = {
    "layers": {"type": int, "help": "graph layers (default: 64, or 2 when shallow)"},
    "hidden": {"type": int, "help": "width (default: 64)"},
    "order": {"type": int, "help": "degree of the filter P(A)"},
    "activation": {"choices": activations.NAMES, "help": "default: sin"},
    "delta": {"type": float, "help": "each layer starts with a gain of sqrt(1 + delta)"},
    "init": {"choices": ("identity", "orthogonal", "ginibre"), "help": "how weights are drawn"},
    "input_layer": {"choices": INPUT_LAYERS, "help": "what takes the raw features"},
    "share_filter": {**_SWITCH, "help": "one filter for all layers"},
    "skip": {"type": float, "help": "share of the stack's input added to its output"},
    "scaling": {"choices": SCALINGS, "help": "how the features are scaled"},
    "dropout": {"type": float, "help": "after each graph layer"},
    "input_dropout": {"type": float, "help": "on the features"},
    "head_dropout": {"type": float, "help": "before the head"},
    "lr": {"type": float, "help": "learning rate of the first layer and the head"},
    "stack_lr": {"type": float, "help": "learning rate of the stack's weights"},
    "filter_lr": {"type": float, "help": "learning rate of the filters"},
    "weight_decay": {"type": float, "help": "on the first layer and the head"},
    "consistency": {"type": float, "help": "weight of the loss that needs no labels"},
    "averaging": {"type": float, "help": "decay of the weights' moving average; 0 for none"},
    "epochs": {"type": int, "help": "most epochs of a run"},
    "patience": {"type": int, "help": "epochs without a better validation result (default: 100)"},
}
_RUN_FIELDS = ("test_accuracy", "val_accuracy", "best_epoch", "epochs", "seconds", "ending")
_OUTPUTS = ("save", "predictions")
_COLUMN_OPTIONS = ("source_column", "target_column", "weight_column", "id_column", "features")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("train", help="train a node classifier", description=__doc__)
    add = parser.add_argument
    add("graph", help=datasets.SOURCE_HELP)
    add("--split", choices=SPLITS, default="random", help="60/20/20 (default), or the file's own")
    add("--seed", type=int, default=0, help="of the first run's split and weights (default: 0)")
    add("--runs", type=int, default=1, help="repeat with this many consecutive seeds")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add(
        "--save",
        type=output_path,
        metavar="FILE",
        help="write the model with the best validation result",
    )
    add(
        "--predictions",
        type=output_path,
        metavar="FILE",
        help="write its prediction per node, as CSV",
    )
    add("--json", action="store_true", help="print one JSON object")
    add("--quiet", action="store_true", help="show no progress")
    group = parser.add_argument_group("model and optimiser; defaults come from the recipe")
    group.add_argument(
        "--recipe",
        choices=train.RECIPES,
        default="diffusion",
        help="ours (default), the paper's deep network, or its shallow classifier",
    )
    for name, options in _RECIPE_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", **options)
    datasets.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _RECIPE_OPTIONS}
    given = {name: value for name, value in given.items() if value is not None}
    make_recipe = train.RECIPES[arguments.recipe]
    scaling = make_recipe(**given).scaling  # also refuses bad options before the graph is read
    first_seed = check_int("--seed", arguments.seed)
    seeds = range(first_seed, first_seed + check_int("--runs", arguments.runs, 1))
    if seeds.stop > 2**63:
        raise ValueError(f"--seed plus --runs must be at most 2^63, got {seeds.stop}")
    device = parse_device(arguments.device)
    check_outputs(arguments, *_OUTPUTS)
    dataset = datasets.load_from_arguments(arguments.graph, arguments)
    report = sys.stderr if arguments.json else sys.stdout
    print(dataset.statement, file=report, flush=True)
    task = train.Task.from_dataset(dataset, scaling, device)
    if dataset.features is None:
        print(f"made {task.features.shape[1]} features from the graph's structure", file=report)
    first_split = train.choose_split(dataset, arguments.split, first_seed)
    recipe = train.recipe_for(make_recipe, task, first_split, **given)

    runs: list[dict[str, Any]] = []
    outputs, errors, stopped = _Outputs(arguments, dataset, task, recipe), [], False
    with _terminate_as_interrupt():
        try:
            for seed in seeds:
                split = train.choose_split(dataset, arguments.split, seed)
                with progress_bar(f"seed {seed}", recipe.epochs, arguments.quiet) as progress:
                    result = train.run(recipe, task, split, seed, progress)
                record = {"seed": seed, **{name: getattr(result, name) for name in _RUN_FIELDS}}
                runs.append(record)
                outputs.offer(result, record)
                print(_describe(record), file=report, flush=True)
                if result.ending == "diverged":
                    errors.append(
                        f"seed {seed} diverged; try a lower --lr, --stack-lr or --filter-lr"
                    )
                if stopped := result.ending == "interrupted":
                    break
        except (KeyboardInterrupt, ValueError, MemoryError, RuntimeError) as error:
            if not runs:
                raise
            if not (stopped := isinstance(error, KeyboardInterrupt)):
                errors.append(f"seed {seed}: {str(error) or type(error).__name__}")

    # A run cut short would drag the mean down, so it counts only if it is the only one.
    finished = [record for record in runs if record["ending"] != "interrupted"]
    tests = [record["test_accuracy"] for record in finished or runs]
    summary = {
        "dataset": dataset.name,
        "nodes": dataset.num_nodes,
        "edges": dataset.num_edges,
        "split": arguments.split,
        "test_accuracy": statistics.fmean(tests),
        "test_accuracy_std": statistics.stdev(tests) if len(tests) > 1 else None,
        "val_accuracy": statistics.fmean(record["val_accuracy"] for record in finished or runs),
        "interrupted": stopped,
        "runs": runs,
        "recipe": asdict(recipe),
    }
    if arguments.json:
        print(json.dumps(summary))
    elif len(tests) > 1:
        mean, spread = summary["test_accuracy"], summary["test_accuracy_std"]
        print(f"test accuracy {mean:.1%} +- {spread:.1%} over {len(tests)} runs")
    errors += outputs.errors.values()
    for message in errors:
        print(f"bifurdgl train: error: {message}", file=sys.stderr)
    return 130 if stopped else int(bool(errors))


@dataclass
class _Outputs:
    """Writes the files of the best run so far. One that cannot be written spares the other."""

    arguments: argparse.Namespace
    dataset: datasets.Dataset
    task: train.Task
    recipe: train.Recipe
    errors: dict[str, str] = field(default_factory=dict)
    _best: tuple[bool, float] = (False, -1.0)
    _written: set[str] = field(default_factory=set)

    def offer(self, result: train.Result, record: dict[str, Any]) -> None:
        diverged, untrained = result.ending == "diverged", result.best_epoch == 0
        failed = diverged or (untrained and self.recipe.epochs > 0)
        if (rank := (not failed, result.val_accuracy)) <= self._best:
            return
        self._best = rank
        for option in _OUTPUTS:
            if (path := getattr(self.arguments, option)) is None:
                continue
            is_older = path.exists() and option not in self._written
            if failed and (is_older or (diverged and untrained)):
                cause = "diverged" if diverged else "never beat the untrained model"
                self.errors[option] = f"--{option}: {path} was left alone, as training {cause}"
                continue
            self.errors[option] = f"--{option}: writing {path} was cut short"
            try:
                self._write(option, result, record)
            except OSError as error:
                self.errors[option] = f"--{option}: cannot write {path}: {error.strerror}"
            else:
                del self.errors[option]
                self._written.add(option)

    def _write(self, option: str, result: train.Result, record: dict[str, Any]) -> None:
        given, dataset = vars(self.arguments), self.dataset
        if option == "predictions":
            return train.write_predictions(given[option], dataset, result.split, result.logits)
        assert dataset.class_names is not None
        reader = {name: given[name] for name in ("direction", "loops", "weights")}
        reader |= {name: given[name] for name in _COLUMN_OPTIONS if given[name] is not None}
        settings = {"split": given["split"], "recipe": asdict(self.recipe)}
        train.Checkpoint(
            model=result.model,
            model_arguments=self.recipe.model_arguments(self.task),
            scaling=self.task.scaling,
            class_names=dataset.class_names.tolist(),
            reader=reader,
            run={**record, **settings, "structural_features": dataset.features is None},
        ).save(given[option])


def _describe(record: dict[str, Any]) -> str:
    remarks = {"interrupted": ", interrupted", "diverged": ", diverged"}
    return (
        "seed {seed}: test accuracy {test_accuracy:.1%}, validation {val_accuracy:.1%} "
        "at epoch {best_epoch} of {epochs}, {seconds:.1f} s"
    ).format(**record) + remarks.get(record["ending"], "")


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
