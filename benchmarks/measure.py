"""One cell: set up, check, weigh and time its contenders."""

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import bifurdgl
from bifurdgl.runtime.replay import EAGER_STEPS

from . import dropins, features, general, graphs, limits, memory, stacks
from .entry import Builders, Entry, MissingError, WrongAnswerError, checked_error, seconds
from .suites import DROP_INS, FRESH, GENERAL, LAYERED, OURS, Cell

WORKLOADS: dict[str, Callable[[Cell], Builders]] = {
    **dict.fromkeys(LAYERED, stacks.workload),
    **dict.fromkeys(GENERAL, general.workload),
    **dict.fromkeys(DROP_INS, dropins.one_layer),
    **dict.fromkeys(FRESH, dropins.fresh_graphs),
    "overhead": features.overhead,
    "learned_weights": features.learned_weights,
    "prepare": features.prepare,
    "dominant_mode": features.dominant_mode,
    "critical_": features.critical,
    "epoch": features.epoch,
    "import": features.imports,
}
CONTENDERS = (*stacks.CONTENDERS, "SciPy", "torch alone")
OUT_OF_MEMORY = "out of memory"

_SAMPLE_SECONDS = 0.02
_LONG_SECONDS = 0.3
_MOST_ROUNDS = 30
# A rival this many times slower than the fastest rival runs no more: at once, and past the budget.
_HOPELESS, _BEHIND = 3.0, 1.25

Record = dict[str, Any]


def failure(error: Exception) -> Record:
    text = f"{type(error).__name__}: {error}"
    status = {MissingError: "missing", WrongAnswerError: "wrong answer"}.get(type(error), "failed")
    signs = ("MemoryError", "out of memory", "allocate memory", "bad_alloc", "ALLOC_FAILED")
    if any(sign in text for sign in signs):
        status = OUT_OF_MEMORY
    return {"status": status, "detail": " ".join(text.split())[:300]}


def _replayed(step: Callable[[], Any], device: str) -> Callable[[], Any]:
    """Results are read in place, as copying them would cost a launch for each gradient."""
    results: list[Any] = []

    def keep() -> None:
        results.clear()
        results.append(step())

    replay = bifurdgl.replay(keep, device)
    for _ in range(EAGER_STEPS + 1):
        replay()
    return lambda: (replay(), results[0])[1]


def _sample(entry: Entry, device: str, calls: int) -> float:
    if entry.before is None:
        return seconds(entry.step, device, calls)
    times = []
    for _ in range(calls):
        entry.before()
        times.append(seconds(entry.step, device))
    return statistics.mean(times)


