"""`bifurdgl info`: versions, the instruction set in use, the CUDA status, and a check."""

from __future__ import annotations

import argparse
import json
import math
import platform
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..runtime import native
from .self_check import Outcome, check_kernels


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("info", help="print versions and what the kernels run on")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--check", action="store_true", help="compare the kernels with the reference on each device"
    )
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
    outcomes = (
        [o for device in _devices() for o in check_kernels(device)] if arguments.check else []
    )
    if arguments.json:
        checks = [_as_json(outcome) for outcome in outcomes]
        print(json.dumps(facts | {"check": checks} if arguments.check else facts))
    else:
        del facts["cuda_kernels"]
        for name, value in facts.items():
            text = ", ".join(value) if isinstance(value, list) else value or "not installed"
            print(f"{name.replace('_', ' '):<18}{text}")
        for device, dtype, error, passed in outcomes:
            verdict = "passed" if passed else "FAILED"
            print(f"{f'{device} {dtype}':<18}{verdict}, with a relative error of {error:.1e}")
    return int(not all(outcome.passed for outcome in outcomes))


def _as_json(outcome: Outcome) -> dict[str, Any]:
    return outcome._asdict() | ({} if math.isfinite(outcome.error) else {"error": None})


def _devices() -> list[torch.device]:
    gpus = torch.cuda.device_count() if native.HAS_CUDA else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def _version(package: str) -> str | None:
    """From its metadata, since importing DGL is slow and may fail."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cuda_status() -> str:
    if not native.HAS_CUDA:
        return "kernels not built; put nvcc on PATH and install again"
    # Code built with any release of a major version runs on that version's first driver.
    built, supported = native.extension.cuda_versions()
    if 0 < supported // 1000 < built // 1000:
        return (
            f"kernels built with CUDA {_release(built)}, but the driver supports only "
            f"{_release(supported)}; update the driver, or install again with an older nvcc"
        )
    if torch.version.cuda is None:
        return "kernels built, but this torch is CPU-only"
    if not torch.cuda.is_available():
        return "kernels built, but no GPU is visible"
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return f"kernels built; {', '.join(names)}"


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
