"""Boards of probabilities side by side, as text and as a PNG file."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from .files import atomic_path

_SHADES = np.array(list(".:+*#"))
# Five frames of this many cells fit a terminal of 80 columns.
_CORNER = np.s_[:8, :14]


class Frame(NamedTuple):
    title: str
    caption: str
    probabilities: np.ndarray  # (rows, columns), from 0 to 1


def as_text(frames: list[Frame]) -> str:
    """The top left corner of each frame, in plain ASCII so that it survives any log."""
    blocks = []
    for title, caption, probabilities in frames:
        levels = (probabilities[_CORNER] * (len(_SHADES) - 1)).round().astype(int)
        blocks.append([title, *map("".join, _SHADES[levels]), caption])
    rows = ("".join(f"{text:<16}" for text in row).rstrip() for row in zip(*blocks, strict=True))
    return "\n".join([*rows, f"\nFrom safe to a mine: {' '.join(_SHADES)}"])


def save(frames: list[Frame], path: Path) -> None:
    from matplotlib.figure import Figure  # It is slow to import.

    figure = Figure(figsize=(2.6 * len(frames) + 1, 3), layout="constrained")
    panels = figure.subplots(1, len(frames))
    for panel, (title, caption, probabilities) in zip(panels, frames, strict=True):
        image = panel.imshow(probabilities, "Blues", vmin=0, vmax=1, interpolation="nearest")
        panel.set(title=title, xlabel=caption and f"test {caption}", xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, shrink=0.8, label="probability of a mine")
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png", dpi=130)
