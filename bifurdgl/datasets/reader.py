"""The one entry to every format."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from . import checks, foreign, named, npz
from .assemble import DIRECTIONS, LOOPS, assemble
from .dataset import Contents, Dataset, DatasetError
from .unpack import PACKED, unpacked

_FORMATS = {
    ".npz": (rb"PK\x03\x04", npz.read),
    ".mtx": (rb"(?i)(\xef\xbb\xbf)?\s*%+ ?MatrixMarket", foreign.read_matrix_market),
    ".dgl": (re.escape((0xDD2E4FF046B4A13F).to_bytes(8, "little")), foreign.read_dgl),
}
# The arguments of `load` that have a meaning for one kind of file only.
EDGE_LIST_OPTIONS = frozenset({"header", "source_column", "target_column", "weight_column"})
NODE_TABLE_OPTIONS = frozenset({"id_column", "label_column", "features"})


def load(
    source: str | os.PathLike[str],
    *,
    direction: str = "symmetric",
    loops: str = "one",
    weights: bool = True,
    header: bool | None = None,
    nodes: str | os.PathLike[str] | None = None,
    label_column: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    source_column: str | None = None,
    target_column: str | None = None,
    weight_column: str | None = None,
    id_column: str | None = None,
    features: Sequence[str] | None = None,
    regression: bool = False,
    labels: bool = True,
    mapped: bool = False,
) -> Dataset:
    """Reads a graph. Nothing is unpickled; a file that cannot be read raises `DatasetError`.

    Args:
        source: an npz archive, a Matrix Market file, a file from `dgl.save_graphs`, an edge list,
            or one of `NAMES`. Any file may be compressed.
        direction: "symmetric" adds reverse edges; "stored" and "reversed" add none.
        loops: "one" gives each node one loop of weight 1; "stored" keeps the file's; "none".
        weights: whether to use the file's edge weights.
        header: whether an edge list has a header; None decides from its first rows.
        nodes: a node table, which supplies the features and labels.
        label_column: the node table's column of labels, if it has no usual name.
        data_dir: where `<name>.npz` lies; by default $BIFURDGL_DATA, else ./data.
        source_column, target_column, weight_column: the edge list's columns, each by its title or
            by its number from "1".
        id_column: the node table's column of names.
        features: the node table's columns of features, in order; by default every numeric one.
        regression: takes the labels for amounts even if they are whole numbers, -1 included.
        labels: whether to read the labels and the splits, which a prediction does not need.
        mapped: leaves dense features on disk, as a read-only `numpy.memmap` of their stored dtype,
            if `numpy.savez` wrote them and they have no gaps. The file must then stay unchanged.

    Example:
        >>> dataset = datasets.load("edges.csv", nodes="nodes.csv", features=["age", "score"])
        >>> print(dataset.statement)
    """
    for argument, value, choices in (("direction", direction, DIRECTIONS), ("loops", loops, LOOPS)):
        if value not in choices:
            raise ValueError(f"{argument}: expected one of {choices}, got {value!r}")
    edge_columns = {
        "source_column": source_column,
        "target_column": target_column,
        "weight_column": weight_column,
    }
    node_columns = {"id_column": id_column, "label_column": label_column}
    for argument, column in (edge_columns | node_columns).items():
        if not isinstance(column, str | None):
            raise TypeError(f"{argument}: expected a title, or a number as text, got {column!r}")
    if isinstance(features, str):
        raise TypeError(f"features: expected a list of columns, got the text {features!r}")
    if nodes is None:
        _refuse_unused("a node table (--nodes)", {**node_columns, "features": features})
    path = locate(source, data_dir)
    with _blame(source):
        if path.is_file():
            contents = _read_graph(path, header, weights, edge_columns, mapped and nodes is None)
        elif (name := os.fspath(source).lower()) in named.NAMES:
            contents = named.from_dgl(name, path)
        else:
            raise DatasetError(f"expected a file, or one of the names {', '.join(named.NAMES)}")
        if not weights:
            contents.weights = None
        if not labels:
            contents.labels, contents.masks = None, {}
        checks.check_contents(contents)
    if nodes is not None:
        from . import node_table  # Arrow is slow to import.

        with _blame(nodes), unpacked(Path(nodes).expanduser()) as (file, _), _text(file) as text:
            contents = node_table.join(
                contents, text, id_column, label_column, features, labels, regression
            )
    with _blame(source):
        name = path.stem if path.suffix.lower() not in PACKED else Path(path.stem).stem
        return assemble(name, contents, direction, loops, regression)


def locate(source: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None = None) -> Path:
    """The file that `load` reads for `source`: that file itself, or else `<source>.npz`.

    Example:
        >>> datasets.locate("cora", data_dir="graphs")
        PosixPath('graphs/cora.npz')
    """
    if (path := Path(source).expanduser()).is_file():
        return path
    folder = Path(data_dir or os.environ.get("BIFURDGL_DATA") or "data").expanduser()
    path = folder / f"{os.fspath(source)}.npz"
    return path if path.is_file() else folder / f"{os.fspath(source).lower()}.npz"


def is_edge_list(
    source: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None = None
) -> bool:
    """Whether `load` reads `source` as text, which it does with any file in no other format.

    Example:
        >>> datasets.is_edge_list("edges.csv.gz")
        True
    """
    if not (path := locate(source, data_dir)).is_file():
        return False
    with _blame(source), unpacked(path) as (_, start):
        return not any(re.match(magic, start) for magic, _ in _FORMATS.values())


def _read_graph(
    path: Path,
    header: bool | None,
    weights: bool,
    edge_columns: dict[str, str | None],
    mapped: bool,
) -> Contents:
    with unpacked(path) as (file, start):
        for magic, read in _FORMATS.values():
            if re.match(magic, start):
                _refuse_unused("an edge list", edge_columns)
                return npz.read(file, mapped) if read is npz.read else read(file)
        if (suffix := path.suffix.lower()) in _FORMATS:
            raise DatasetError(f"expected the start of a {suffix} file, got {start[:16]!r}")
        from . import edge_list  # Arrow is slow to import.

        with _text(file) as text:
            return edge_list.read(text, header, weights, **edge_columns)


def _text(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, encoding="utf-8-sig")


def _refuse_unused(needed: str, arguments: Mapping[str, object]) -> None:
    for argument, value in arguments.items():
        if value is not None:
            raise ValueError(f"{argument}: expected {needed} with it, got none")


@contextlib.contextmanager
def _blame(source: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (DatasetError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        kind = type(error) if isinstance(error, DatasetError) else DatasetError
        raise kind(f"{os.fspath(source)}: {cause}") from error
    except MemoryError as error:
        raise DatasetError(f"{os.fspath(source)}: declares more than fits in memory") from error
