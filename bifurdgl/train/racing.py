"""Chooses a recipe by a race on the validation nodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..checks import check_number
from ..datasets import Split
from .cost import START_UP, epoch_cost
from .loop import Progress, Result
from .recipe import Recipe
from .runs import RECIPES, Run, Start, recipe_for
from .task import Task

# The earlier one wins a tie.
CANDIDATES = ("shallow", "diffusion", "relaxation", "normalised")
# A deep recipe races at a depth that shows its kind of gain, at a fraction of its cost.
_TRIAL_LAYERS = {"diffusion": 8, "relaxation": 16}
# Before this many validations a run's curve says little, so the runs share the time equally.
_OPENING = 7
# Any recipe may pause on a plateau, so spare budget takes each this far through its epochs.
_FAIR_SHARE = 1 / 3
# The costs are estimates, so the race plans for less than its budget.
_CAUTION = 0.85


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
    graphless: bool = True,
    start: Start = Run,
    **changes: Any,
) -> Race:
    """Trains the recipes `shallow`, `diffusion`, `relaxation` and `normalised` in turns.

    Whichever has the best validation score leads, and is trained to its end. The others go on
    while they improve fast enough to catch up, and while the race can still end within `budget`
    times its winner's own run. Costs are counted in operations, so a seed always gives the same
    winner. A deep recipe races with fewer layers, and is trained again at full depth if it wins.

    Args:
        task_for: gives the task for a recipe's `scaling`.
        progress: is given the epochs of all runs together, and the leader's validation score.
        budget: if it is infinite, every recipe is trained to its end.
        graphless: whether the winner must also beat the recipe `graphless`. It need not if
            `changes` has `layers` or `order`, as these ask for a graph network.
        start: makes a run from a recipe, a task, a split and a seed.
        changes: fields of `Recipe`, which bind every candidate.

    Example:
        >>> task_for = functools.cache(lambda scaling: train.Task.from_dataset(dataset, scaling))
        >>> outcome = train.race(task_for, split, seed=0)
        >>> print(outcome.winner, outcome.result.test_score)
    """
    if budget != math.inf:
        check_number("budget", budget, 1)
    names: dict[Run, str] = {}

    def enter(name: str, **depth: int) -> Run:
        task = task_for(RECIPES[name](**changes).scaling)
        run = start(recipe_for(RECIPES[name], task, split, **(depth | changes)), task, split, seed)
        names[run] = name
        return run

    def advance(run: Run) -> None:
        run.advance()
        if progress is not None:
            progress(sum(each.epoch for each in names), max(names, key=_rank).val_score)

    def completed(run: Run) -> Run:
        while not run.ending:
            advance(run)
        return run

    try:
        for name in CANDIDATES:
            enter(name, **({"layers": _TRIAL_LAYERS[name]} if name in _TRIAL_LAYERS else {}))
        while (run := _next_turn(list(names), budget)) is not None:
            advance(run)
        if graphless and not changes.keys() & {"layers", "order"}:
            completed(enter("graphless"))
        best, second, *_ = sorted(names, key=_rank, reverse=True)
        if names[best] in _TRIAL_LAYERS and "layers" not in changes:
            deep = completed(enter(names[best]))
            best = deep if _rank(deep) >= _rank(second) else best
    except KeyboardInterrupt:
        if not names:
            raise
        best = max(names, key=_rank)
        best.ending = "interrupted"
    entries = [
        {
            "recipe": name,
            "layers": run.recipe.layers,
            "epochs": run.epoch,
            "val_score": run.val_score,
            "seconds": run.seconds,
            "ending": run.ending or "dropped",
        }
        for run, name in names.items()
    ]
    return Race(names[best], best.recipe, best.task, best.finish(), entries)


def _rank(run: Run) -> tuple[bool, tuple[float, float]]:
    return run.ending != "diverged", run.best.rank


def _hope(run: Run, share: float = 1) -> float:
    """Its score if it has time to repeat this share of what it gained since it was half as old."""
    scores = [score for score, _ in run.history]
    room = min(1, run.recipe.epochs / max(run.epoch, 1) - 1)
    return scores[-1] + share * room * (scores[-1] - scores[(len(scores) - 1) // 2])


def _next_turn(runs: list[Run], budget: float) -> Run | None:
    """The run that trains next, or None if the race is over.

    It depends only on where the runs stand, so a race that is resumed takes the same course.
    """
    leader = max(runs, key=_rank)
    costs = {run: epoch_cost(run.recipe, run.task) for run in runs}
    spent = {run: costs[run] * run.epoch for run in runs}

    def spare(winner: Run) -> float:
        """What the others may still spend, if the race is to end in budget with this winner."""
        at_least = min(winner.recipe.epochs, winner.best.epoch + winner.recipe.patience)
        own = START_UP + costs[winner] * (winner.epoch if winner.ending else at_least)
        return _CAUTION * (budget - 1) * own - (sum(spent.values()) - spent[winner])

    def may_still_win(run: Run) -> bool:
        is_likely = len(run.history) > _OPENING and _hope(run, 0.5) > leader.best.rank[0]
        return is_likely and spare(run) >= 0

    rivals = sorted((run for run in runs if run is not leader), key=spent.__getitem__)
    affordable = [run for run in rivals if costs[run] * run.recipe.validate_every <= spare(leader)]
    hopeful = sorted(affordable, key=_hope, reverse=True)
    queue = [
        *(run for run in (leader, *affordable) if len(run.history) <= _OPENING),
        *(run for run in hopeful if _hope(run) > leader.best.rank[0] or budget == math.inf),
        *(run for run in hopeful if run.epoch < _FAIR_SHARE * run.recipe.epochs),
        leader,
        *filter(may_still_win, rivals),
    ]
    return next((run for run in queue if not run.ending), None)
