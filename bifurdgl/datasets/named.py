"""The paper's data sets through `dgl.data`, as their authors published them."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

from . import npz
from .convert import dgl_arrays
from .dataset import Contents, DatasetError

_DGL_CLASSES = {
    "texas": "TexasDataset",
    "wisconsin": "WisconsinDataset",
    "cornell": "CornellDataset",
    "squirrel": "SquirrelDataset",
    "chameleon": "ChameleonDataset",
    "computers": "AmazonCoBuyComputerDataset",
    "citeseer": "CiteseerGraphDataset",
    "pubmed": "PubmedGraphDataset",
    "cora": "CoraGraphDataset",
    "coauthorcs": "CoauthorCSDataset",
    "photo": "AmazonCoBuyPhotoDataset",
}
NAMES = tuple(_DGL_CLASSES)


def from_dgl(name: str, expected_at: Path) -> Contents:
    try:
        # DGL reports its downloads on stdout, which may be carrying JSON.
        with contextlib.redirect_stdout(sys.stderr):
            import dgl.data

            contents = _as_published(name, dgl.data)
    except Exception as error:  # DGL's import and its downloads fail in many ways
        raise DatasetError(
            f"there is no {expected_at}, and dgl.data could not supply it "
            f"({type(error).__name__}: {str(error)[:200]}). Put {expected_at.name} "
            f"(gnn-benchmark's or heterophilous-graphs' layout) in {expected_at.parent.resolve()}, "
            "or name its folder with --data-dir or BIFURDGL_DATA"
        ) from error
    contents.notes.insert(0, "from dgl.data")
    return contents


def _as_published(name: str, data: Any) -> Contents:
    """Undoes DGL's own preparation, so that a name gives the same graph as its npz file."""
    from unittest import mock  # It is slow to import.

    original: Any = getattr(data, _DGL_CLASSES[name])

    # DGL renumbers these graphs and adds reverse edges, so its download is read instead.
    is_archive = issubclass(original, data.gnn_benchmark.GNNBenchmarkDataset)

    # DGL's cache holds its own version, and other programs rely on that.
    class Uncached(original):
        def has_cache(self) -> bool:
            return False

        def process(self) -> None:
            if not is_archive:
                super().process()

        def save(self) -> None:
            pass

    # DGL divides each row of a citation graph's features by its sum, with no option to stop it.
    with mock.patch.object(data.citation_graph, "_preprocess_features", lambda x: x.toarray()):
        dataset = Uncached(verbose=False)
    if is_archive:
        with Path(dataset.raw_path, f"{dataset.name}.npz").open("rb") as file:
            return npz.read(file)
    graph = dataset[0]
    if isinstance(dataset, data.geom_gcn.GeomGCNDataset):
        graph = graph.reverse()  # DGL takes Geom-GCN's first column for the targets.
    return npz.from_arrays(dgl_arrays(graph))
