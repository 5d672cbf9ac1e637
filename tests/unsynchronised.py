"""A build of the CPU kernels whose barriers can be removed one at a time.

It also multiplies bfloat16 in pairs, with a stand-in for the instruction of AVX512-BF16.

As a program, it runs the tests of threads on that build, away from the other tests' memory.
"""

import ctypes
import importlib.util
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial

HOPS = ["ForwardHop", "BackwardHop"]
BARRIER = "finish_hop();"
SWITCH = 'extern "C" {\n__attribute__((visibility("default"))) int removed_barrier = 0;\n}\n'
OTHER_SETS = "namespace bifurdgl::cpu {\nconst Backend avx512{}, avx512bf16{};\n}\n"
# Every processor runs the backend named "baseline", so the portable kernels take another name.
PORTABLE = '#define BIFURDGL_BACKEND {}\n#define BIFURDGL_VECTOR_BYTES 16\n#include "kernels.h"\n'


def with_switches(worker):
    """The source of the CPU's worker, in which `removed_barrier` = n skips the barrier of hop n."""
    for number, hop in enumerate(HOPS, 1):
        place = worker.index(BARRIER, worker.index(f"operator()(const {hop}<"))
        worker = f"{worker[:place]}if (removed_barrier != {number}) {worker[place:]}"
    return worker


def build():
    """Return the path of the module: one instruction set, barely optimised, and cached."""
    import pybind11
    from emulator.build import CACHE, CXX, ROOT, cached, compile_file

    sources = CACHE / "unsynchronised"
    shutil.rmtree(sources, ignore_errors=True)
    shutil.copytree(ROOT / "csrc", sources)
    worker, plain, pairs = (sources / "cpu" / n for n in ("worker.h", "plain.cpp", "pairs.cpp"))
    worker.write_text(with_switches(worker.read_text(encoding="utf-8")), encoding="utf-8")
    plain.write_text(SWITCH + PORTABLE.format("avx2") + OTHER_SETS, "utf-8")
    pairs_for = "#define BIFURDGL_PAIRS_FOR avx2\nconstexpr int removed_barrier = 0;\n"
    pairs.write_text(pairs_for + PORTABLE.format("baseline"), "utf-8")
    flags = ["-Og", "-fopenmp", "-w"]
    flags += ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    with ThreadPoolExecutor(2) as pool:
        objects = pool.map(
            partial(compile_file, flags=flags), [plain, pairs, sources / "bindings.cpp"]
        )
    return cached(".so", [CXX, "-shared", "-fopenmp", *objects], [])


def outcome(test):
    try:
        test()
    except AssertionError:
        return "fail"
    return "pass"


def main(path):
    import torch

    spec = importlib.util.spec_from_file_location("bifurdgl._C", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    import test_threads as tests

    removed = ctypes.c_int.in_dll(ctypes.CDLL(path), "removed_barrier")
    arguments = torch.device("cpu"), torch.set_num_threads, 7
    for removed.value, hop in enumerate(["none", *HOPS]):
        torch.manual_seed(removed.value)
        values = outcome(partial(tests.test_threads_share_the_rows, *arguments, weighted=False))
        bits = outcome(partial(tests.test_a_team_gives_a_stack_identical_bits, *arguments))
        print(f"{hop} removed: values {values}, bits {bits}")


if __name__ == "__main__":
    main(sys.argv[1])
