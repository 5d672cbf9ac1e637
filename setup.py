"""Builds bifurdgl._C, a pybind11 module that links neither torch nor DGL.

docs/cuda.md lists the environment variables that it reads.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension

HEADERS = sorted(glob("csrc/**/*.h", recursive=True) + glob("csrc/cuda/*.cuh"))
CUDA = sorted(glob("csrc/cuda/*.cu"))

CXX_FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fopenmp", "-fvisibility=hidden"]
CXX_FLAGS += ["-Wall", "-Wextra", "-Wno-psabi"]
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"]
STRICT = os.environ.get("BIFURDGL_WERROR") == "1"
# The kernels of width 128 use every register, and keep a few sums in memory instead.
MOST_SPILLED_BYTES = 96
if STRICT:
    CXX_FLAGS.append("-Werror")
    NVCC_FLAGS.append("--Werror=all-warnings")


def find_nvcc():
    """The path of nvcc, or None for a build without CUDA."""
    wanted = os.environ.get("BIFURDGL_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"BIFURDGL_CUDA must be 0 or 1, got {wanted!r}")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    places = [home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, filter(None, places))), None)
    if wanted == "1" and not nvcc:
        raise SystemExit("BIFURDGL_CUDA=1 needs nvcc on PATH or in CUDA_HOME/bin, but found none")
    return nvcc


def architectures(nvcc):
    """Names such as "9.0" and "12.0+PTX"."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        return listed
    listing = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    known = {divmod(int(number), 10) for number in re.findall(r"compute_(\d+)\b", listing)}
    visible = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    # Machine code also runs on later minor versions, and a GPU newer than nvcc runs the PTX.
    newest = max(known)[0]
    default = {(8, 0), (9, 0), min(version for version in known if version[0] == newest)}
    chosen = sorted({min(version, max(known)) for version in visible} or default)
    names = [f"{major}.{minor}" for major, minor in chosen]
    return [*names[:-1], names[-1] + "+PTX"]


def gencode_flag(architecture):
    parts = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", architecture)
    if not parts:
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST must hold versions such as 8.6 or 9.0+PTX, got {architecture!r}"
        )
    number = parts[1] + parts[2]
    code = f"[sm_{number},compute_{number}]" if parts[3] else f"sm_{number}"
    return f"-gencode=arch=compute_{number},code={code}"


def runtime_folders(nvcc):
    """Where nvcc itself links from, which holds for wrapper scripts and conda's layout too."""
    command = [nvcc, "--dryrun", "-c", "csrc/cuda/backend.cu"]
    plan = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    folders = [quoted or bare for quoted, bare in re.findall(r'"-L([^"]+)"| -L(\S+)', plan)]
    # NVIDIA's wheels have lib where the toolkit has lib64.
    return folders + [folder.removesuffix("64") for folder in folders if folder.endswith("lib64")]


class Build(BuildExtension):
    """Runs nvcc itself: torch would refuse one of another version, which is harmless here."""

    def build_extension(self, ext):
        if nvcc := find_nvcc():
            flags = [*NVCC_FLAGS, *map(gencode_flag, architectures(nvcc))]
            with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
                objects = pool.map(lambda source: self.compile_cuda(nvcc, flags, source), CUDA)
                ext.extra_objects = list(objects)
            ext.define_macros = [("BIFURDGL_CUDA", None)]
            ext.library_dirs = runtime_folders(nvcc)
            ext.libraries = ["cudart_static", "dl", "rt", "pthread"]
        # File times do not show a change of flags or of BIFURDGL_CUDA; ninja skips what it can.
        self.force = True
        super().build_extension(ext)

    def compile_cuda(self, nvcc, flags, source):
        output = Path(self.build_temp, source).with_suffix(".o")
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [nvcc, *flags, "-c", source, "-o", str(output)]
        counts_spills = STRICT and source.endswith("float32.cu")
        command += ["-Xptxas=-v"] * counts_spills
        # The stamp is written only after a success.
        stamp = output.with_suffix(".stamp")
        state = repr([command, [os.stat(path).st_mtime_ns for path in [source, *HEADERS]]])
        if not (output.exists() and stamp.exists() and stamp.read_text() == state):
            stamp.unlink(missing_ok=True)
            print(*command, flush=True)
            result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
            if result.returncode or not counts_spills:
                print(result.stderr, end="", file=sys.stderr)
            if result.returncode:
                raise SystemExit(f"nvcc failed on {source}; BIFURDGL_CUDA=0 builds without CUDA")
            spill = max(map(int, re.findall(r"(\d+) bytes spill stores", result.stderr)), default=0)
            if spill > MOST_SPILLED_BYTES:
                raise SystemExit(f"a kernel of {source} spills {spill} bytes of registers")
            stamp.write_text(state)
        return str(output)


extension = Extension(
    "bifurdgl._C",
    sources=["csrc/bindings.cpp", *sorted(glob("csrc/cpu/*.cpp"))],
    depends=HEADERS + CUDA,
    include_dirs=[pybind11.get_include()],
    extra_compile_args={"cxx": CXX_FLAGS},
    # The CUDA runtime's symbols stay private, apart from those of the one that torch loads.
    extra_link_args=["-fopenmp", "-Wl,--exclude-libs,libcudart_static.a"],
    language="c++",
)

setup(ext_modules=[extension], cmdclass={"build_ext": Build})
