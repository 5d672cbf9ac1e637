"""Chooses a recipe by a race on the validation nodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..checks import check_number
from ..datasets import Split
from .loop import Progress, Result
from .recipe import Recipe
from .runs import RECIPES, Run, recipe_for
from .task import Task

# The cheapest comes first: it sets the score to beat and the first budget, and it wins a tie.
CANDIDATES = ("shallow", "normalised", "relaxation", "diffusion")
# A deep recipe races at this depth, where it shows its kind of gain at a fraction of its cost.
_TRIAL_LAYERS = 8
_DEEPEST_WITHOUT_TRIAL = 16


@dataclass(frozen=True, eq=False)
class Race:
    """The outcome of `race`.

    Attributes:
        winner: the name of the recipe with the best validation score.
        recipe, task, result: its settings, its task and its finished run.
        entries: for each run, its `recipe`, `layers`, `epochs`, `val_score`, `seconds` and
            `ending`, which is "dropped" if it fell behind and was not trained to its end.

    Example:
        >>> for entry in train.race(task_for, split, seed=0).entries:
        ...     print(entry["recipe"], entry["val_score"])
    """

    winner: str
    recipe: Recipe
    task: Task
    result: Result
    entries: list[dict[str, Any]]


def race(
    task_for: Callable[[str], Task],
    split: Split,
    seed: int,
    progress: Progress | None = None,
    *,
    budget: float = 3.0,
    **changes: Any,
) -> Race:
    """Trains the recipes `shallow`, `normalised`, `relaxation` and `diffusion` in turns.

    Whichever has the best validation score leads, and trains on. When it has finished, the others
    take turns to overtake it, and the weakest drop out one by one. They stop once the race has
    taken `budget` times the leader's own time. A deep recipe races with 8 layers, and is trained
    again at its full depth if it wins. Only a finite `budget` lets the clock affect the outcome.

    Args:
        task_for: gives the task for a recipe's `scaling`.
        progress: is given the epochs of all runs together, and the leader's validation score.
        changes: fields of `Recipe`, which bind every candidate.

    Example:
        >>> task_for = functools.cache(lambda scaling: train.Task.from_dataset(dataset, scaling))
        >>> outcome = train.race(task_for, split, seed=0)
        >>> print(outcome.winner, outcome.result.test_score)
    """
    if budget != math.inf:
        check_number("budget", budget, 1)
    runs: list[Run] = []
    names: dict[Run, str] = {}
    full_depth = {name: RECIPES[name](**changes).layers for name in CANDIDATES}

    def enter(name: str, layers: int) -> Run:
        task = task_for(RECIPES[name](**changes).scaling)
        recipe = recipe_for(RECIPES[name], task, split, **(changes | {"layers": layers}))
        run = Run(recipe, task, split, seed)
        names[run] = name
        runs.append(run)
        return run

    def advance(run: Run) -> None:
        if not run.ending:
            run.advance()
        if progress is not None:
            progress(sum(each.epoch for each in runs), max(runs, key=_rank).val_score)

    try:
        for name, layers in full_depth.items():
            needs_trial = layers > _DEEPEST_WITHOUT_TRIAL and "layers" not in changes
            advance(enter(name, _TRIAL_LAYERS if needs_trial else layers))
        while not runs[0].ending:
            advance(runs[0])
        while True:
            leader = max(runs, key=_rank)
            deepening = full_depth[names[leader]] / leader.recipe.layers
            if (run := _next_turn(leader, runs, budget, deepening)) is None:
                break
            advance(run)
        if deepening > 1:
            run = enter(names[leader], full_depth[names[leader]])
            while not run.ending:
                advance(run)
    except KeyboardInterrupt:
        if not runs:
            raise
        max(runs, key=_rank).ending = "interrupted"
    # On a tie the first is taken. A trial stands if the same recipe does worse at its full depth.
    best = next((run for run in runs if run.ending == "interrupted"), max(runs, key=_rank))
    entries = [
        {
            "recipe": names[run],
            "layers": run.recipe.layers,
            "epochs": run.epoch,
            "val_score": run.val_score,
            "seconds": run.seconds,
            "ending": run.ending or "dropped",
        }
        for run in runs
    ]
    return Race(names[best], best.recipe, best.task, best.finish(), entries)


def _rank(run: Run) -> tuple[bool, tuple[float, float]]:
    return run.ending != "diverged", run.best.rank


def _next_turn(leader: Run, runs: list[Run], budget: float, deepening: float) -> Run | None:
    """The run that trains next, or None if the race is over."""
    if not leader.ending:
        return leader
    # Part of an epoch's time does not grow with depth, so the square root is a cautious estimate.
    own_seconds = leader.seconds * (1 + math.sqrt(deepening) if deepening > 1 else 1)
    allowed = (budget - 1) * own_seconds
    spent = sum(run.seconds for run in runs if run is not leader)
    rivals = sorted((run for run in runs if not run.ending), key=_rank, reverse=True)
    if spent >= allowed or not rivals:
        return None
    # The field narrows as the time runs out, and those still in it get equal time.
    field = rivals[: math.ceil((len(runs) - 1) * (1 - spent / allowed))]
    run = min(field, key=lambda run: run.seconds)
    turn_seconds = run.seconds * run.schedule.validate_every / run.epoch
    return run if spent + turn_seconds <= allowed else None
