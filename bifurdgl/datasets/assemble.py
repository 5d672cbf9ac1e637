"""Turns a file's checked contents into a Dataset, whatever the format was."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy import sparse

from . import checks
from .dataset import Contents, Dataset, DatasetError, Split

DIRECTIONS = ("symmetric", "stored", "reversed")
LOOPS = ("one", "stored", "none")
# Below this share of non-zeros, features are cheaper to store, drop out and project sparse.
_SPARSE_BELOW = 0.4
_BLOCK_VALUES = 2**18
_MAPPED = "mapped the features"
_Features: TypeAlias = sparse.csr_matrix | np.ndarray | None


def assemble(
    name: str,
    contents: Contents,
    direction: str = "symmetric",
    loops: str = "one",
    regression: bool = False,
) -> Dataset:
    num_nodes, notes = contents.num_nodes, list(contents.notes)
    adjacency = _stored_adjacency(contents, notes)
    adjacency = _set_loops(_set_direction(adjacency, direction, notes), loops, notes)
    checks.check_size(num_nodes, adjacency.nnz)
    targets, label_names = _targets(contents, notes, regression)
    labels, class_names = _labels(contents, notes) if targets is None else (None, None)
    filled, gaps = _fill_gaps(contents.features, notes)
    features = _features(filled)
    if isinstance(features, np.memmap):
        notes.append(_MAPPED)
    return Dataset(
        name=name,
        adjacency=adjacency,
        features=features,
        labels=labels,
        class_names=class_names,
        splits={kind: _splits(masks) for kind, masks in contents.masks.items()},
        node_names=np.arange(num_nodes) if contents.node_names is None else contents.node_names,
        notes=tuple(notes),
        targets=targets,
        label_names=label_names,
        feature_names=contents.feature_names,
        gaps=gaps,
    )


def in_memory(dataset: Dataset) -> Dataset:
    """`dataset` as it is read without `mapped`, so that it no longer depends on its file."""
    if not isinstance(dataset.features, np.memmap):
        return dataset
    notes = tuple(note for note in dataset.notes if note != _MAPPED)
    return replace(dataset, features=np.array(dataset.features, np.float32), notes=notes)


def _stored_adjacency(contents: Contents, notes: list[str]) -> sparse.csr_matrix:
    num_nodes, sources, targets = contents.num_nodes, contents.sources, contents.targets
    notes.append(f"read {len(sources):,} edges")
    weighted = contents.weights is not None
    values = np.ones(len(sources), np.float32)
    if contents.weights is not None:
        values = checks.finite_float32("edge weights", contents.weights)
        if (values < 0).any():
            raise DatasetError(
                f"edge weights: expected no negative value, got {values.min()}; "
                "--no-weights reads the edges alone"
            )
    adjacency = sparse.csr_matrix((values, (sources, targets)), shape=(num_nodes, num_nodes))
    distinct = adjacency.nnz
    if weighted:
        checks.finite_float32("summed edge weights", adjacency.data)
        adjacency.eliminate_zeros()
        notes += ["weighted"] * bool((adjacency.data != 1).any())
    else:
        adjacency.data[:] = 1
    if distinct < len(sources):
        notes.append(f"{'summed' if weighted else 'dropped'} {len(sources) - distinct:,} repeats")
    if adjacency.nnz < distinct:
        notes.append(f"dropped {distinct - adjacency.nnz:,} edges of weight 0")
    return adjacency


def _set_direction(
    adjacency: sparse.csr_matrix, direction: str, notes: list[str]
) -> sparse.csr_matrix:
    if direction == "stored":
        notes.append("directions as stored")
        return adjacency
    transpose = adjacency.T.tocsr()
    if direction == "reversed":
        notes.append("reversed every edge")
        return transpose
    symmetric = adjacency.maximum(transpose)
    added = symmetric.nnz - adjacency.nnz
    if added:
        notes.append(f"symmetrised by adding {added:,} reverse edges")
    raised = (symmetric - adjacency).nnz - added if (adjacency.data != 1).any() else 0
    if raised:
        notes.append(f"raised {raised:,} weights to their reverse edge's")
    if not added and not raised:
        notes.append("already symmetric")
    return symmetric


def _set_loops(adjacency: sparse.csr_matrix, loops: str, notes: list[str]) -> sparse.csr_matrix:
    diagonal = adjacency.diagonal()
    stored = np.count_nonzero(diagonal)
    if loops == "stored":
        notes.append(f"kept {stored:,} loops")
        return adjacency
    if stored:
        adjacency = adjacency - sparse.diags(diagonal, format="csr")
    if loops == "none":
        notes.append(f"dropped {stored:,} loops")
        return adjacency
    notes.append("set one loop per node" + (f" in place of {stored:,} stored" if stored else ""))
    return adjacency + sparse.identity(len(diagonal), np.float32, format="csr")


def _row_blocks(features: np.ndarray) -> list[np.ndarray]:
    """Views of a few rows each, so that no temporary is as large as the features."""
    rows = max(1, _BLOCK_VALUES // features.shape[1])
    return np.split(np.asarray(features), range(rows, len(features), rows))


def _fill_gaps(features: _Features, notes: list[str]) -> tuple[_Features, tuple | None]:
    if not isinstance(features, np.ndarray) or features.dtype.kind != "f":
        return features, None
    if not any(np.isnan(block).any() for block in _row_blocks(features)):
        return features, None
    gaps = np.isnan(features)
    means = np.nansum(features, 0, np.float64) / np.maximum((~gaps).sum(0), 1)
    notes.append(f"filled in {gaps.sum():,} missing features with their column's mean")
    return np.where(gaps, means, features), gaps.nonzero()


def _features(features: _Features) -> _Features:
    if features is None:
        return None
    cutoff = _SPARSE_BELOW * features.shape[0] * features.shape[1]
    if isinstance(features, np.ndarray):
        blocks = _row_blocks(features)
        if sum(np.count_nonzero(checks.finite_float32("features", b)) for b in blocks) < cutoff:
            return sparse.vstack([sparse.csr_matrix(b.astype(np.float32)) for b in blocks], "csr")
        return features if isinstance(features, np.memmap) else np.asarray(features, np.float32)
    values = checks.finite_float32("features", features.data)
    matrix = sparse.csr_matrix((values, features.indices, features.indptr), features.shape)
    return matrix if matrix.nnz < cutoff else matrix.toarray()


def _targets(
    contents: Contents, notes: list[str], regression: bool
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The labels if they are real numbers, or if they are several to a node, with their names."""
    if contents.labels is None or (contents.labels.dtype.kind == "U" and not regression):
        return None, None
    checks.check_real("labels, for a regression" if regression else "labels", contents.labels)
    stored = contents.labels.reshape(contents.num_nodes, -1)
    known = stored[~np.isnan(stored)]
    checks.finite_float32("labels", known)
    is_whole = stored.dtype.kind != "f" or ((np.abs(known) < 2.0**53) & (known % 1 == 0)).all()
    count, names = stored.shape[1], contents.class_names
    if count == 1 and is_whole and not regression:
        return None, None
    if regression or not np.isin(known, (0, 1)).all():
        notes.append(f"{count:,} regression targets per node")
        return stored.astype(np.float32), None
    notes.append(f"{count:,} labels per node")
    is_named = names is not None and names.shape == (count,)
    return stored.astype(np.float32), names if is_named else np.arange(1, count + 1)


