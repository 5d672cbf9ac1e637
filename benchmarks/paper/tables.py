"""What the accuracy tables share: options, a resumable result file, and timed jobs."""

from __future__ import annotations

import argparse
import json
import math
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import bifurdgl
from bifurdgl.train import Result
from bifurdgl.train.files import atomic_path
from bifurdgl.train.loop import Progress
from bifurdgl.train.progress import progress_bar

VERSION = 1
Record = dict[str, Any]


class OutOfTime(Exception):
    pass


def make_parser(
    name: str, description: str | None, datasets: Sequence[str], models: Sequence[str], runs: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.paper.{name}", description=description)
    add = parser.add_argument
    add("--data-dir", help="where NAME.npz lies (default: $BIFURDGL_DATA, else ./data)")
    add("--datasets", nargs="+", choices=datasets, default=list(datasets))
    add("--models", nargs="+", choices=models, default=list(models))
    add("--runs", type=int, default=runs, help=f"splits per cell (default: {runs})")
    add("--minutes", type=float, default=math.inf, help="time budget; 0 only rewrites the table")
    add("--epochs", type=int, help="cut every run short, for a quick check")
    add("--device", default="cpu")
    add(
        "--out",
        type=Path,
        default=Path(f"results/{name}.json"),
        help="resumed if it exists; the Markdown table goes beside it (default: %(default)s)",
    )
    return parser


class Table:
    """Results that are saved, with their Markdown, after every job. A job cut short is dropped."""

    def __init__(
        self, name: str, arguments: argparse.Namespace, render: Callable[[Record], str]
    ) -> None:
        self._path, self._render = arguments.out, render
        self._start, self._budget = time.monotonic(), 60 * arguments.minutes
        identity = {"format": f"bifurdgl.{name}", "version": VERSION, "epochs": arguments.epochs}
        self.data: Record = {**identity, "cells": {}}
        if self._path.suffix != ".json":
            raise SystemExit(f"--out: expected a .json file, got {self._path}")
        if self._path.exists():
            self.data = json.loads(self._path.read_text())
            found = {key: self.data.get(key) for key in identity}
            if found != identity:
                raise SystemExit(f"{self._path}: expected {identity}, got {found}; change --out")
        if self._budget:
            self.data["environment"] = {
                "bifurdgl": bifurdgl.__version__,
                "torch": torch.__version__,
                "machine": platform.machine(),
                "device": arguments.device,
                "threads": torch.get_num_threads(),
            }
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def cell(self, *key: object) -> Record:
        return self.data["cells"].setdefault(cell_key(*key), {})

    def share_spent(self) -> float:
        return (time.monotonic() - self._start) / self._budget if self._budget else 1.0

    def job(self, title: str, epochs: int, train: Callable[[Progress], Result]) -> Record:
        def report(epoch: int, val_accuracy: float) -> None:
            show(epoch, val_accuracy)
            if self.share_spent() >= 1:
                raise OutOfTime

        if self.share_spent() >= 1:
            raise OutOfTime
        with progress_bar(title, epochs) as show:
            result = train(report)
        if result.ending == "interrupted":
            raise KeyboardInterrupt
        minutes = (time.monotonic() - self._start) / 60
        print(
            f"[{minutes:.1f} min] {title}: validation {result.val_score:.1%}, "
            f"{result.epochs} epochs, {result.seconds:.1f} s",
            flush=True,
        )
        fields = (
            "val_accuracy",
            "test_accuracy",
            "val_score",
            "test_score",
            "epochs",
            "seconds",
            "ending",
        )
        return {field: getattr(result, field) for field in fields}

    def save(self) -> None:
        texts = {".json": json.dumps(self.data, indent=1), ".md": self._render(self.data)}
        for suffix, text in texts.items():
            with atomic_path(self._path.with_suffix(suffix)) as scratch:
                scratch.write_text(text + "\n", encoding="utf-8")

    def fill(self, step: Callable[[], bool]) -> int:
        """Calls `step` until it has no more to do, time is up or the user interrupts."""
        status = 0
        try:
            while step():
                self.save()
        except OutOfTime:
            print("The time is used up; run it again to continue.")
        except KeyboardInterrupt:
            status = 130
        self.save()
        print(f"\n{self._render(self.data)}\n\nWritten to {self._path} and its .md")
        return status


def add_a_run(
    cells: dict[Any, list[Record]],
    runs: int,
    run: Callable[..., Record],
    load: Callable[[list[Record]], float] = len,
) -> bool:
    """Adds `run(*key, seed)` to the cell with the least load, unless every cell has `runs`."""
    unfinished = [key for key, done in cells.items() if len(done) < runs]
    if unfinished:
        key = min(unfinished, key=lambda key: load(cells[key]))
        cells[key].append(run(*key, len(cells[key])))
    return bool(unfinished)


def cell_key(*parts: object) -> str:
    return "/".join(map(str, parts))


def accuracy(runs: Sequence[Record], key: str = "test_accuracy", digits: int = 1) -> str:
    values = [100 * run[key] for run in runs]
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def markdown(
    header: Sequence[str], rows: Sequence[Sequence[str]], caption: str, data: Record
) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    cut = f" Every run was cut at {data['epochs']} epochs." if data["epochs"] is not None else ""
    return "\n".join([*lines, "", caption + cut])
