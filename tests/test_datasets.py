import contextlib
import gzip
import io
import pickle
import sys
import tracemalloc
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.io
from scipy import sparse
from text_files import STORED, named_edges, write

from bifurdgl.datasets import DatasetError, contextual_block_model, convert, load, minesweeper

MATRIX = np.array([[0, 2, 0, 0], [0, 0, 0.5, 0], [3, 1, 4, 0], [0, 0, 0, 0]], np.float32)
FEATURES = np.arange(8, dtype=np.float32).reshape(4, 2)
MASKS = {
    f"{part}_mask": np.eye(4, dtype=bool)[i] for i, part in enumerate(("train", "val", "test"))
}


def csr_arrays(prefix, dense):
    matrix = sparse.csr_matrix(dense)
    parts = ("data", "indices", "indptr", "shape")
    return {f"{prefix}_{part}": getattr(matrix, part) for part in parts}


def save_npz(folder, **changes):
    arrays = csr_arrays("adj", MATRIX) | csr_arrays("attr", FEATURES) | MASKS
    np.savez(folder / "g.npz", **(arrays | {"labels": [5, 9, 5, -1]} | changes))
    return folder / "g.npz"


def save_dgl(folder, formats=None):
    dgl, torch = pytest.importorskip("dgl"), pytest.importorskip("torch")
    sources, targets = (ends[[2, 0, 4, 1, 3]] for ends in MATRIX.nonzero())
    graph = dgl.graph((torch.tensor(sources), torch.tensor(targets)), num_nodes=4)
    graph.edata["weight"] = torch.tensor(MATRIX[sources, targets])
    fields = MASKS | {"feat": FEATURES, "label": [5, 9, 5, -1]}
    graph.ndata.update({name: torch.tensor(value) for name, value in fields.items()})
    dgl.save_graphs(str(folder / "g.bin"), graph, {"y": torch.ones(1)}, formats=formats)
    return folder / "g.bin"


def save_mtx(folder):
    scipy.io.mmwrite(folder / "g.mtx", sparse.coo_matrix(MATRIX))
    return folder / "g.mtx"


def check_sample(dataset):
    np.testing.assert_array_equal(dataset.adjacency.toarray(), MATRIX)
    np.testing.assert_array_equal(dataset.features, FEATURES)
    assert dataset.labels.tolist() == [0, 1, 0, -1]
    assert dataset.class_names.tolist() == [5, 9]
    assert [part.tolist() for part in dataset.splits["file"][0]] == [[0], [1], [2]]


def test_csr_archive(tmp_path):
    check_sample(load(save_npz(tmp_path), **STORED))


@pytest.mark.parametrize("formats", [None, "csr", "csc"])
def test_dgl_file(tmp_path, formats):
    check_sample(load(save_dgl(tmp_path, formats), **STORED))


def test_dgl_file_with_several_types_or_graphs_is_refused(tmp_path):
    dgl = pytest.importorskip("dgl")
    path = str(tmp_path / "g.bin")
    dgl.save_graphs(path, dgl.heterograph({("a", "likes", "b"): ([0], [1])}))
    with pytest.raises(DatasetError, match="to_homogeneous"):
        load(path)
    dgl.save_graphs(path, [dgl.graph(([0], [1]))] * 2)
    with pytest.raises(DatasetError, match="one graph, got 2"):
        load(path)


def test_edge_array_archive(tmp_path):
    masks = {f"{name}s": np.stack([mask, mask[::-1]]) for name, mask in MASKS.items()}
    np.savez(tmp_path / "g.npz", edges=[[0, 1], [2, 1]], node_features=FEATURES, **masks)
    dataset = load(tmp_path / "g.npz", **STORED)
    assert (dataset.num_nodes, named_edges(dataset)) == (4, {("0", "1"): 1, ("2", "1"): 1})
    assert [split.train.tolist() for split in dataset.splits["file"]] == [[0], [3]]


@pytest.mark.parametrize("layout", [sparse.coo_matrix, np.array])
@pytest.mark.parametrize("matrix", [MATRIX, MATRIX + MATRIX.T])
def test_matrix_market(tmp_path, layout, matrix):
    scipy.io.mmwrite(tmp_path / "g.mtx", layout(matrix))
    dataset = load(tmp_path / "g.mtx", **STORED)
    np.testing.assert_array_equal(dataset.adjacency.toarray(), matrix)
    assert dataset.node_names.tolist() == [1, 2, 3, 4]


