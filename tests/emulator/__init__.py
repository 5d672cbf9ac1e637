"""Runs the CUDA kernels on CPU tensors, through the real ops. runtime.cpp says how."""

import ctypes
import functools
import importlib.util
import os

from bifurdgl.runtime import native

from . import build

H100, SM_86 = 0, 1  # the emulated devices, which differ in shared memory
ASCENDING, DESCENDING, RANDOM = 0, 1, 2  # orders of blocks, warps and threads


class Emulator:
    def __init__(self, path):
        spec = importlib.util.spec_from_file_location("emulator._C", path)
        self.extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.extension)
        self.runtime = ctypes.CDLL(str(path))
        self.runtime.emulator_launches.restype = ctypes.c_int64

    def install(self, monkeypatch, device=H100, order=RANDOM, multiprocessors=2):
        """Make the ops treat the CPU as this GPU, until `monkeypatch` is undone."""
        self.runtime.emulator_set_order(order)
        target = native.Target(self.extension.cuda_backend(), multiprocessors, device, device + 1)
        monkeypatch.setattr(native, "target", lambda device: target)
        monkeypatch.setattr(native, "runs_cuda", lambda device: True)
        monkeypatch.setattr(native, "CUDA_FUSED_WIDTH", self.extension.cuda_max_fused_width)

    @property
    def launches(self):
        return self.runtime.emulator_launches()


@functools.cache
def load():
    """The emulator: the build that BIFURDGL_EMULATOR names, or else one without sanitizers."""
    return Emulator(os.environ.get("BIFURDGL_EMULATOR") or build.build())
