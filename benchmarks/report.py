"""Makes the table and the plot of a results file: `python -m benchmarks.report FILE.json`."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = "bifurdgl.benchmarks"
VERSION = 1
_RATIO_COLUMNS = (
    "Speed-up",
    "Over float32",
    "Neither with TF32",
    "Both with TF32",
    "Share of limit",
)
# How a plot spells the parts of a cell's name. A tilde joins the words of one phrase.
_WORDS = {
    r"^stack ": "The~paper's~layer ",
    r"^relaxation": "The~general~layer relaxation",
    r"^residual_(batch|layer)": r"The~general~layer \1-norm~residual",
    r"\bd=(\d+)": r"width~\1",
    r"\bK=(\d+)": r"order~\1",
    r"\bL=(\d+)": r"\1~layers",
    r"\btrain\b": "training",
    r"\binfer\b": "inference",
    r"\b(threads|dropout)=": r"\1~",
}

Record = dict[str, Any]


def _timed(cell: Record, role: str | None = None) -> dict[str, Record]:
    finished = {name: r for name, r in cell["contenders"].items() if r["status"] == "ok"}
    return {name: r for name, r in finished.items() if role in (None, r["role"])}


def _medians(cell: Record, role: str | None = None) -> dict[str, float]:
    return {name: statistics.median(r["seconds"]) for name, r in _timed(cell, role).items()}


def speedup(cell: Record) -> float | None:
    """The fastest rival's median over that of our first contender."""
    ours, rivals = list(_medians(cell, "ours").values()), _medians(cell, "rival").values()
    return min(rivals) / ours[0] if ours and rivals else None


def speedups_by_precision(cell: Record) -> dict[str, float]:
    """Where some contenders use TF32: ours over the fastest rival that is at least as precise."""
    if not any(record.get("tf32") for record in _timed(cell).values()):
        return {}
    rivals, ratios = _medians(cell, "rival"), {}
    for name, ours in _medians(cell, "ours").items():
        tf32 = cell["contenders"][name].get("tf32")
        peers = [t for n, t in rivals.items() if tf32 or not cell["contenders"][n].get("tf32")]
        if peers:
            ratios.setdefault("Both with TF32" if tf32 else "Neither with TF32", min(peers) / ours)
    return ratios


def is_sound(cell: Record) -> bool:
    return "status" not in cell and not any(
        record["status"] == "wrong answer"
        or (name.startswith("bifurdgl") and record["status"] not in ("ok", "missing"))
        for name, record in cell["contenders"].items()
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}×"


def _time(record: Record) -> str:
    if record["status"] != "ok":
        return record["status"]
    low, median, high = np.percentile(record["seconds"], (25, 50, 75))
    spread = f"±{(high - low) / 2 / median:.0%}" if len(record["seconds"]) > 1 else "(1 run)"
    return f"{_number(1e3 * median)} {spread}"


def summary(cell: Record) -> str:
    times = ", ".join(f"{name} {_time(record)}" for name, record in cell["contenders"].items())
    return f"{cell['name']}: {_ratio(speedup(cell))} (ms: {cell.get('detail', times)})"


def _text(value: object) -> str:
    return re.sub(r"([\\`*|<>\[\]&])", r"\\\1", " ".join(str(value).split()))


def _table(rows: list[dict[str, str]], last: Sequence[str] = ()) -> list[str]:
    columns = sorted(dict.fromkeys(key for row in rows for key in row), key=last.__contains__)
    body = [[_text(row.get(column, "")) for column in columns] for row in rows]
    lines = [list(map(_text, columns)), ["---"] + ["--:"] * (len(columns) - 1), *body]
    return [*(f"| {' | '.join(line)} |" for line in lines), ""]


def _time_row(cell: Record) -> dict[str, str]:
    row = {"Cell": cell["name"]} | {name: _time(r) for name, r in cell["contenders"].items()}
    row["Speed-up"], ours = _ratio(speedup(cell)), list(_medians(cell, "ours").values())
    row |= {column: _ratio(ratio) for column, ratio in speedups_by_precision(cell).items()}
    if ours and (twin := _medians(cell).get("bifurdgl float32")):
        row["Over float32"] = _ratio(twin / ours[0])
    if ours and "seconds" in cell.get("limit", {}):
        row["Share of limit"] = f"{cell['limit']['seconds'] / ours[0]:.0%}"
    return row


def _memory_row(cell: Record) -> dict[str, str]:
    weighed = {name: r for name, r in _timed(cell).items() if "peak_bytes" in r}
    row = {name: _number(record["peak_bytes"] / 1e6) for name, record in weighed.items()}
    if cell["cell"]["own_process"] and weighed:
        whole = max(record.get("process_peak_bytes", 0) for record in weighed.values())
        row["Whole process"] = _number(whole / 1e6) if whole else ""
    return row and {"Cell": cell["name"], **row}