def test_directions_and_loops(tmp_path):
    path = save_npz(tmp_path)
    expected = np.maximum(MATRIX, MATRIX.T)
    np.fill_diagonal(expected, 1)
    dataset = load(path)
    np.testing.assert_array_equal(dataset.adjacency.toarray(), expected)
    for phrase in ("4 nodes", "read 5 edges", "adding 2 reverse", "raised 1 ", "of 1 stored"):
        assert phrase in dataset.statement
    bare = load(path, direction="reversed", loops="none", weights=False).adjacency.toarray()
    np.testing.assert_array_equal(bare, (MATRIX.T > 0) & ~np.eye(4, dtype=bool))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adj_shape": [10**12, 10**12]}, "adj_shape"),
        ({"adj_shape": [10**9, 10**9]}, "adj_indptr"),
        ({"adj_indices": [1, 2, 0, 1, 9]}, "adj_indices"),
        ({"adj_indptr": [0, 3, 2, 5, 5]}, "adj_indptr"),
        ({"attr_shape": [4, 10**9]}, "features: expected shape"),
        ({"attr_data": [np.nan] * 7}, "finite"),
        ({"labels": [0, 1]}, "labels: expected shape"),
        ({"labels": np.array([{}] * 4)}, "pickled"),
        ({"val_mask": [True]}, "split masks"),
    ],
)
def test_bad_archives(tmp_path, changes, message):
    with pytest.raises(DatasetError, match=message):
        load(save_npz(tmp_path, **changes))


def test_absurd_declared_sizes(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<i8", "fortran_order": False, "shape": (10**12, 2)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "g.npz", "w") as archive:
        archive.writestr("edges.npy", header.getvalue())
    with pytest.raises(DatasetError, match=r"more than fits|truncated"):
        load(tmp_path / "g.npz")
    banner = "%%MatrixMarket matrix coordinate pattern general\n"
    for sizes, message in [(f"3 3 {10**12}", "more than"), (f"{10**9} {10**9} 1", "lack an edge")]:
        with pytest.raises(DatasetError, match=message):
            load(write(tmp_path, f"{banner}{sizes}\n1 2\n", "g.mtx"))


@pytest.mark.parametrize(("save", "tries"), [(save_npz, 100), (save_mtx, 3), (save_dgl, 1)])
def test_damaged_files_never_crash(tmp_path, save, tries):
    path = save(tmp_path)
    data, random = path.read_bytes(), np.random.default_rng(0)
    start = 4096 if save is save_dgl else 20
    for length in random.integers(start, len(data) - 40 * (save is not save_mtx) - 9, tries):
        path.write_bytes(data[:length])
        with pytest.raises(DatasetError):
            load(path)
    for position in random.integers(start, len(data), 2 * tries):
        path.write_bytes(data[:position] + b"\x7f" + data[position + 1 :])
        with contextlib.suppress(DatasetError):
            load(path).adjacency.check_format()


def test_a_library_that_crashes_gives_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "__file__", write(tmp_path, "import os; os.abort()", "crash.py"))
    with pytest.raises(DatasetError, match="Matrix Market file: it is truncated or damaged"):
        load(save_mtx(tmp_path))


