"""The graphs of the benchmarks: files, and seeded generated ones."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import sparse

from bifurdgl import datasets

# Without its file, a graph is replaced by a random one with its nodes and these degree quantiles.
_QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997, 0.999, 1)
_DEGREES = {
    "texas": (183, (1, 1, 1, 2, 3, 5, 9, 14, 14, 14, 104)),
    "cora": (2708, (1, 1, 2, 3, 5, 7, 12, 19, 34, 68, 168)),
    "squirrel": (5201, (1, 4, 7, 17, 66, 178, 519, 865, 1039, 1191, 1903)),
    "photo": (7650, (1, 4, 9, 22, 38, 60, 116, 199, 347, 660, 1434)),
    "pubmed": (19717, (1, 1, 1, 2, 4, 12, 23, 35, 52, 70, 171)),
    "fb100_cornell5": (18660, (1, 8, 27, 64, 119, 186, 264, 343, 453, 584, 3156)),
    "tolokers": (11758, (1, 3, 9, 30, 90, 235, 497, 827, 1193, 1451, 2138)),
}
STAND_INS = {name: f"like:{name}" for name in _DEGREES} | {"minesweeper": "board:10000"}
GENERATED = "mesh:NODES, board:NODES, powerlaw:NODES:DEGREE, molecules:COUNT or like:NAME"
BLOCK_MODEL = "blockmodel"


def resolve(name: str, data: Path | None, stand_in: str | None = None) -> str:
    if data is not None and (data / f"{name}.npz").is_file():
        return str(data / f"{name}.npz")
    return stand_in or STAND_INS[name]


def files(data: Path) -> list[str]:
    """The folder's npz files that hold one graph. Each other one is named on stderr."""
    found = []
    for source in sorted(map(str, data.glob("*.npz"))):
        try:
            size(source)
            found.append(source)
        except ValueError as error:
            print(f"Left out {error}", file=sys.stderr)
    return found


def is_generated(source: str) -> bool:
    return source.startswith(("mesh:", "board:", "powerlaw:", "molecules:", "like:"))


@functools.lru_cache(maxsize=2)
def dataset(source: str) -> datasets.Dataset:
    if source == BLOCK_MODEL:
        return datasets.contextual_block_model()
    return datasets.load(source, weights=False)


@functools.lru_cache(maxsize=2)
def adjacency(source: str) -> sparse.csr_matrix:
    """A symmetric 0/1 matrix with one loop per node.

    `source` has a form of GENERATED, or is whatever `bifurdgl.datasets.load` reads.
    """
    if not is_generated(source):
        return dataset(source).adjacency.sorted_indices()
    family, sizes = _parsed(source)
    return _GENERATORS[family](np.random.default_rng(0), *sizes)


def _undirected(src: np.ndarray, dst: np.ndarray, nodes: int) -> sparse.csr_matrix:
    edges = sparse.csr_matrix((np.ones(len(src), np.float32), (src, dst)), (nodes, nodes))
    matrix = (edges + edges.T + sparse.identity(nodes, np.float32)).tocsr().sorted_indices()
    matrix.data[:] = 1
    return matrix


def _mesh(_: np.random.Generator, nodes: int) -> sparse.csr_matrix:
    ids, side = np.arange(nodes), math.isqrt(nodes)
    right, below = ids[1:][ids[1:] % side > 0], ids[side:]
    src, dst = np.concatenate([right, below]), np.concatenate([right - 1, below - side])
    return _undirected(src, dst, nodes)


def _board(_: np.random.Generator, nodes: int) -> sparse.csr_matrix:
    """A mesh with its diagonals, so that a cell has eight neighbours."""
    side = math.isqrt(nodes)
    rows, columns = (np.triu(np.tri(n, k=1), -1) for n in (side + 2, side))
    cells = sparse.kron(rows, columns, "csr")[:nodes, :nodes]
    return _undirected(*cells.nonzero(), nodes)


def _power_law(random: np.random.Generator, nodes: int, degree: int) -> sparse.csr_matrix:
    """Node i is drawn in proportion to i^(-2/3), which gives degrees the exponent 2.5."""
    ranks = (nodes * random.random((2, nodes * degree // 2)) ** 3).astype(np.int64)
    return _undirected(*random.permutation(nodes)[ranks], nodes)


def _molecules(random: np.random.Generator, count: int) -> sparse.csr_matrix:
    """Chains of 10 to 40 atoms, in which about every tenth atom closes a ring of six."""
    atoms = random.integers(10, 41, count)
    place = np.concatenate([np.arange(length) for length in atoms])
    chained = np.flatnonzero(place > 0)
    closing = np.flatnonzero((place >= 5) & (random.random(len(place)) < 0.125))
    src, dst = np.concatenate([chained, closing]), np.concatenate([chained - 1, closing - 5])
    return _undirected(src, dst, len(place))


def _like(random: np.random.Generator, name: str) -> sparse.csr_matrix:
    """Pairs up the ends of edges at random, and again those that made a loop or a repeat."""
    nodes, degrees = _DEGREES[name]
    logarithms = np.interp(np.linspace(0, 1, nodes), _QUANTILES, np.log(degrees))
    wanted = random.permutation(np.exp(logarithms).round().astype(np.int64))
    # The largest hub chooses first, as it would otherwise run out of new partners.
    hub, chance = wanted.argmax(), np.where(wanted < wanted.max(), wanted, 0)
    partners = random.choice(nodes, wanted[hub], replace=False, p=chance / chance.sum())
    matrix = _undirected(np.full_like(partners, hub), partners, nodes)
    for _ in range(20):
        ends = random.permutation(np.repeat(np.arange(nodes), wanted + 1 - np.diff(matrix.indptr)))
        matrix = matrix.maximum(_undirected(ends[: len(ends) - 1 : 2], ends[1::2], nodes))
    return matrix.sorted_indices()


_GENERATORS: dict[str, Callable[..., sparse.csr_matrix]] = {
    "mesh": _mesh,
    "board": _board,
    "powerlaw": _power_law,
    "molecules": _molecules,
    "like": _like,
}


def _parsed(source: str) -> tuple[str, list]:
    family, *sizes = source.split(":")
    if family == "like" and source in STAND_INS.values():
        return family, sizes
    are_counts = family != "like" and all(size.isdigit() and int(size) for size in sizes)
    if len(sizes) != 1 + (family == "powerlaw") or not are_counts:
        raise ValueError(f"graph must be {GENERATED}, got {source!r}")
    return family, [*map(int, sizes)]


@functools.cache
def size(source: str) -> tuple[int, int]:
    """Nodes and about the number of edges, without generating a mesh or a power-law graph."""
    if source.startswith(("mesh:", "powerlaw:")):
        nodes, degree = [*_parsed(source)[1], 4][:2]
        return nodes, nodes * (degree + 1)
    return adjacency(source).shape[0], adjacency(source).nnz


def normalized(matrix: sparse.csr_matrix) -> sparse.csr_matrix:
    """D^-½ A D^-½ in float64."""
    degree = np.diff(matrix.indptr)
    values = (np.repeat(degree, degree).astype(np.float64) * degree[matrix.indices]) ** -0.5
    return sparse.csr_matrix((values, matrix.indices, matrix.indptr), matrix.shape)
