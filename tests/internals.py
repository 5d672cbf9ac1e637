"""What tests observe behind the public interface, to show that they reached the path they name."""

import contextlib
import ctypes
import os
import sys
from unittest import mock

import pytest

from bifurdgl.runtime import native

INSTRUCTION_SETS = list(native.CPU_BACKENDS)
_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft


def was_renumbered(adjacency):
    """Whether a deep stack has given this prepared graph a numbering other than the caller's."""
    numbering = adjacency.entries(adjacency.device).pattern.numbering
    return numbering is not None and bool((numbering.row_ids.diff() != 1).any())


@contextlib.contextmanager
def native_calls():
    """Yields a list that gains the name of each kernel call."""
    names, entry = [], native.entry

    def watched(name, device):
        run = entry(name, device)

        def call(planned, fields):
            names.append(name)
            if not hasattr(run, "func"):
                return run(planned, fields)
            # A profiler is told of neither a `partial`'s call nor one with starred arguments.
            return run.func(run.args[0], run.args[1], planned, fields)

        return call

    with mock.patch.object(native, "entry", watched):
        yield names


@contextlib.contextmanager
def native_teams():
    """Yields a list that gains, for each call into the extension, how many threads ran it.

    The operating system does the counting: OpenMP's idle threads are ended before each call, so
    every member of its team but the caller is a new thread.
    """
    runtime = ctypes.CDLL(native.extension.__file__)
    if sys.platform != "linux" or not hasattr(runtime, "omp_pause_resource_all"):
        pytest.skip("counting a team needs Linux and OpenMP 5")
    teams, before = [], set()

    def watch(frame, event, function):
        if not event.startswith("c_") or function.__module__ != native.extension.__name__:
            return
        if event == "c_call":
            assert runtime.omp_pause_resource_all(_PAUSE_SOFT) == 0
            before.update(os.listdir("/proc/self/task"))
        else:
            teams.append(1 + len(set(os.listdir("/proc/self/task")) - before))

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        with native_calls():
            yield teams
    finally:
        sys.setprofile(previous)
