"""Where depth pays and where it does not: each recipe beside its ablations.

Run number i takes a data set's own split i where it has ten, and else the i-th random one.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from bifurdgl import datasets, theory, train
from bifurdgl.train.recipe import relu_gcn
from bifurdgl.train.runs import Run

from .tables import Record, Table, accuracy, add_a_run, cell_key, make_parser, markdown

RECIPES = {"minesweeper": "relaxation", "tolokers": "normalised", "cora": "diffusion"}
# For each variant, its changes to the recipe, and the depths that it has on each data set.
DEEP = {"minesweeper": [64], "cora": [64]}
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, list[int]]]] = {
    "default": ({}, {"minesweeper": [4, 16, 64, 256], "tolokers": [6], "cora": [4, 64]}),
    "frozen": ({"frozen": True}, DEEP),
    "relu": ({"activation": "relu"}, DEEP),
    "no-field": ({"field": False}, {"minesweeper": [64]}),
    "symmetric": ({"norm": "both", "unit_radius": False}, {"minesweeper": [64]}),
    "held": ({}, {"minesweeper": [64]}),
    "gcn": ({"hidden": 32, "epochs": 300}, {"minesweeper": [4, 16, 64]}),
}
HELD_GAIN = 1.05
_HELD_EVERY = 3


@functools.cache
def load_task(name: str, data_dir: str | None, device: str) -> tuple[datasets.Dataset, train.Task]:
    dataset = datasets.load(name, data_dir=data_dir)
    scaling = train.RECIPES[RECIPES[name]]().scaling
    return dataset, train.Task.from_dataset(dataset, scaling, device)


def hold_near_threshold(run: Run) -> None:
    """Every few epochs, shrinks W as far as brings the gain back to about HELD_GAIN."""

    @torch.no_grad()
    def shrink(stack: Any, _: Any) -> None:
        if stack.training and run.epoch % _HELD_EVERY == 0:
            gain = max(theory.layer_gain(stack, run.task.graph), HELD_GAIN)
            stack.weight.mul_((HELD_GAIN - stack.keep) / (gain - stack.keep))

    run.model.stack.register_forward_pre_hook(shrink)


def run_once(
    table: Table, arguments: argparse.Namespace, name: str, variant: str, layers: int, seed: int
) -> Record:
    dataset, task = load_task(name, arguments.data_dir, arguments.device)
    split = train.choose_split(dataset, "random" if name == "cora" else "file", seed)
    changes = VARIANTS[variant][0] | {"layers": layers}
    changes |= {} if arguments.epochs is None else {"epochs": arguments.epochs}
    make = relu_gcn if variant == "gcn" else train.RECIPES[RECIPES[name]]
    run = Run(train.recipe_for(make, task, split, **changes), task, split, seed)
    if variant == "held":
        hold_near_threshold(run)

    def gain() -> float | None:
        has_gain = run.recipe.activation != "relu" and run.recipe.feature_norm is None
        return theory.layer_gain(run.model.stack, task.graph) if has_gain else None

    first_gain, title = gain(), f"{name} {variant} {layers} layers run {seed + 1}"
    return table.job(title, run.recipe.epochs, run.finish) | {"gains": [first_gain, gain()]}


def render(data: Record) -> str:
    rows = []
    for key, cell in data["cells"].items():
        if runs := cell["runs"]:
            gains = zip(*[run["gains"] for run in runs], strict=True)
            shown = [f"{statistics.fmean(each):.2f}" for each in gains if None not in each]
            scores = [accuracy(runs, score, 2) for score in ("val_score", "test_score")]
            rows.append([*key.split("/"), str(len(runs)), *scores, " to ".join(shown)])
    header = ["data set", "variant", "layers", "runs", "validation", "test", "gain"]
    caption = "AUC or accuracy in %, and the gain of a layer before and after training."
    return markdown(header, rows, caption, data)


def plot(data: Record, path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = {"default": "Relaxation, sine", "relu": "Relaxation, ReLU"}
    lines |= {"frozen": "Relaxation, stack frozen", "gcn": "Plain ReLU GCN"}
    for (variant, label), style in zip(lines.items(), ("o-", "x", "s", "^--"), strict=True):
        points = {
            layers: statistics.fmean(100 * run["test_score"] for run in runs)
            for layers in VARIANTS[variant][1]["minesweeper"]
            if (runs := data["cells"].get(cell_key("minesweeper", variant, layers), {}).get("runs"))
        }
        axes.plot(list(points), list(points.values()), style, label=label)
        for point in points.items() if variant != "relu" else ():
            where = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
            axes.annotate(f"{point[1]:.1f}", point, **where)
    depths = VARIANTS["default"][1]["minesweeper"]
    axes.set(xscale="log", xlabel="Layers", ylabel="Test AUC on minesweeper, %", ylim=(48, 106))
    axes.set_xticks(depths, map(str, depths))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.42))
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("ablations", __doc__, list(RECIPES), list(VARIANTS), runs=10)
    parser.add_argument("--layers", type=int, nargs="+", help="run only these of the depths")
    arguments = parser.parse_args(argv)
    table = Table("ablations", arguments, render)
    cells = {
        (name, variant, layers): table.cell(name, variant, layers).setdefault("runs", [])
        for name in arguments.datasets
        for variant in arguments.models
        for layers in VARIANTS[variant][1].get(name, [])
        if layers in (arguments.layers or [layers])
    }
    run = functools.partial(run_once, table, arguments)
    status = table.fill(functools.partial(add_a_run, cells, arguments.runs, run))
    plot(table.data, arguments.out.with_suffix(".png"))
    return status


if __name__ == "__main__":
    raise SystemExit(main())
