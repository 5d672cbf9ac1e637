"""Checks and times bifurdgl against its rivals, and writes JSON, a table and a plot."""

import argparse
import contextlib
import itertools
import json
import os
import platform
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import bifurdgl
from bifurdgl.runtime import native

from . import graphs, report
from .entry import DTYPES
from .measure import CONTENDERS
from .suites import SUITES, Cell
from .worker import Worker, environment

_AXES = ("graph", "width", "order", "layers", "mode", "dtype", "threads", "isa", "dropout")
_RAM = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 to below 1, got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--suite", choices=SUITES, help="default: headline, or gpu on CUDA", **many)
    add("--data", type=Path, help="folder of NAME.npz graphs (default: $BIFURDGL_DATA, or ./data)")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--out", type=Path, default=Path("results"), help="folder to write to (default: results)")
    add("--filter", default="", metavar="REGEX", help="run only the cells whose names match")
    add("--list", action="store_true", help="print the cells' names and stop")
    add("--contenders", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS), **many)
    add("--budget", type=float, metavar="SECONDS", help="of timed runs in each cell")
    add("--memory-cap", type=float, default=0.75 * _RAM / 1e9, metavar="GB", help="for CPU cells")
    add("--trim-heap", dest="keep_heap", action="store_false", help="use malloc's defaults")
    add = parser.add_argument_group("values that replace each cell's own").add_argument
    add("--graph", help=f"a graph file, {graphs.GENERATED}", **many)
    add("--widths", dest="width", type=_positive, **many)
    add("--orders", dest="order", type=_positive, **many)
    add("--layers", type=_positive, **many)
    add("--mode", choices=("train", "infer"), **many)
    add("--dtype", choices=DTYPES, **many)
    add("--threads", type=_positive, **many)
    add("--isa", choices=native.CPU_BACKENDS, **many)
    add("--dropout", type=_rate, **many)
    return parser


def select(arguments: argparse.Namespace) -> list[tuple[str, Cell]]:
    """Each suite's cells under the options, ordered so that few processes have to start."""
    data = arguments.data or Path(os.environ.get("BIFURDGL_DATA", "data"))
    if arguments.data and not data.is_dir():
        raise ValueError(f"--data must be a folder, got {data}")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {arguments.device!r}")
    if arguments.device != "cpu" and not (arguments.list or torch.cuda.is_available()):
        raise ValueError(f"--device {arguments.device}: torch sees no CUDA device")
    axes = {axis: values for axis in _AXES if (values := getattr(arguments, axis))}
    if arguments.graph:
        axes["graph"] = [graphs.resolve(source, data, source) for source in arguments.graph]
        for source in axes["graph"]:
            graphs.size(source)  # a bad file is refused before anything runs
    fixed: dict[str, Any] = {"device": arguments.device}
    if arguments.contenders:
        fixed["contenders"] = tuple(arguments.contenders)
    if arguments.budget is not None:
        fixed["budget"] = arguments.budget
    chosen: dict[tuple[str, str], Cell] = {}
    for suite in arguments.suite or ["headline" if arguments.device == "cpu" else "gpu"]:
        for cell, *values in itertools.product(SUITES[suite](data), *axes.values()):
            cell = replace(cell, **dict(zip(axes, values, strict=True)), **fixed)
            if re.search(arguments.filter, cell.name):
                chosen.setdefault((suite, cell.name), cell)
    if not chosen:
        raise ValueError(f"--filter must match a name from --list, got {arguments.filter!r}")
    cells = [(suite, cell) for (suite, _), cell in chosen.items()]
    return sorted(cells, key=lambda pair: sorted(environment(pair[1]).items()))


def _machine(arguments: argparse.Namespace) -> dict[str, Any]:
    about: dict[str, Any] = {"processor": platform.processor() or platform.machine()}
    with contextlib.suppress(OSError, IndexError):
        about["processor"] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[
            0
        ]
    about |= {"threads": torch.get_num_threads(), "instruction set": native.instruction_set}
    about |= {
        "memory": f"{_RAM / 1e9:.0f} GB",
        "heap": "kept" if arguments.keep_heap else "default",
    }
    if arguments.device != "cpu":
        about |= {"GPU": torch.cuda.get_device_name(arguments.device), "CUDA": torch.version.cuda}
    about |= {"Python": platform.python_version(), "bifurdgl": bifurdgl.__version__}
    for package in ("torch", "dgl", "torch_geometric", "numpy", "scipy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            about[package] = metadata.version(package)
    tuning = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OPENBLAS_CORETYPE", "GLIBC_TUNABLES")
    return about | {name: os.environ[name] for name in tuning if name in os.environ}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if an answer was wrong, or if a cell or one of our contenders did not finish."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        cells = select(arguments)
        if arguments.list:
            print("\n".join(f"{suite}: {cell.name}" for suite, cell in cells))
            return 0
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError, re.error) as error:
        parser.error(str(error))
    path = arguments.out / f"{'-'.join(dict.fromkeys(suite for suite, _ in cells))}.json"
    results: dict[str, Any] = {"format": report.FORMAT, "version": report.VERSION}
    results |= {"date": time.strftime("%Y-%m-%d"), "machine": _machine(arguments), "cells": []}
    # CUDA maps more address space than any cap would allow.
    cap = int(arguments.memory_cap * 1e9) if arguments.device == "cpu" else None
    try:
        with contextlib.closing(Worker(cap, arguments.keep_heap)) as worker:
            for count, (suite, cell) in enumerate(cells, 1):
                start = time.perf_counter()
                settings = asdict(cell) | {"graph": Path(cell.graph).name}
                record = {"suite": suite, "name": cell.name, "cell": settings, **worker.run(cell)}
                results["cells"].append(record)
                path.with_suffix(".tmp").write_text(json.dumps(results, indent=1))
                path.with_suffix(".tmp").replace(path)
                took = f"[{count}/{len(cells)}, {time.perf_counter() - start:.0f} s]"
                print(took, report.summary(record), file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print("Interrupted; the finished cells are kept.", file=sys.stderr)
    if results["cells"]:
        print(report.write(results, path))
        print(f"Results are in {path}, with a table and a plot beside it.", file=sys.stderr)
    return int(
        len(results["cells"]) < len(cells) or not all(map(report.is_sound, results["cells"]))
    )


if __name__ == "__main__":
    raise SystemExit(main())
