"""What is measured: a cell is one problem, and a suite is a list of cells."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bifurdgl.runtime import native

from . import graphs

OURS = "bifurdgl"
CHECKPOINTED = "bifurdgl checkpoint"
TWIN = "bifurdgl float32"
DROP_INS: tuple[str, ...] = ("GraphConv", "SGConv", "TAGConv", "ChebConv", "APPNPConv", "GCN2Conv")
DROP_INS += ("SAGEConv", "GINConv")
FRESH = ("batches", "blocks", "sage_blocks")
LAYERED = ("stack", "loop", "aggregate")
GENERAL = ("relaxation", "residual_batch", "residual_layer")


@dataclass(frozen=True)
class Cell:
    kind: str  # a key of measure.WORKLOADS
    graph: str = ""
    width: int = 64
    order: int = 1
    layers: int = 64
    mode: str = "train"  # or "infer"
    dtype: str = "float32"
    threads: int = 0  # 0 is torch's default
    isa: str = ""  # empty is the best that the processor has
    dropout: float = 0.0
    replayed: bool = False
    contenders: tuple[str, ...] = ()  # empty is the workload's usual ones
    compiled_forms: tuple[str, ...] = ("horner",)
    memory: bool = False  # measure the peak
    limit: bool = False  # measure the machine's limit
    own_process: bool = False
    budget: float = 1.0  # seconds of timed runs
    rest: float = 0.0  # idle seconds before each sample
    device: str = "cpu"

    @property
    def name(self) -> str:
        parts = [self.kind, Path(self.graph).name.removesuffix(".npz")]
        if self.kind in (*LAYERED, *GENERAL, *DROP_INS, *FRESH, "critical_", "epoch"):
            parts.append(f"d={self.width}")
        if self.kind in (*LAYERED, *GENERAL):
            parts += [f"K={self.order}", self.mode]
        if self.kind in ("stack", "loop", *GENERAL, "critical_", "epoch"):
            parts.append(f"L={self.layers}")
        parts += [self.dtype * (self.dtype != "float32"), self.isa, "replayed" * self.replayed]
        parts += [f"{key}={value}" for key in ("threads", "dropout") if (value := vars(self)[key])]
        return " ".join(filter(None, parts))


def general_steps(data: Path | None) -> list[Cell]:
    """A training step of the relaxation, and of a residual network with each norm."""
    board, pubmed = (graphs.resolve(name, data) for name in ("minesweeper", "pubmed"))
    cells = [Cell("relaxation", board, 32, dropout=0.1)]
    cells += [Cell(kind, pubmed, layers=32, dropout=0.2) for kind in GENERAL[1:]]
    return [replace(c, memory=True, budget=4, compiled_forms=("horner", "folded")) for c in cells]


def headline(data: Path | None) -> list[Cell]:
    rows = [("texas", 64, 2), ("cora", 64, 1), ("cora", 64, 3), ("cora", 128, 2)]
    rows += [("photo", 64, 2), ("pubmed", 128, 2), ("fb100_cornell5", 64, 2)]
    cells = [Cell("stack", graphs.resolve(name, data), *row, memory=True) for name, *row in rows]
    training = [replace(cell, budget=4, compiled_forms=("horner", "powers")) for cell in cells]
    return training + general_steps(data) + [replace(cell, mode="infer") for cell in cells]


def memory(data: Path | None) -> list[Cell]:
    contenders = (OURS, CHECKPOINTED, "DGL powers", "DGL horner")
    cora = Cell("stack", graphs.resolve("cora", data), memory=True, contenders=contenders)
    ours = replace(cora, contenders=(OURS, CHECKPOINTED), order=2)
    scales = [(3000, 10, 32), (30000, 10, 32), (3000, 100, 32), (3000, 10, 320)]
    deep = replace(ours, graph=graphs.resolve("pubmed", data), layers=1024)
    lean = [f"{name} {form}" for name in ("DGL", "torch.compile") for form in ("horner", "folded")]
    everyone = (OURS, CHECKPOINTED, *lean, "torch CSR", "PyG")
    return [
        *(replace(cora, order=order) for order in (1, 2, 3, 10)),
        *(replace(ours, mode="infer", layers=n, contenders=(OURS,)) for n in (8, 64, 512)),
        *(replace(ours, graph=f"powerlaw:{n}:{d}", layers=depth) for n, d, depth in scales),
        replace(deep, contenders=(CHECKPOINTED,), own_process=True),
        *(replace(cell, contenders=everyone, budget=1) for cell in general_steps(data)),
    ]


def general(data: Path | None) -> list[Cell]:
    """The headline's general layers, also on a small graph and a dense one, and without dropout."""
    steps = [replace(cell, budget=2) for cell in general_steps(data)]
    others = [graphs.resolve(name, data) for name in ("cora", "tolokers")]
    cells = steps + [replace(cell, graph=graph) for graph in others for cell in steps]
    return cells + [replace(cell, dropout=0.0) for cell in cells]


def half(data: Path | None) -> list[Cell]:
    """bfloat16 beside our own float32, and at width 256 beside the rivals too."""
    cora = Cell("stack", graphs.resolve("cora", data), 256, dtype="bfloat16", budget=4)
    wide = [cora, replace(cora, graph=graphs.resolve("pubmed", data), layers=16)]
    return [*(replace(cell, width=128, contenders=(OURS, TWIN)) for cell in wide), *wide]


