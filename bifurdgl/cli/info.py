"""`bifurdgl info`: versions, the instruction set in use and the CUDA status."""

from __future__ import annotations

import argparse
import json
import platform
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..runtime import native


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("info", help="print versions and what the kernels run on")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    facts = {
        "bifurdgl": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **{package: _version(package) for package in ("dgl", "numpy", "scipy")},
        "instruction_set": native.instruction_set,
        "instruction_sets": list(native.CPU_BACKENDS),
        "threads": torch.get_num_threads(),
        "cuda_kernels": native.HAS_CUDA,
        "cuda": _cuda_status(),
    }
    if arguments.json:
        print(json.dumps(facts))
        return 0
    del facts["cuda_kernels"]
    for name, value in facts.items():
        text = ", ".join(value) if isinstance(value, list) else value or "not installed"
        print(f"{name.replace('_', ' '):<18}{text}")
    return 0


def _version(package: str) -> str | None:
    """From its metadata, since importing DGL is slow and may fail."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cuda_status() -> str:
    if not native.HAS_CUDA:
        return "kernels not built; put nvcc on PATH and install again"
    if torch.version.cuda is None:
        return "kernels built, but this torch is CPU-only"
    if not torch.cuda.is_available():
        return "kernels built, but no GPU is visible"
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return f"kernels built; {', '.join(names)}"
