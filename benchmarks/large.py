"""Times and weighs `bifurdgl train` on generated minesweeper boards of up to millions of cells."""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from bifurdgl import datasets
from bifurdgl.train import memory

Record = dict[str, Any]
_ON_PARTS = "--recipe=relaxation --batch-nodes=10000"
# Recipe, layers, width, and the share of --nodes.
_WHOLE_STEPS = [
    ("relaxation", 64, 32, 0.02),
    ("relaxation", 64, 32, 0.2),
    ("diffusion", 32, 64, 0.02),
    ("diffusion", 32, 64, 0.1),
    ("normalised", 16, 32, 0.1),
    ("shallow", 2, 64, 0.2),
]


def _write(path: Path, side: int) -> None:
    board = datasets.minesweeper(side, side)
    edges = np.column_stack(sparse.triu(board.adjacency, 1).nonzero())
    features: Any = board.features
    np.savez(path, edges=edges, node_features=features.toarray(), node_labels=board.labels)


def write_board(folder: str, nodes: float) -> Path:
    side = round(math.sqrt(nodes))
    if not (path := Path(folder, f"board{side}.npz")).exists():
        # A child starts with its parent's peak of memory, so this process must stay small.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write, path, side).result()
    return path


def train(board: Path, options: str, processes: int = 1, threads: int | None = None) -> Record:
    """The command's JSON with its run's fields, and the most memory that its process held."""
    launcher = f"-m torch.distributed.run --nproc-per-node={processes} --master-addr=127.0.0.1"
    command = [sys.executable, *launcher.split() * (processes > 1), "-m", "bifurdgl", "train"]
    command += [str(board), "--json", "--quiet", "--no-baselines", *options.split()]
    settings = {} if threads is None else {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings) as process:
        assert process.stdout is not None
        printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    summary = json.loads(printed)
    return summary | summary["runs"][0] | {"peak": 1024 * usage.ru_maxrss}


def scaling(folder: str, nodes: int) -> Iterator[str]:
    yield "| Nodes | Epoch, s | µs for each node | With set-up and validation, s | Peak GB | AUC |"
    yield "|--:|--:|--:|--:|--:|--:|"
    for share in (0.1, 0.3, 1):
        run = train(write_board(folder, share * nodes), f"{_ON_PARTS} --epochs=1")
        yield (
            f"| {run['nodes']:,} | {run['epoch_seconds']:.1f} | "
            f"{1e6 * run['epoch_seconds'] / run['nodes']:.1f} | {run['seconds']:.0f} | "
            f"{run['peak'] / 1e9:.2f} | {100 * run['test_score']:.2f} |"
        )


def sharing(folder: str, nodes: int) -> Iterator[str]:
    yield "| Processes | Epoch, s | With set-up and validation, s |"
    yield "|--:|--:|--:|"
    for processes in (1, 2, 1, 2):
        board = write_board(folder, 0.04 * nodes)
        run = train(board, f"{_ON_PARTS} --epochs=4", processes, threads=1)
        yield f"| {processes} | {run['epoch_seconds']:.2f} | {run['seconds']:.1f} |"


def formula(folder: str, nodes: int) -> Iterator[str]:
    yield "| Recipe | Layers | Width | Nodes | Formula, GB | Measured, GB |"
    yield "|---|--:|--:|--:|--:|--:|"
    idle = train(write_board(folder, 100), "--recipe=shallow --epochs=1")["peak"]
    for recipe, layers, width, share in _WHOLE_STEPS:
        options = f"--recipe={recipe} --layers={layers} --hidden={width} --epochs=2 --batch-nodes=0"
        run = train(write_board(folder, share * nodes), options)
        sizes = run["nodes"], run["edges"], 10 * run["nodes"]
        yield (
            f"| {recipe} | {layers} | {width} | {run['nodes']:,} | "
            f"{memory.training_bytes(*sizes, layers, width) / 1e9:.2f} | "
            f"{(run['peak'] - idle) / 1e9:.2f} |"
        )


TABLES = {table.__name__: table for table in (scaling, sharing, formula)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--nodes", type=int, default=5_000_000, help="of the largest board")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.tables:
            print()
            for line in TABLES[name](folder, arguments.nodes):
                print(line, flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