def _labels(contents: Contents, notes: list[str]) -> tuple[np.ndarray | None, np.ndarray | None]:
    if contents.labels is None:
        return None, None
    stored, num_nodes = contents.labels.reshape(-1), contents.num_nodes
    if len(stored) != num_nodes:
        raise DatasetError(f"labels: expected shape ({num_nodes},), got {contents.labels.shape}")
    known = stored != "" if stored.dtype.kind == "U" else (stored != -1) & ~np.isnan(stored)
    if not known.any():
        notes.append("no node has a label")
        return None, None
    class_names, positions = np.unique(stored[known], return_inverse=True)
    if class_names.dtype.kind == "f":
        class_names = class_names.astype(np.int64)
    if contents.class_names is not None and class_names.dtype.kind in "iu":
        checks.check_indices("labels", class_names, contents.class_names.size)
        class_names = contents.class_names.reshape(-1)[class_names]
    labels = np.full(num_nodes, -1, np.int64)
    labels[known] = positions
    if not known.all():
        notes.append(f"{num_nodes - len(positions):,} nodes have no label, or the label -1")
    return labels, class_names


def _splits(masks: list[np.ndarray]) -> list[Split]:
    shapes = [mask.shape for mask in masks]
    if len(set(shapes)) != 1 or not all(np.isin(mask, (0, 1)).all() for mask in masks):
        raise DatasetError(f"split masks: expected three of one shape, of 0 and 1, got {shapes}")
    columns = zip(*(mask.reshape(len(mask), -1).T for mask in masks), strict=True)
    return [Split(*map(np.flatnonzero, parts)) for parts in columns]
