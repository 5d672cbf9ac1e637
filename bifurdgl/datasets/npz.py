"""Graphs as named arrays: the layouts of gnn-benchmark, heterophilous-graphs, SciPy and DGL."""

from __future__ import annotations

import contextlib
import io
import math
import struct
import tokenize
import zipfile
from collections import ChainMap
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from scipy import sparse

from . import checks
from .dataset import Contents, DatasetError, Split

_MASKS = {"{}_masks": "file", "{}_mask": "file", "node_{}_mask": "file", "geom_{}_mask": "geom"}
_FEATURES = [
    prefix + name
    for name in ("features", "attr_matrix", "feat", "feature", "x", "h")
    for prefix in ("node_", "")
]


class _Arrays:
    """Hands out arrays by their usual names, and remembers which were never asked for."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays, self.unused = arrays, list(arrays)

    def get(self, *names: str, prefix: str = "", skip_pickled: bool = False) -> Any:
        keys = (key for name in names for key in (prefix + name, name) if key in self._arrays)
        if (key := next(keys, None)) is None:
            return None
        try:
            array = np.asanyarray(self._arrays[key])
        except ValueError as error:
            if "pickle" not in str(error):
                raise
            if skip_pickled:
                return None
            raise DatasetError(f"{key} is pickled; save it as numbers or strings") from error
        self.unused = [other for other in self.unused if other != key]
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array

    def __getitem__(self, key: str) -> np.ndarray:
        if (array := self.get(key)) is None:
            raise DatasetError(f"expected an array {key!r}, got {sorted(self._arrays)[:20]}")
        return array


def read(file: IO[bytes], mapped: bool = False) -> Contents:
    try:
        with np.load(file, allow_pickle=False) as archive:
            on_disk = _mapped_features(file, archive.zip) if mapped else {}
            return from_arrays(ChainMap(on_disk, archive))
    except DatasetError:
        raise
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise DatasetError(f"truncated or damaged npz archive ({error})") from error


def _mapped_features(file: IO[bytes], archive: zipfile.ZipFile) -> dict[str, np.memmap]:
    """The features under their name, if the file holds them as they would lie in memory."""
    key = next((key for key in _FEATURES if f"{key}.npy" in archive.namelist()), None)
    if key is None or not isinstance(getattr(file, "raw", None), io.FileIO):
        return {}
    info = archive.getinfo(f"{key}.npy")
    with archive.open(info) as member:
        if info.compress_type != zipfile.ZIP_STORED or np.lib.format.read_magic(member) != (1, 0):
            return {}
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
        if is_fortran or dtype.kind not in "biuf" or not dtype.isnative or 0 in shape:
            return {}
        header_size = member.tell()
        # Reading to the end checks the CRC, and that every page of the map exists.
        size = sum(map(len, iter(lambda: member.read(2**20), b"")))
    if size != math.prod(shape) * dtype.itemsize:
        return {}
    # A member starts with 30 bytes, which end with the lengths of the two fields that follow.
    file.seek(info.header_offset)
    offset = info.header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30))) + header_size
    with contextlib.suppress(OSError):  # Some file systems cannot map.
        return {key: np.memmap(file, dtype, "r", offset, shape)}
    return {}


def from_arrays(stored: Mapping[str, Any]) -> Contents:
    arrays = _Arrays(stored)
    features = arrays.get(*_FEATURES)
    if "attr_indices" in stored:
        shape, row, col = _entries(arrays, "attr_")
        values = checks.finite_float32("attr_data", arrays["attr_data"])
        features = sparse.csr_matrix((values, (row, col)), shape)
    labels = arrays.get("labels", "label", "y", prefix="node_")
    if "edges" in stored or "edge_index" in stored:
        contents = _from_edges(arrays, [x for x in (features, labels) if x is not None and x.ndim])
    else:
        prefix = "" if "format" in stored else "adj_"
        shape, sources, targets = _entries(arrays, prefix)
        if shape[0] != shape[1]:
            raise DatasetError(f"{prefix}shape: expected a square matrix, got {shape}")
        contents = Contents(shape[0], sources, targets, arrays.get(f"{prefix}data"))
    contents.features, contents.labels = features, labels
    contents.class_names = arrays.get("class_names", skip_pickled=True)
    contents.node_names = arrays.get("node_names", skip_pickled=True)
    for key, kind in _MASKS.items():
        if all(key.format(part) in stored for part in Split._fields):
            masks = [arrays[key.format(part)] for part in Split._fields]
            contents.masks[kind] = [mask.T for mask in masks] if key.endswith("s") else masks
    if ignored := [key for key in arrays.unused if key != "_is_array"]:
        contents.notes.append(f"ignored arrays {ignored}")
    return contents


def _from_edges(arrays: _Arrays, node_arrays: list[np.ndarray]) -> Contents:
    edges = arrays["edges"] if "edges" in arrays.unused else arrays["edge_index"].T
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
        raise DatasetError(
            "expected integers as edges (edges, 2) or as edge_index (2, edges), "
            f"got {edges.dtype} with {edges.shape[1:]} in place of the 2"
        )
    weights = arrays.get("weights", "weight", "w", prefix="edge_")
    if weights is not None and weights.shape == (len(edges), 1):
        weights = weights[:, 0]
    if (num_nodes := arrays.get("num_nodes")) is None:
        num_nodes = node_arrays[0].shape[0] if node_arrays else int(edges.max(initial=0)) + 1
    return Contents(int(num_nodes), edges[:, 0], edges[:, 1], weights)


def _entries(arrays: _Arrays, prefix: str) -> tuple[tuple[int, int], np.ndarray, np.ndarray]:
    """A sparse matrix's shape, and each entry's row and column. SciPy would trust the indices."""
    layout = "csr" if prefix else str(arrays["format"])
    if layout not in ("csr", "csc", "coo"):
        raise DatasetError(f"format: expected csr, csc or coo, got {layout!r}; save matrix.tocsr()")
    checks.check_indices(f"{prefix}shape", arrays[f"{prefix}shape"], checks.MAX_INDEX)
    rows, cols = arrays[f"{prefix}shape"].tolist()
    if layout == "coo":
        row, col = arrays["coords"] if "coords" in arrays.unused else (arrays["row"], arrays["col"])
        if row.shape != col.shape:
            raise DatasetError(f"col: expected shape {row.shape}, got {col.shape}")
        return (rows, cols), row, col
    indices, offsets = arrays[f"{prefix}indices"], arrays[f"{prefix}indptr"]
    checks.check_indices(f"{prefix}indices", indices, cols)
    checks.check_indices(f"{prefix}indptr", offsets, len(indices) + 1)
    counts: np.ndarray = np.diff(offsets.astype(np.int64))
    if len(counts) != rows or counts.sum() != len(indices) or (counts < 0).any():
        raise DatasetError(
            f"{prefix}indptr: expected {rows + 1:,} offsets rising from 0 to {len(indices):,}, "
            f"got {len(offsets):,}: {np.array2string(offsets, threshold=6)}"
        )
    expanded = np.repeat(np.arange(rows, dtype=np.int32), counts)
    row, col = (expanded, indices) if layout == "csr" else (indices, expanded)
    return (rows, cols), row, col