def _limit_row(cell: Record) -> dict[str, str]:
    limit = cell["limit"]
    if "status" in limit:
        return {"Cell": cell["name"], "Limit, ms": limit["detail"]}
    return {
        "Cell": cell["name"],
        "Limit, ms": _number(1e3 * limit["seconds"]),
        "Dense, GFLOP/s": f"{_number(limit['dense_rate'] / 1e9)} ({limit['dense_code']})",
        "Gather, 10⁹ values/s": f"{_number(limit['gather_rate'] / 1e9)} ({limit['gather_code']})",
    }


def _means(cells: list[Record]) -> list[dict[str, str]]:
    groups: dict[str, list[float]] = {}
    for cell in cells:
        settings, ratio = cell["cell"], speedup(cell)
        if ratio is None:
            continue
        names = ["all"]
        if settings["kind"].endswith("Conv"):
            names.append(f"d={settings['width']}")
        elif settings["kind"] == "stack" and settings["layers"] == 64:
            names.append(f"stack, {settings['mode']}, L=64{', replayed' * settings['replayed']}")
        for name in names:
            groups.setdefault(name, []).append(ratio)
    return [
        {
            "Cells": name,
            "Count": str(len(ratios)),
            "Geometric mean": _ratio(statistics.geometric_mean(ratios)),
            "Least": _ratio(min(ratios)),
        }
        for name, ratios in groups.items()
    ]


def _machine(results: Record) -> str:
    return ", ".join(f"{name} {value}" for name, value in results["machine"].items())


def markdown(results: Record) -> str:
    lines = ["# Benchmark results", "", _text(f"{results['date']}: {_machine(results)}."), ""]
    for suite in dict.fromkeys(cell["suite"] for cell in results["cells"]):
        cells = [cell for cell in results["cells"] if cell["suite"] == suite]
        lines += [f"## {_text(suite)}", ""]
        lines += ["Median ms ± half the interquartile range; speed-up over the fastest rival.", ""]
        lines += _table(list(map(_time_row, cells)), _RATIO_COLUMNS)
        if means := _means(cells):
            lines += _table(means)
        if peaks := list(filter(None, map(_memory_row, cells))):
            lines += ["Peak memory that one step adds, in MB.", "", *_table(peaks)]
        if limits := [_limit_row(cell) for cell in cells if "limit" in cell]:
            lines += ["The machine's limit, and the code that set each rate.", "", *_table(limits)]
        notes = [
            f"- {_text(name)}: {_text(record['detail'])}"
            for cell in cells
            for name, record in [(cell["name"], cell), *cell["contenders"].items()]
            if "detail" in record
        ]
        lines += [*dict.fromkeys(notes), ""] if notes else []
    return "\n".join(lines)


def _phrases(cell: Record) -> list[str]:
    text = cell["name"]
    for pattern, words in _WORDS.items():
        text = re.sub(pattern, words, text)
    return [phrase.replace("~", " ") for phrase in text.split()]


def _draw_bars(axes: Any, cells: list[Record]) -> None:
    """The words that all cells share make the title, and the others label the bars."""
    phrases, rows = list(map(_phrases, cells)), range(len(cells))
    shared = [each for each in phrases[0] if all(each in other for other in phrases)]
    labels = [", ".join(each for each in row if each not in shared) for row in phrases]
    axes.bar_label(axes.barh(rows, list(map(speedup, cells))), fmt="%.1f×", padding=3)
    axes.set_yticks(rows, labels, parse_math=False)
    axes.set_ylim(len(cells) - 0.5, -0.5)
    axes.set_title(", ".join(shared), loc="left", weight="bold", size=10, parse_math=False)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: Record, path: Path) -> None:
    """A bar for each cell, which shows how many times as fast as its fastest rival we are."""
    from matplotlib.figure import Figure

    groups: dict[tuple[bool, str], list[Record]] = {}
    for cell in filter(speedup, results["cells"]):
        groups.setdefault((cell["cell"]["kind"] == "stack", cell["cell"]["mode"]), []).append(cell)
    heights = list(map(len, groups.values())) or [1]
    figure = Figure((9, 0.6 + 0.4 * len(heights) + 0.26 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, cells in zip(panels, groups.values(), strict=False):
        _draw_bars(axes, cells)
    panels[-1].set_xlabel("Speed-up over the fastest rival (dashed)")
    figure.savefig(path, dpi=130)


def write(results: Record, path: Path) -> str:
    """Writes the table and the plot beside `path`, and returns the table."""
    table = markdown(results)
    path.with_suffix(".md").write_text(table, encoding="utf-8")
    try:
        plot(results, path.with_suffix(".png"))
    except ImportError as error:
        print(f"No plot was made: {error}", file=sys.stderr)
    return table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args(argv).results
    try:
        results = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"{path}: {error}")
    found = (results.get("format"), results.get("version")) if isinstance(results, dict) else None
    if found != (FORMAT, VERSION):
        parser.error(f"{path}: expected format {FORMAT}, version {VERSION}, got {found}")
    print(write(results, path))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