class Contest:
    def __init__(self, cell: Cell, announce: Callable[[str | None], None]) -> None:
        self.cell, self.announce = cell, announce
        self.records: dict[str, Record] = {}
        self.entries: dict[str, Entry] = {}
        self.to_warm: list[str] = []
        self.first_answer: Sequence[Tensor] | None = None

    @contextlib.contextmanager
    def turn_of(self, name: str) -> Iterator[None]:
        """Whatever goes wrong inside is this contender's result, and nobody else's."""
        self.announce(name)
        try:
            yield
        except Exception as error:
            self.records.pop(name, None)  # so that failures are listed in the order they came
            self.records[name] = failure(error)
            self.entries.pop(name, None)
        self.announce(None)

    def enter(self, name: str, entry: Entry) -> None:
        """One full run, which warms the contender up and must agree with the first one's."""
        cell, errors = self.cell, [] if entry.error is None else [entry.error]
        role = entry.role or ("ours" if name.startswith(OURS) else "rival")
        record: Record = {"status": "ok", "role": role, "variant": entry.variant, "seconds": []}
        record |= {"tf32": True} if entry.tf32 else {}
        if entry.before is not None:
            entry.before()
        start = time.perf_counter()
        if cell.memory:
            result, peaks = memory.peak(entry.step, cell.device)
            record |= peaks
        else:
            result = entry.step()
        if cell.replayed:
            entry.step = _replayed(entry.step, cell.device)
            result = entry.step()
        is_brief = time.perf_counter() - start < _LONG_SECONDS or cell.device != "cpu"
        if entry.answer is not None and self.first_answer is None:
            self.first_answer = [part.clone() for part in entry.answer(result)]
        elif entry.answer is not None and self.first_answer is not None:
            precision = "tf32" if entry.tf32 else cell.dtype
            errors.append(checked_error(entry.answer(result), self.first_answer, precision))
        # Weighing gives memory back, which is felt by whoever would have kept it between steps.
        if is_brief or (cell.memory and (role != "rival" or memory.keep_heap)):
            self.to_warm.append(name)
        self.records[name] = record | {"error": max(errors, default=None)}
        self.entries[name] = entry

    def race(self) -> None:
        """Rounds in which each contender runs in turn, starting from a different one each time."""
        calls = {}
        for name in self.to_warm:
            with self.turn_of(name):
                once = _sample(self.entries[name], self.cell.device, 1)
                calls[name] = math.ceil(_SAMPLE_SECONDS / once)
        start = time.perf_counter()
        for finished in range(1, _MOST_ROUNDS + 1):
            names = list(self.entries)
            shift = finished % max(len(names), 1)
            for name in names[shift:] + names[:shift]:
                with self.turn_of(name):
                    entry = self.entries[name]
                    time.sleep(self.cell.rest)
                    sample = _sample(entry, self.cell.device, calls.get(name, 1))
                    self.records[name]["seconds"].append(sample / entry.repeats)
            is_late = time.perf_counter() - start > self.cell.budget
            if is_late and finished >= 3:
                return
            rivals = {n: r for n, r in self.records.items() if r.get("role") == "rival"}
            best = {name: min(record["seconds"]) for name, record in rivals.items()}
            for name, own in best.items():
                is_sure = finished >= 3 or own > _LONG_SECONDS  # one brief run may be noise
                if is_sure and own > (_BEHIND if is_late else _HOPELESS) * min(best.values()):
                    self.entries.pop(name, None)

    def profile(self) -> None:
        """Records the launches and the time of each GPU kernel in one step."""
        for name, entry in list(self.entries.items()):
            with self.turn_of(name):
                if entry.before is not None:
                    entry.before()
                with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                    seconds(entry.step, self.cell.device)
                kernels = self.records[name]["kernels"] = {}
                for event in profiler.events():
                    if event.device_type == DeviceType.CUDA:
                        total = kernels.setdefault(event.name[:120], {"launches": 0, "seconds": 0})
                        total["launches"] += 1
                        total["seconds"] += event.time_range.elapsed_us() / 1e6


def measure(
    cell: Cell, ended: dict[str, Record], announce: Callable[[str | None], None] = lambda _: None
) -> Record:
    """The cell's results. Contenders in `ended` have already lost a process, and do not run."""
    memory.reset()
    contest = Contest(cell, announce)
    for name, build in WORKLOADS[cell.kind](cell).items():
        if name in ended:
            contest.records[name] = ended[name]
        elif name in cell.contenders or not cell.contenders:
            with contest.turn_of(name):
                contest.enter(name, build())
    contest.first_answer = None
    gc.collect()
    gc.freeze()  # or a full collection over torch's objects would land in somebody's sample
    try:
        contest.race()
    finally:
        gc.unfreeze()
    if cell.device != "cpu":
        contest.profile()
    result: Record = {"contenders": contest.records}
    contest.entries.clear()
    if cell.graph:
        structure = graphs.adjacency(cell.graph)
        result |= {"nodes": structure.shape[0], "edges": structure.nnz}
    if cell.limit:
        try:
            result["limit"] = limits.limit(cell)
        except Exception as error:
            result["limit"] = failure(error)
    return result
