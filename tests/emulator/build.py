"""Compiles the bindings and the unchanged CUDA sources for the host, cached by their contents."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CACHE = Path(os.environ.get("BIFURDGL_EMULATOR_CACHE", ROOT / "build" / "emulator"))
CXX = os.environ.get("CXX", "g++")

COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", f"-I{HERE}"]
COMMON += ["-fcf-protection=none", "-U_FORTIFY_SOURCE"]  # both object to a change of stack
WARNINGS = ["-Wall", "-Wextra", "-Wno-unknown-pragmas", "-Wno-psabi"]
# A misaligned vector access faults on a GPU, so every build checks for one.
PLAIN = ["-O1", "-fsanitize=alignment", "-fno-sanitize-recover=all"]
# The address sanitizer does not know the fibres' stacks; the other checks their arrays' bounds.
SANITIZED = ["-Og", "-g1", "-fsanitize=address,undefined", "--param=asan-stack=0"]
SANITIZED += ["-fno-sanitize-recover=all"]


def cached(suffix, command, inputs):
    """Return what `command` writes, running it only if it or a file of `inputs` has changed."""
    digest = hashlib.sha256(" ".join(map(str, command)).encode())
    for path in sorted(inputs):
        digest.update(path.read_bytes())
    output = CACHE / (digest.hexdigest()[:20] + suffix)
    CACHE.mkdir(parents=True, exist_ok=True)
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another process may be building the same
        if not output.exists():
            unfinished = output.with_suffix(".unfinished")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.replace(output)
    return output


def compile_file(source, flags):
    command = [CXX, *COMMON, *flags, "-x", "c++", source]
    rule = subprocess.run([*command, "-MM"], check=True, stdout=subprocess.PIPE, text=True).stdout
    words = rule.replace("\\\n", "").replace("\\ ", "\0").split()[1:]
    return cached(".o", [*command, "-c"], [Path(word.replace("\0", " ")) for word in words])


def build(sanitized=False, float32_source=None):
    """Return the path of the module, which has the CPU backends too if it is `sanitized`.

    `float32_source` replaces csrc/cuda/float32.cu.
    """
    flags = SANITIZED if sanitized else PLAIN
    kernels = sorted((ROOT / "csrc" / "cuda").glob("*.cu"))
    jobs = [(source, flags + WARNINGS) for source in kernels]
    jobs.append((HERE / "runtime.cpp", [*flags, *WARNINGS, "-O2"]))
    if float32_source:
        # First, so that the linker prefers its copy of each inline function.
        others = [job for job in jobs if job[0].name != "float32.cu"]
        jobs = [(float32_source, [*flags, "-O0"]), *others]
    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    bindings = ["-DBIFURDGL_CUDA", *headers]
    if sanitized:
        flags, bindings = [*flags, "-fopenmp"], [*bindings, *flags]
        on_cpu = sorted((ROOT / "csrc" / "cpu").glob("*.cpp"))
        jobs += [(source, flags + WARNINGS) for source in on_cpu]
    else:
        jobs.append((HERE / "no_cpu.cpp", [f"-I{ROOT / 'csrc'}"]))
    jobs.append((ROOT / "csrc" / "bindings.cpp", bindings))
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count()))) as pool:
        objects = list(pool.map(lambda job: compile_file(*job), jobs))
    return cached(".so", [CXX, "-shared", *flags, *objects], [])


def sanitizer_environment():
    """Return the environment in which Python can load a sanitized module."""
    libraries = [
        subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {**os.environ, "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
