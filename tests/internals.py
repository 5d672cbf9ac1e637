"""What tests observe behind the public interface, to show that they reached the path they name."""

import contextlib
import ctypes
import os
import sys

import pytest

from bifurdgl import native

INSTRUCTION_SETS = list(native.CPU_BACKENDS)
_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft


def was_renumbered(adjacency):
    """Whether a deep stack has given this prepared graph a numbering other than the caller's."""
    renumbering = adjacency.cache.get("renumbering")
    if renumbering is None:
        return False
    return not renumbering.adjacency.edges().src.equal(adjacency.edges().src)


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
        yield teams
    finally:
        sys.setprofile(previous)
