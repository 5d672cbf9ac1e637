"""The state of unfinished runs, in a file from which they can go on."""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..datasets import Split
from . import processes
from .files import read_contents, write_contents
from .recipe import Recipe
from .runs import Run
from .task import Task

FORMAT, VERSION = "bifurdgl.resume", 1
_SECONDS_BETWEEN_WRITES = 10


class Journal:
    """Starts runs, or takes them up where they stopped, and notes their state at each validation.

    Without a `path` it keeps nothing. `notes` holds whatever else its owner needs in order to go
    on. Only the first process touches the file.
    """

    def __init__(self, path: Path | None, resume: bool) -> None:
        self.path, self.error, self.is_on_disk = path, "", False
        self.notes: dict[str, Any] = {}
        self._states: dict[int, dict[str, Any]] = {}
        self._runs: dict[tuple[Recipe, int], Run] = {}
        self._written_at, self._has_news = time.monotonic(), False
        if path is not None and resume and processes.from_first(path.exists):
            contents = processes.from_first(
                lambda: read_contents(path, FORMAT, VERSION, "the state of a run")
            )
            self.notes, self._states = contents["notes"], contents["states"]
            self.is_on_disk = processes.rank() == 0

    def start(self, recipe: Recipe, task: Task, split: Split, seed: int) -> Run:
        """The same recipe and seed give the same run again, until `settle` is called."""
        if (recipe, seed) not in self._runs:
            # A command starts its runs in one order, and each goes on with its own settings.
            state = self._states.get(number := len(self._runs))
            run = Run(recipe if state is None else Recipe(**state["recipe"]), task, split, seed)
            if state is not None:
                run.load_state_dict(state)
            if self.path is not None and processes.rank() == 0:
                run.after_validation = lambda run: self._note(number, run)
            self._runs[recipe, seed] = run
        return self._runs[recipe, seed]

    def _note(self, number: int, run: Run) -> None:
        self._states[number] = run.state_dict() | {"recipe": asdict(run.recipe)}
        self._has_news = True
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.write()

    def settle(self, **notes: Any) -> None:
        """Forgets the runs so far, whose outcome `notes` holds."""
        self.notes, self._states, self._runs = self.notes | notes, {}, {}

    def write(self) -> None:
        """A failure is kept in `error`, as it is no reason to stop training."""
        if self.path is None or not self._has_news:
            return
        try:
            write_contents(self.path, FORMAT, VERSION, notes=self.notes, states=self._states)
            self.error, self.is_on_disk = "", True
        except OSError as error:
            self.error = f"cannot write {self.path}: {error.strerror}"
        self._written_at = time.monotonic()

    def set_aside(self) -> Path | None:
        """Renames a file that is not being resumed, as it may hold hours of work."""
        if self.path is None or processes.rank() > 0 or not self.path.exists():
            return None
        return self.path.replace(self.path.with_name(f"{self.path.name}.old"))

    def discard(self) -> None:
        if self.path is not None and processes.rank() == 0:
            self.path.unlink(missing_ok=True)
        self.error, self.is_on_disk = "", False