def test_names(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    monkeypatch.setenv("BIFURDGL_DATA", str(tmp_path))
    with pytest.raises(DatasetError, match=r"Error.*Put cora\.npz .* in .*--data-dir"):
        load("cora")
    with pytest.raises(DatasetError, match="one of the names texas"):
        load("kora")
    save_npz(tmp_path).rename(tmp_path / "cora.npz")
    check_sample(load("Cora", **STORED))


@pytest.fixture
def dgl_downloads(tmp_path, monkeypatch):
    """The folder where DGL looks for what it has downloaded. Its own classes then read that."""
    dgl = pytest.importorskip("dgl")
    monkeypatch.setenv("DGL_DOWNLOAD_DIR", str(tmp_path))
    monkeypatch.setattr(dgl.data.DGLDataset, "_download", lambda self: None)
    monkeypatch.setattr(dgl.data.DGLDataset, "raw_path", str(tmp_path))
    return tmp_path


def test_dgls_geom_gcn_graphs_keep_their_direction(dgl_downloads):
    rows = [f"{i}\t{a},{b}\t{i % 2}\n" for i, (a, b) in enumerate(FEATURES)]
    write(dgl_downloads, "".join(["header\n", *rows]), "out1_node_feature_label.txt")
    rows = [f"{u}\t{v}\n" for u, v in np.argwhere(MATRIX)]
    write(dgl_downloads, "".join(["header\n", *rows]), "out1_graph_edges.txt")
    for index in range(10):
        np.savez(dgl_downloads / f"texas_split_0.6_0.2_{index}.npz", **MASKS)
    dataset = load("texas", data_dir=dgl_downloads, **STORED)
    np.testing.assert_array_equal(dataset.adjacency.toarray(), MATRIX > 0)
    np.testing.assert_array_equal(dataset.features, FEATURES)
    assert (dataset.labels.tolist(), len(dataset.splits["file"])) == ([0, 1, 0, 1], 10)


def test_dgls_gnn_benchmark_graphs_keep_their_order_and_direction(dgl_downloads):
    save_npz(dgl_downloads).rename(dgl_downloads / "amazon_co_buy_photo.npz")
    check_sample(load("photo", data_dir=dgl_downloads, **STORED))


def test_dgls_citation_graphs_keep_their_features_and_its_cache(dgl_downloads):
    features = np.random.default_rng(0).integers(1, 9, (510, 3)).astype("f")
    labels, ring = np.eye(2)[np.arange(510) % 2], {i: [(i + 1) % 510] for i in range(510)}
    parts = {"graph": ring}
    for prefix, rows in (("", slice(2)), ("all", slice(508)), ("t", slice(508, None))):
        parts |= {f"{prefix}x": sparse.csr_matrix(features[rows]), f"{prefix}y": labels[rows]}
    for name, part in parts.items():
        (dgl_downloads / f"ind.pubmed.{name}").write_bytes(pickle.dumps(part))
    write(dgl_downloads, "508\n509\n", "ind.pubmed.test.index")
    before = set(dgl_downloads.rglob("*"))
    np.testing.assert_array_equal(load("pubmed", data_dir=dgl_downloads).features, features)
    assert set(dgl_downloads.rglob("*")) == before


def test_block_model():
    dataset = contextual_block_model()
    edges = sparse.triu(dataset.adjacency, 1)
    assert dataset.features.shape == (2708, 1433)
    assert 5200 < edges.nnz <= 5278
    assert np.mean(dataset.labels[edges.row] == dataset.labels[edges.col]) == pytest.approx(
        0.8, 0.03
    )
    assert (contextual_block_model().features != dataset.features).nnz == 0
    assert (contextual_block_model(seed=1).adjacency != dataset.adjacency).nnz > 0


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csr_array])
def test_scipys_own_archives(tmp_path, kind, layout):
    sparse.save_npz(tmp_path / "g.npz", kind(MATRIX).asformat(layout))
    dataset = load(tmp_path / "g.npz", **STORED)
    np.testing.assert_array_equal(dataset.adjacency.toarray(), MATRIX)
    assert "ignored" not in dataset.statement


@pytest.mark.parametrize("key", ["edge_weights", "edge_weight", "weights"])
def test_an_archives_weights_and_names_are_read_and_the_rest_is_reported(tmp_path, key):
    names = np.array([b"al", "Zoë".encode()])
    arrays = {key: [2, 0.5], "node_names": names, "labels": names, "year": [1, 2]}
    np.savez(tmp_path / "g.npz", edges=[[0, 1], [1, 0]], **arrays)
    dataset = load(tmp_path / "g.npz", **STORED)
    assert named_edges(dataset) == {("al", "Zoë"): 2, ("Zoë", "al"): 0.5}
    assert dataset.class_names.tolist() == ["Zoë", "al"]
    assert "ignored arrays ['year']" in dataset.statement


@pytest.mark.parametrize("labels", [[0.5, 1, np.nan, 2], [[1, 0], [1, 1], [0, 0], [0, 1]]])
def test_an_archives_real_or_several_labels_are_targets(tmp_path, labels):
    dataset = load(save_npz(tmp_path, labels=labels))
    assert dataset.labels is None
    np.testing.assert_array_equal(dataset.targets, np.reshape(labels, (4, -1)))


def test_a_node_table_of_labels_keeps_the_archives_features_and_splits(tmp_path):
    nodes = write(tmp_path, "id,label\n2,a\n0,b\n3,a\n1,b\n")
    dataset = load(save_npz(tmp_path), nodes=nodes)
    np.testing.assert_array_equal(dataset.features, FEATURES[[2, 0, 3, 1]])
    assert [part.tolist() for part in dataset.splits["file"][0]] == [[1], [3], [0]]


def test_several_numbers_on_each_dgl_edge_are_refused_by_name(tmp_path):
    dgl, torch = pytest.importorskip("dgl"), pytest.importorskip("torch")
    graph = dgl.graph(([1, 0, 2], [2, 1, 0]))
    graph.edata["weight"] = torch.ones(3, 2)
    dgl.save_graphs(str(tmp_path / "g.bin"), graph, formats="csc")
    with pytest.raises(DatasetError, match=r"edge weights: expected shape \(3,\), got \(3, 2\)"):
        load(tmp_path / "g.bin")


