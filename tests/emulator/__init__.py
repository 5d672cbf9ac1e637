"""Runs the CUDA kernels on CPU tensors, through the real ops. runtime.cpp says how."""

import ctypes
import functools
import importlib.util
import os

from bifurdgl.runtime import native
from bifurdgl.runtime.modes import allows_tf32
from bifurdgl.runtime.private import constant_when_compiled

from . import build

H100, SM_86, T4 = 0, 1, 2  # the emulated devices, which differ in shared memory
ASCENDING, DESCENDING, RANDOM = 0, 1, 2  # orders of blocks, warps and threads


class Emulator:
    def __init__(self, path):
        spec = importlib.util.spec_from_file_location("emulator._C", path)
        self.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.extension)
        self.runtime = ctypes.CDLL(str(path))

    def install(self, monkeypatch, device=H100, order=RANDOM, multiprocessors=2):
        """Make the ops treat the CPU as this GPU, until `monkeypatch` is undone."""
        self.runtime.emulator_set_order(order)
        target = native.Target(self.extension.cuda_backend(), multiprocessors, device, device + 1)
        monkeypatch.setattr(native, "target", lambda device: target._replace(tf32=allows_tf32()))
        monkeypatch.setattr(native, "runs_cuda", lambda device: True)
        monkeypatch.setattr(native, "extension", self.extension)

        @constant_when_compiled
        def fused_width(_, dtype):
            return self.extension.cuda_fused_width(native.DTYPES[dtype], device)

        monkeypatch.setattr(native, "cuda_fused_width", fused_width)

    def count(self, what):
        """How many "launches", "early_launches" or tensor cores' "products" there have been."""
        counter = getattr(self.runtime, f"emulator_{what}")
        counter.restype = ctypes.c_int64
        return counter()


@functools.cache
def load():
    """The emulator: the build that BIFURDGL_EMULATOR names, or else one without sanitizers."""
    return Emulator(os.environ.get("BIFURDGL_EMULATOR") or build.build())
