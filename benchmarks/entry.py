"""What a workload hands to the harness, and the clock and comparison that all of them use."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Relative error in norm, for each of the output and the gradients.
TOLERANCE = {"float64": 1e-7, "float32": 5e-3, "bfloat16": 0.15, "float16": 0.05}
DTYPES = tuple(TOLERANCE)
TOLERANCE["tf32"] = TOLERANCE["float16"]  # both keep 11 bits of each operand


class WrongAnswerError(Exception):
    pass


class MissingError(Exception):
    """A library that is absent, or that cannot run on this device."""


@dataclass
class Entry:
    """One contender, set up for one cell."""

    step: Callable[[], Any]
    variant: str = ""
    before: Callable[[], Any] | None = None  # runs ahead of every step, off the clock
    answer: Callable[[Any], Sequence[Tensor]] | None = list  # None: nothing to compare
    error: float | None = None  # from a check that the workload has made itself
    repeats: int = 1  # how many units of work one step holds
    role: str = ""  # "context" for what is shown, but is neither ours nor a rival
    tf32: bool = False  # whether its float32 products round their operands to TF32


Builders = dict[str, Callable[[], Entry]]


def checked_error(got: Sequence[Tensor], expected: Sequence[Tensor], dtype: str) -> float:
    errors = []
    for index, (mine, theirs) in enumerate(zip(got, expected, strict=True)):
        if mine.shape != theirs.shape:
            raise WrongAnswerError(f"result {index} has shape {mine.shape}, not {theirs.shape}")
        errors.append(float((mine.to(theirs) - theirs).norm() / theirs.norm().clamp_min(1e-30)))
        if not errors[-1] <= TOLERANCE[dtype]:
            raise WrongAnswerError(f"result {index} is off by {errors[-1]:.2g}")
    return max(errors)


def seconds(step: Callable[[], Any], device: str, calls: int = 1) -> float:
    """The mean time of `calls` calls, with the device idle at both ends."""
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def trial(steps: dict[str, Callable[[], Any]], device: str) -> dict[str, float]:
    """Each step's best time in a few interleaved rounds. The steps must be warm."""
    best, start = dict.fromkeys(steps, float("inf")), time.perf_counter()
    for _ in range(7):
        best = {name: min(best[name], seconds(step, device)) for name, step in steps.items()}
        if time.perf_counter() - start > 0.2:
            break
    return best


def fastest(steps: dict[str, Callable[[], Any]], device: str) -> str:
    if len(steps) == 1:
        return next(iter(steps))
    times = trial(steps, device)
    return min(times, key=times.__getitem__)