def with_peak_memory(function, *arguments, **options):
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_board_needs_little_more_memory_than_its_edges():
    board, peak = with_peak_memory(minesweeper, 200, 300)
    assert peak < 2 * (board.adjacency.data.nbytes + board.adjacency.indices.nbytes)
    splits = board.splits["file"]
    assert [len(split.train) for split in splits] == [30_000] * 10
    np.testing.assert_array_equal(splits[8:][1].test, splits[-1].test)


def save_features(folder, features, save=np.savez):
    save(folder / "g.npz", edges=[[0, 1], [1, 2]], node_features=features)
    return folder / "g.npz"


@pytest.mark.parametrize("share", [1, 0.01])
def test_mapping_allocates_far_less_than_the_features(tmp_path, share):
    features = np.random.default_rng(0).random((4000, 2000), np.float32)
    features[features > share] = 0
    path = save_features(tmp_path, features)
    dataset, peak = with_peak_memory(load, path, mapped=True)
    assert peak < features.nbytes / 6  # A mask of the features would take a quarter.
    assert isinstance(dataset.features, np.memmap if share == 1 else sparse.csr_matrix)
    assert np.array_equal(dataset.features if share == 1 else dataset.features.toarray(), features)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f8"])
def test_mapped_features_keep_their_dtype_and_are_read_only(tmp_path, dtype):
    path = save_features(tmp_path, FEATURES.astype(dtype))
    dataset, in_memory = load(path, mapped=True), load(path)
    assert (dataset.features.dtype, dataset.features.flags.writeable) == (dtype, False)
    np.testing.assert_array_equal(dataset.features, in_memory.features)
    assert dataset.notes == (*in_memory.notes, "mapped the features")


@pytest.mark.parametrize(
    "case", ["deflated", "gzip", "fortran", "big-endian", "gaps", "table", "no mmap"]
)
def test_features_that_cannot_be_mapped_are_read(tmp_path, monkeypatch, case):
    if case == "no mmap":
        monkeypatch.setattr("mmap.mmap", Mock(side_effect=OSError("No such device")))
    features = {
        "fortran": np.asfortranarray(FEATURES),
        "big-endian": FEATURES.astype(">f4"),
        "gaps": np.where(FEATURES == 3, np.nan, FEATURES),
    }.get(case, FEATURES)
    path = save_features(
        tmp_path, features, np.savez_compressed if case == "deflated" else np.savez
    )
    if case == "gzip":
        path.write_bytes(gzip.compress(path.read_bytes()))
    nodes = write(tmp_path, "id,label\n2,a\n0,b\n3,a\n1,b\n") if case == "table" else None
    dataset, in_memory = load(path, nodes=nodes, mapped=True), load(path, nodes=nodes)
    assert (type(dataset.features), dataset.notes) == (np.ndarray, in_memory.notes)
    np.testing.assert_array_equal(dataset.features, in_memory.features)


def test_bad_features_are_refused_when_mapped(tmp_path):
    features = np.ones((4, 9000))
    data = (path := save_features(tmp_path, features)).read_bytes()
    flipped = data[:-9000] + b"\1" + data[-8999:]
    for damaged in (data[:-9000], data[:9000] + data[18000:], flipped):
        path.write_bytes(damaged)
        with pytest.raises(DatasetError):
            load(path, mapped=True)
    with zipfile.ZipFile(io.BytesIO(data)) as whole, zipfile.ZipFile(path, "w") as cut:
        cut.writestr("node_features.npy", whole.read("node_features.npy")[:-8])
        cut.writestr("edges.npy", whole.read("edges.npy"))
    with pytest.raises(DatasetError, match="truncated"):
        load(path, mapped=True)
    with pytest.raises(DatasetError, match=r"finite float32 numbers, got 1e\+300"):
        load(save_features(tmp_path, features * 1e300), mapped=True)


def test_matrix_market_from_network_repository(tmp_path):
    text = b"%MatrixMarket matrix coordinate integer symmetric \r\n% note\r\n3 3 1\r\n\r\n3 1 1.5"
    (tmp_path / "g.mtx.gz").write_bytes(gzip.compress(text))
    dataset = load(tmp_path / "g.mtx.gz", **STORED)
    assert (dataset.name, named_edges(dataset)) == ("g", {("3", "1"): 1.5, ("1", "3"): 1.5})
    (tmp_path / "g.mtx").write_bytes(text.replace(b"1.5", b"1,5"))
    with pytest.raises(DatasetError, match="got ','"):
        load(tmp_path / "g.mtx")
