"""Solves a generated minesweeper board at several depths: `python -m bifurdgl.train.demo`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..checks import check_int
from ..datasets import minesweeper
from . import board_picture
from .general_recipes import relaxation
from .metrics import auc
from .progress import progress_bar
from .recipe import relu_gcn
from .runs import run
from .splits import choose_split
from .task import Task

SIDE = 90
EPOCHS = 300
DEPTHS = (4, 16, 64)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bifurdgl.train.demo", description=__doc__)
    add = parser.add_argument
    add("--side", type=int, default=SIDE, help="cells along the board (default: %(default)s)")
    add("--epochs", type=int, default=EPOCHS, help="default: %(default)s")
    add("--layers", type=int, nargs="+", default=DEPTHS, help="default: %(default)s")
    add("--seed", type=int, default=0, help="of the board, the split and the weights")
    add("--picture", type=Path, default=Path("results/minesweeper.png"), help="a PNG file")
    arguments = parser.parse_args(argv)
    side, epochs, seed = arguments.side, arguments.epochs, arguments.seed
    try:
        recipes = [relaxation(layers, epochs=epochs) for layers in sorted(arguments.layers)]
        board = minesweeper(check_int("--side", side, 8), side, seed=check_int("--seed", seed))
        arguments.picture.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    deepest = recipes[-1]
    plain = relu_gcn(deepest.layers, hidden=deepest.hidden, epochs=epochs)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    task = Task.from_dataset(board, deepest.scaling, device, "auc")
    split = choose_split(board, "file", seed)
    print(f"Minesweeper on {side} x {side} cells. Half of them show how many neighbours are mines.")
    print(
        "A network learns from half of the cells, and is tested on a quarter. Guessing scores 50%."
    )
    print(f"\n{f'Network, on {device}':<24}layers  test AUC  epochs  seconds", flush=True)
    run(relaxation(2, epochs=1), task, split, seed)  # Torch's one-off set-up is no network's time.
    results = []
    for recipe in (*recipes, plain):
        name = "ReLU GCN" if recipe is plain else f"{recipe.activation} relaxation"
        with progress_bar(f"{name}, {recipe.layers} layers", epochs) as progress:
            results.append(result := run(recipe, task, split, seed, progress))
        print(
            f"{name:<24}{recipe.layers:>6}{result.test_score:>10.1%}{result.epochs:>8}"
            f"{result.seconds:>9.1f}",
            flush=True,
        )
        if result.ending == "interrupted":
            return 130

    with torch.no_grad():
        logits = results[-2].model(task.graph, task.features, all_layers=True).cpu()
    labels = task.labels.cpu()
    frames = [
        board_picture.Frame(
            f"layer {layer}",
            f"AUC {auc(logits[layer - 1, split.test], labels[split.test]):.1%}",
            logits[layer - 1].softmax(1)[:, 1].reshape(side, side).numpy(),
        )
        for layer in np.unique(np.geomspace(1, deepest.layers, 4).round().astype(int))
    ]
    frames.append(board_picture.Frame("the mines", "", labels.reshape(side, side).numpy()))
    print(f"\nWhere the {deepest.layers}-layer network sees mines, in a corner of the board:\n")
    print(board_picture.as_text(frames))
    board_picture.save(frames, arguments.picture)
    print(f"\nThe whole board is in {arguments.picture}.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
