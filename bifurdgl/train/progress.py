"""A progress bar for one run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm

from .loop import Progress


@contextlib.contextmanager
def progress_bar(title: str, epochs: int | None, quiet: bool = False) -> Iterator[Progress]:
    """Draws on stderr: in place on a terminal, and every few seconds in a log."""
    interval = 0.1 if sys.stderr.isatty() else 5
    options = {"unit": "epoch", "leave": False, "mininterval": interval, "disable": quiet}
    with tqdm(desc=title, total=epochs, **options) as bar:

        def update(epoch: int, val_score: float) -> None:
            bar.set_postfix_str(f"best validation {val_score:.4g}", refresh=False)
            bar.update(epoch - bar.n)

        yield update
