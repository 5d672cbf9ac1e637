"""Prints counts, not timings, from the sm_90 machine code of the float32 kernels.

It needs nvcc, cuobjdump and nvdisasm on PATH, but no GPU.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "csrc" / "cuda" / "float32.cu"
# A thread's share of one TF32 product of 16 x 8 x 8, three of which make a float32 one.
MULTIPLY_ADDS_PER_HMMA = 16 * 8 * 8 / 32 / 3
ROW_KERNELS = "mix", "update", "filter", "return", "batch_norm"


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def named(sections: list[str], name: str) -> str:
    return next(section for section in sections if name in section.split("\n")[0])


def straight_runs(function: str) -> Iterator[list[str]]:
    """The opcodes of each stretch of code that no branch enters or leaves."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\S+)([^;]*);", function)
    targets = {int(rest.split()[-1], 16) for _, opcode, rest in code if opcode.startswith("BRA")}
    opcodes: list[str] = []
    for address, opcode, _ in code:
        if int(address, 16) in targets:
            yield opcodes
            opcodes = []
        opcodes.append(opcode.split(".")[0])
        if opcodes[-1] == "BRA":
            yield opcodes
            opcodes = []


def print_row_kernels(functions: list[str], log: str) -> None:
    print("\n| Row kernel | Instructions | 16-byte loads | Registers | Spilled bytes |")
    print("|---|--:|--:|--:|--:|")
    for kernel in ROW_KERNELS:
        name = f"{kernel}_kernelIfLb1E"
        code = named(functions, name)
        report = named(log.split("Compiling entry function"), name)
        counts = sum(map(len, straight_runs(code))), len(re.findall(r"LDG\S*\.128", code))
        registers = re.findall(r"Used (\d+) registers", report)[0]
        spilled = re.findall(r"(\d+) bytes spill stores", report)[0]
        print(f"| {kernel} | {counts[0]} | {counts[1]} | {registers} | {spilled} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "float32.cubin")
        flags = "-std=c++17", "-O3", "-arch=sm_90", "-cubin", "-Xptxas=-v"
        log = run("nvcc", *flags, SOURCE, "-o", cubin)
        functions = run("cuobjdump", "-sass", cubin).split("Function : ")
    print("| Forward kernel | Loop | Instructions | Multiply-adds | Ratio |\n|---|---|--:|--:|--:|")
    for width in (64, 128):
        name = f"forward_kernelIfLi{width}ELb1E"
        runs = list(straight_runs(named(functions, name)))
        gather = min((r for r in runs if r.count("LDG") >= 8 and r.count("FFMA") >= 32), key=len)
        product = max(runs, key=lambda r: r.count("HMMA"))
        for loop, opcodes, work in [
            ("gather", gather, gather.count("FFMA")),
            ("product", product, round(product.count("HMMA") * MULTIPLY_ADDS_PER_HMMA)),
        ]:
            print(
                f"| width {width} | {loop} | {len(opcodes)} | {work} | {len(opcodes) / work:.2f} |"
            )
    print_row_kernels(functions, log)
    spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", log)]
    count = sum(map(bool, spills))
    print(
        f"\n{count} of {len(spills)} kernels spill registers, at most {max(spills)} bytes of them."
    )


if __name__ == "__main__":
    main()
