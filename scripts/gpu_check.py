"""Builds, tests, benchmarks and sanitizes the CUDA kernels, offline and within a time limit.

OUT/gpu_check.json is rewritten after every stage, so a failure loses nothing that came before.
The benchmarks read real graphs from the folder in BIFURDGL_DATA, or from ./data.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
FORMAT_VERSION = 1
SANITIZER_SECONDS = 60
# Small cases that between them reach every kernel.
SANITIZED_FILES = "tests/test_cuda.py", "tests/test_cuda_general.py"
SANITIZED_TESTS = "hubs or odd_address or tf32 or row_kernels"


class Stage(NamedTuple):
    command: list[str]
    seconds: float  # its own limit; all stages together also have --seconds
    environment: dict[str, str]
    spares: float = 0  # of the total time, for the stages after it


def stages(out: Path, rehearsal: bool, cells: str = "") -> dict[str, Stage]:
    python, marker = sys.executable, "emulator" if rehearsal else "cuda"
    pytest = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marker]
    pytest.append("--continue-on-collection-errors")

    def sanitized(tool: str) -> Stage:
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--kernel-name", "kns=bifurdgl"]
        command = [*pytest, *SANITIZED_FILES, "-k", SANITIZED_TESTS]
        # Within one of torch's cached blocks, a stray access would go unseen.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Stage(command if rehearsal else sanitizer + command, SANITIZER_SECONDS, uncached)

    benchmark = [python, "-m", "benchmarks.run", "--device", "cpu" if rehearsal else "cuda"]
    benchmark += ["--out", str(out), "--suite", "gpu"]
    benchmark += ["--filter", cells or ("cora d=64 K=1 train L=64$" if rehearsal else "")]
    # An image's own list may name many architectures; without one, only this GPU's is built.
    build = {"BIFURDGL_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0" if rehearsal else ""}
    return {
        "build": Stage([python, "setup.py", "build_ext", "--inplace"], 180, build),
        "tests": Stage(pytest, 120, {}),
        "benchmarks": Stage(benchmark, math.inf, {}, 2 * SANITIZER_SECONDS),
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck"),
    }


def stop(process: subprocess.Popen) -> None:
    """Interrupt first, so that pytest and the benchmarks write down what they have finished."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(10)


def run(stage: Stage, log: Path, seconds: float) -> str:
    with log.open("a") as output:
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **stage.environment},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            print(error, file=output)
            return "failed"
        try:
            return "failed" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            stop(process)


def is_newer(path: Path, moment: float) -> bool:
    return path.exists() and path.stat().st_mtime >= moment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu")
    parser.add_argument("--only", nargs="+", choices=list(stages(Path(), False)), help="stages")
    parser.add_argument("--seconds", type=float, default=570, help="in all (default: 570)")
    parser.add_argument("--filter", default="", metavar="REGEX", help="benchmark cells to run")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: test on the emulator, skip compute-sanitizer, benchmark one CPU cell",
    )
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU; --rehearse runs what needs none")
    out, started = options.out.resolve(), time.time()
    out.mkdir(parents=True, exist_ok=True)
    outcomes: dict[str, dict[str, object]] = {}
    report = {
        "format_version": FORMAT_VERSION,
        "gpu": None if options.rehearse else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "stages": outcomes,
        "benchmarks": {},
    }
    log, results, table = out / "gpu_check.log", out / "gpu.json", out / "gpu.md"
    log.write_bytes(b"")
    for name, stage in stages(out, options.rehearse, options.filter).items():
        if options.only and name not in options.only:
            continue
        begun, logged = time.time(), log.stat().st_size
        left = started + options.seconds - begun - (0 if options.only else stage.spares)
        status = run(stage, log, min(stage.seconds, left))
        last_lines = log.read_bytes()[logged:].decode(errors="replace").splitlines()[-20:]
        outcomes[name] = {
            "status": status,
            "command": stage.command,
            "seconds": round(time.time() - begun, 1),
            "last_lines": last_lines,
        }
        if name == "benchmarks" and is_newer(results, begun):
            report["benchmarks"] = {"gpu": json.loads(results.read_text())}
        (out / "gpu_check.json").write_text(json.dumps(report, indent=1) + "\n")
        print(f"{name}: {status} after {outcomes[name]['seconds']} s", flush=True)
        if status != "passed":
            print(*last_lines, sep="\n", flush=True)
    if is_newer(table, started):
        print(table.read_text(encoding="utf-8"))
    print(f"The full log is {log}.")
    return int(any(outcome["status"] != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
