"""Learn each node's distance from a source, on batches of small graphs.

python examples/shortest_paths.py data/graph_properties.npz

For each PART of train, val and test, the file holds each graph's PART_num_nodes and PART_num_edges.
Three arrays are joined over the graphs: PART_edges (E, 2), numbered within each graph; PART_x,
whose first column marks the source; and the distances PART_sssp.

The stack starts past its threshold and has no bias, so a node rests at exactly zero until the
source's signal reaches it. From then on, each layer adds to its state, which counts the steps.
A bias or an input of noise would set every node off at once, so the file's second feature, a
random number, is left out.
"""

import argparse
import math

import dgl
import numpy as np
import torch

from bifurdgl.nn import PolyGNN


def read_graphs(file, part):
    nodes, edges = file[f"{part}_num_nodes"].tolist(), file[f"{part}_num_edges"].tolist()
    ends = torch.from_numpy(file[f"{part}_edges"]).int().split(edges)
    sources = torch.from_numpy(file[f"{part}_x"][:, :1]).float().split(nodes)
    distances = torch.from_numpy(file[f"{part}_sssp"]).float().split(nodes)
    graphs = []
    for count, pairs, source, distance in zip(nodes, ends, sources, distances, strict=True):
        src, dst = torch.cat([pairs, torch.arange(count).int().expand(2, -1).T]).T  # with loops
        graphs.append(graph := dgl.graph((src, dst), num_nodes=count))
        graph.ndata.update(source=source, distance=distance)
    return graphs


def batches(graphs, size):
    return list(dgl.dataloading.GraphDataLoader(graphs, batch_size=size, shuffle=True))


def squared_error(model, batch):
    """The mean within each graph, and then over the graphs."""
    errors = (model(batch, batch.ndata["source"])[:, 0] - batch.ndata["distance"]).square()
    return dgl.ops.segment_reduce(batch.batch_num_nodes(), errors, "mean").mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="an npz archive, laid out as this script says at its top")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--activation", default="tanh")
    parser.add_argument("--frozen", action="store_true", help="do not train the stack")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    with np.load(arguments.file) as file:
        train, val, test = (read_graphs(file, part) for part in ("train", "val", "test"))
    train, (val,), (test,) = batches(train, 64), batches(val, len(val)), batches(test, len(test))

    layer = {"keep": 1.0, "step": 0.2, "period": 2, "channel_filter": True, "norm": "none"}
    angles = 2 * math.pi * torch.rand(32)
    layer |= {
        "activation": arguments.activation,
        "coeffs": torch.stack([angles.cos(), angles.sin()]),
    }
    model = PolyGNN(1, 32, 1, arguments.layers, input_layer="linear", **layer)
    model.stack.requires_grad_(not arguments.frozen)
    optimizer = torch.optim.Adam(model.parameters())
    steps = arguments.epochs * len(train)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps, pct_start=0.1)
    scores = []
    for epoch in range(1, arguments.epochs + 1):
        for index in torch.randperm(len(train)):
            optimizer.zero_grad()
            squared_error(model, train[index]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            scores.append([squared_error(model, batch).log10().item() for batch in (val, test)])
        print(f"epoch {epoch}: validation {scores[-1][0]:.2f}")
    print(f"log10 of the test error, at the best validation epoch: {min(scores)[1]:.2f}")


if __name__ == "__main__":
    main()