def dropins(data: Path | None) -> list[Cell]:
    sources = [graphs.resolve(name, data) for name in ("cora", "pubmed", "squirrel")]
    cases = itertools.product((64, 1433), sources, DROP_INS)
    return [Cell(layer, graph, width, budget=0.6) for width, graph, layer in cases]


def fresh(data: Path | None) -> list[Cell]:
    sources = [graphs.resolve(name, data) for name in ("pubmed", "fb100_cornell5")]
    return [Cell("batches"), *(Cell(kind, graph) for kind in FRESH[1:] for graph in sources)]


def features(data: Path | None) -> list[Cell]:
    cora, pubmed, photo = (graphs.resolve(name, data) for name in ("cora", "pubmed", "photo"))
    kinds, three = ("aggregate", "prepare"), (cora, pubmed, photo)
    # SciPy's threads and torch's spin for a while after their work, and would slow each other.
    spectral = Cell("dominant_mode", rest=0.2, budget=5)
    return [
        *(Cell("loop", graph, order=2) for graph in (cora, photo)),
        *(Cell("stack", graph, order=2, dropout=0.5) for graph in (cora, photo)),
        *(Cell(kind, graph, order=2, layers=1) for kind in kinds for graph in three),
        *(replace(spectral, graph=graph) for graph in three),
        *(replace(spectral, kind="critical_", graph=graph) for graph in (cora, pubmed)),
        Cell("overhead", "mesh:16", width=16),
        *(Cell("learned_weights", graph, order=2, budget=3) for graph in (cora, photo)),
        Cell("epoch", graphs.resolve("cora", data, graphs.BLOCK_MODEL)),
        Cell("import"),
    ]


def _affordable_layers(cell: Cell) -> int:
    """The depth at which a rival's step takes about a second at most, or 0 if none does."""
    nodes, edges = graphs.size(cell.graph)
    entries = nodes * cell.width
    passes, gathers = entries * (12 + 6 * cell.order), 2 * cell.order * edges * max(cell.width, 8)
    seconds = (passes / 3e9 + 6 * entries * cell.width / 150e9 + gathers / 10e9) * (
        2 if cell.threads == 1 else 1
    )
    return next((layers for layers in (64, 32, 16, 8, 4, 2) if layers * seconds < 1.4), 0)


def grid(data: Path | None, cells_per_graph: int = 2) -> list[Cell]:
    """Every graph, with each setting dealt from a shuffled deck so that all appear evenly."""
    sources = graphs.files(data) if data else []
    sources = sources or list(graphs.STAND_INS.values())
    sources += [f"mesh:{n}" for n in (10**4, 10**5, 10**6)]
    sources += [f"powerlaw:{n}:8" for n in (10**4, 10**5, 10**6)]
    older = "avx2" if "avx512" in native.CPU_BACKENDS else ""
    axes: dict[str, list] = {
        "width": [1, 7, 16, 64, 100, 256, 512],
        "order": [1, 3, 10],
        "dtype": ["float32", "float32", "bfloat16"],
        "threads": [0, 0, 1],
        "isa": ["", "", older],
    }
    seeded, cells = random.Random(0), []
    decks: dict[str, list] = {axis: [] for axis in axes}
    for source in sources * cells_per_graph:
        for _ in range(100):
            for axis, deck in decks.items():
                deck += [] if deck else seeded.sample(axes[axis], len(axes[axis]))
            settings = {axis: deck.pop() for axis, deck in decks.items()}
            cell = Cell("stack", source, limit=True, budget=2, **settings)
            if layers := _affordable_layers(cell):
                cells.append(replace(cell, layers=layers))
                break
    return cells


def gpu(data: Path | None) -> list[Cell]:
    """The most important cells come first, since a check may run out of time."""
    cora = Cell("stack", graphs.resolve("cora", data), memory=True, replayed=True, budget=0.3)
    pubmed = replace(cora, graph=graphs.resolve("pubmed", data), width=128, order=2)
    molecules = replace(cora, graph="molecules:512")
    # At 16 layers every rival's activations fit on a 40 GB card, and launches no longer count.
    million = replace(cora, graph="powerlaw:1000000:19", layers=16, replayed=False)
    steps = [replace(cell, replayed=True, budget=cora.budget) for cell in general_steps(data)]
    return [
        *(replace(c, replayed=replayed) for c in (cora, pubmed) for replayed in (True, False)),
        *steps,
        *(million, replace(million, width=128), replace(million, dtype="bfloat16")),
        *(replace(cell, dtype="bfloat16") for cell in (cora, pubmed)),
        *(molecules, replace(molecules, replayed=False)),
        *(replace(cora, order=3), replace(cora, mode="infer")),
        replace(cora, graph=graphs.resolve("photo", data), order=2),
        replace(million, graph="mesh:1000000"),
        *(replace(cell, replayed=False) for cell in steps),
    ]


SUITES: dict[str, Callable[[Path | None], list[Cell]]] = {
    suite.__name__: suite
    for suite in (headline, memory, general, half, dropins, fresh, features, grid, gpu)
}
