"""The subprocess that runs cells under a memory cap. It is kept until its settings change."""

import contextlib
import multiprocessing
import os
import resource
import signal
import warnings
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch

from . import memory
from .measure import OUT_OF_MEMORY, Record, failure, measure
from .suites import Cell

# What holds torch, MKL, oneDNN, DGL's libxsmm and NumPy's OpenBLAS to our instruction set.
_CAPS = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "LIBXSMM_TARGET")
_CAP_VALUES = {
    "avx2": ("avx2", "AVX2", "AVX2", "hsw", "Haswell"),
    "baseline": ("default", "SSE4_2", "SSE41", "sse", "Nehalem"),
}
_SILENCE_SECONDS = 240


def environment(cell: Cell) -> dict[str, str]:
    values = dict(zip((*_CAPS, "OPENBLAS_CORETYPE"), _CAP_VALUES.get(cell.isa, ()), strict=False))
    if cell.isa:
        values["BIFURDGL_CPU"] = cell.isa
        # torch.compile would take code for wider vectors from its cache, and give wrong answers.
        values["TORCH_COMPILE_CACHE_KEY_TAG"] = cell.isa
    if cell.threads:
        for library in ("OMP", "MKL", "OPENBLAS"):
            values[f"{library}_NUM_THREADS"] = str(cell.threads)
    return values


def _serve(pipe: Connection, cap: int | None, keep_heap: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.simplefilter("ignore")
    if cap is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    torch.backends.cuda.matmul.allow_tf32 = False
    memory.keep_heap = keep_heap
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            cell, ended = pipe.recv()
            try:
                if cell.device != "cpu":
                    torch.cuda.set_device(torch.device(cell.device).index or 0)
                pipe.send(measure(cell, ended, pipe.send))
            except Exception as error:
                pipe.send({"contenders": {}, **failure(error)})


class Worker:
    def __init__(self, cap: int | None, keep_heap: bool = False) -> None:
        self._options = cap, keep_heap
        self._process: Any = None
        self._environment: dict[str, str] | None = None

    def _start(self, variables: dict[str, str]) -> None:
        self.close()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._options))
        with mock.patch.dict(os.environ, variables):
            self._process.start()
        theirs.close()
        self._environment = variables

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()  # which ends an idle process
            self._process.join(3)
            self._process.kill()
            self._process.join()
        self._process = self._environment = None

    def _attempt(self, cell: Cell, ended: dict[str, Record]) -> tuple[str | None, Record]:
        """The cell's results, or who was running when the process was lost, and how it was."""
        if cell.own_process or environment(cell) != self._environment:
            self._start(environment(cell))
        running, loss = None, {"status": "timed out", "detail": f"after {_SILENCE_SECONDS} s"}
        try:
            self._pipe.send((cell, ended))
            while self._pipe.poll(_SILENCE_SECONDS):
                message = self._pipe.recv()
                if isinstance(message, dict):
                    return None, message
                running = message
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            status = OUT_OF_MEMORY if code == -signal.SIGKILL else "failed"
            loss = {"status": status, "detail": f"the process ended with code {code}"}
        self.close()
        return running, loss if running else {"contenders": ended, **loss}

    def run(self, cell: Cell) -> Record:
        ended: dict[str, Record] = {}
        while True:
            culprit, result = self._attempt(cell, ended)
            if culprit is not None:
                ended[culprit] = result
                continue
            failed = [
                (name, record)
                for name, record in result["contenders"].items()
                if record["status"] == "failed" and name not in ended
            ]
            if cell.device == "cpu" or not (failed or "status" in result):
                return result
            # A CUDA error sticks to its process, so only the first failure is believed.
            self.close()
            if not failed:
                return result
            ended.update(failed[:1])
