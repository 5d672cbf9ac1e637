"""`bifurdgl train`: learns to predict a class, several labels or a number for each node."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..train import processes
from . import train_options
from .device import parse_device
from .train_job import Job
from .train_summary import closing_lines


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("train", help="train a model for nodes", description=__doc__)
    train_options.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    with processes.joined(parse_device(arguments.device)) as device:
        job = Job(arguments, device)
        # torchrun sends SIGTERM when another process has ended, which must not spoil the report.
        with _on_terminate(signal.SIG_IGN):
            is_finished = _train(job)
            job.close_journal(is_finished)
            _report(job, is_finished)
        if is_finished and processes.rank() > 0:
            return 0  # or torchrun would stop the first process while it writes
    return 130 if job.interrupted else int(bool(job.errors or job.outputs.errors))


def _train(job: Job) -> bool:
    """Whether every run came to its end. A scheduler's SIGTERM acts as Ctrl-C does."""
    try:
        with _on_terminate(_interrupt_once):
            job.add_runs()
    except KeyboardInterrupt:
        job.interrupted = True
    except (ValueError, MemoryError, RuntimeError) as error:
        cause = str(error) or type(error).__name__
        if processes.count() > 1 and isinstance(error, RuntimeError):
            cause = f"cannot go on, which happens when another process has ended: {cause}"
        job.errors.append(f"seed {job.seed}: {cause}")
    else:
        return True
    return False


def _report(job: Job, is_finished: bool) -> None:
    if job.runs and processes.rank() == 0:
        summary = job.summary()
        for line in closing_lines(summary):
            job.say(line)
        if job.arguments.json:
            # JSON has no infinity, which is the error of a model that diverged from the start.
            print(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None)))
    messages = [f"error: {error}" for error in (*job.errors, *job.outputs.errors.values())]
    messages += ["interrupted"] * job.interrupted
    if job.journal.error:
        messages.append(f"the state for --resume is out of date: {job.journal.error}")
    elif job.journal.is_on_disk:
        messages.append(f"the same command with --resume goes on from {job.journal.path}")
    process = f", process {processes.rank()}" * (processes.count() > 1)
    for message in messages if processes.rank() == 0 or not is_finished else ():
        print(f"bifurdgl train{process}: {message}", file=sys.stderr, flush=True)


def _interrupt_once(*_: Any) -> None:
    """A scheduler and torchrun may each send one, and the second would cut the writing short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextlib.contextmanager
def _on_terminate(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
