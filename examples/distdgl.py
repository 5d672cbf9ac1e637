"""Train drop-ins on blocks from DistDGL's sampler, with two servers and two trainers on 127.0.0.1.

python examples/distdgl.py

It needs Linux. DistDGL expects a host for each partition, and names its shared memory alike for
all of them. So the servers here share no memory and hold only edges. Trainers hold the features.
"""

import os
import socket
import tempfile
from pathlib import Path

import dgl
import torch
import torch.distributed as dist
from communities import community_graph

from bifurdgl.nn import SAGEConv

PARTS, NAME = 2, "communities"


class Model(torch.nn.Module):
    def __init__(self, in_feats, classes, width=32):
        super().__init__()
        self.hidden = SAGEConv(in_feats, width, "mean", activation=torch.relu)
        self.head = SAGEConv(width, classes, "mean")

    def forward(self, blocks, feat):
        return self.head(blocks[1], self.hidden(blocks[0], feat))


def train(rank, graph, feat, label, is_train):
    book, sampler = graph.get_partition_book(), dgl.dataloading.NeighborSampler([10, 10])

    def batches(mask):
        share = dgl.distributed.node_split(mask, book)
        return dgl.dataloading.DistNodeDataLoader(
            graph, share, sampler, batch_size=64, shuffle=True
        )

    model = Model(feat.shape[1], int(label.max()) + 1)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loader, remote, correct = batches(is_train), 0, 0
    with parallel.join():  # one trainer may have a batch more than the other
        for _ in range(5):
            for inputs, seeds, blocks in loader:
                optimizer.zero_grad()
                logits = parallel(blocks, feat[inputs])
                torch.nn.functional.cross_entropy(logits, label[seeds]).backward()
                optimizer.step()
                remote += int((book.nid2partid(blocks[0].dstdata[dgl.NID]) != rank).sum())
    print(f"trainer {rank} sampled around {remote} nodes of another partition")

    with torch.no_grad():
        for inputs, seeds, blocks in batches(~is_train):
            correct += (model(blocks, feat[inputs]).argmax(1) == label[seeds]).sum()
    dist.reduce(correct, dst=0)
    if rank == 0:
        print(f"test accuracy {correct / (~is_train).sum():.3f}")


def run_process(index, folder, ndata):
    """The first processes serve a partition each, and the others train."""
    rank, addresses, config = index % PARTS, f"{folder}/addresses.txt", f"{folder}/{NAME}.json"
    if index < PARTS:
        server = dgl.distributed.DistGraphServer(
            rank, addresses, 1, PARTS, config, disable_shared_mem=True
        )
        server.start()  # returns when the trainers have left
        return
    dgl.distributed.initialize(addresses)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=PARTS)
    book = dgl.distributed.load_partition_book(config, rank)[0]
    train(rank, dgl.distributed.DistGraph(NAME, gpb=book), *ndata)
    dist.destroy_process_group()
    dgl.distributed.exit_client()


def main():
    os.environ.update(DGL_DIST_MODE="distributed", GLOO_SOCKET_IFNAME="lo")
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    dgl.utils.set_num_threads(1)
    torch.manual_seed(0)
    graph = community_graph()
    ndata = [graph.ndata.pop(key) for key in ("feat", "label", "train")]
    with tempfile.TemporaryDirectory() as folder:
        order, _ = dgl.distributed.partition_graph(graph, NAME, PARTS, folder, return_mapping=True)
        probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(PARTS)]
        with Path(folder, "addresses.txt").open("w") as addresses:
            for probe in probes:
                print(*probe.getsockname(), file=addresses)
                probe.close()
        # If one process fails, or this one ends, torch stops the others.
        arguments = folder, [values[order] for values in ndata]
        torch.multiprocessing.start_processes(
            run_process, arguments, nprocs=2 * PARTS, daemon=True, start_method="fork"
        )


if __name__ == "__main__":
    main()
