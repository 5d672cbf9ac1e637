"""What the tests of the readers share."""

STORED = {"direction": "stored", "loops": "stored"}


def write(folder, text, name="edges.txt"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def named_edges(dataset):
    edges, names = dataset.adjacency.tocoo(), [str(name) for name in dataset.node_names]
    return {
        (names[u], names[v]): w for u, v, w in zip(edges.row, edges.col, edges.data, strict=True)
    }
