"""Finds a bad destination before the work rather than after it."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .. import datasets


def output_path(text: str) -> Path:
    """The shell leaves the ~ of `--save=~/model.pt` alone."""
    return Path(text).expanduser()


def check_outputs(arguments: argparse.Namespace, *options: str) -> None:
    """Each of `options` must name a writable file that is neither an input nor another output."""
    taken = {"the graph": datasets.locate(arguments.graph, arguments.data_dir)}
    if arguments.nodes:
        taken["--nodes"] = Path(arguments.nodes).expanduser()
    if model := getattr(arguments, "model", None):
        taken["the model"] = model
    for option in options:
        if (path := getattr(arguments, option)) is None:
            continue
        target = path.resolve()
        for role, other in taken.items():
            both_exist = target.exists() and other.exists()
            if target == other.resolve() or (both_exist and target.samefile(other)):
                raise ValueError(
                    f"--{option}: expected a file of its own, got {path}, which is also {role}"
                )
        is_special = target.exists() and not target.is_file()
        if is_special or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            raise ValueError(f"--{option}: expected a file in a writable folder, got {path}")
        taken[f"--{option}"] = target
