"""Our drop-in layers against DGL's: on one graph, and on a new graph at every step."""

import functools
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bifurdgl

from . import graphs, rivals
from .entry import Builders, Entry
from .suites import OURS, Cell

HIDDEN = 64
_POOL = 8

# How each layer is made from its class and input width.
_LAYERS: dict[str, Callable[[Any, int], nn.Module]] = {
    "GraphConv": lambda layer, width: layer(width, HIDDEN, activation=nn.functional.relu),
    "SGConv": lambda layer, width: layer(width, HIDDEN, k=2),
    "TAGConv": lambda layer, width: layer(width, HIDDEN, k=2),
    "ChebConv": lambda layer, width: layer(width, HIDDEN, k=3),
    "APPNPConv": lambda layer, width: layer(k=10, alpha=0.1),
    "GCN2Conv": lambda layer, width: layer(width, layer=1, activation=nn.functional.relu),
    "SAGEConv": lambda layer, width: layer(width, HIDDEN, "mean", activation=nn.functional.relu),
    "GINConv": lambda layer, width: layer(nn.Linear(width, HIDDEN), activation=nn.functional.relu),
}


def _modules(name: str, cell: Cell, kind: str, widths: list[int]) -> nn.ModuleList:
    """The contender's layers, holding the parameters that DGL's draw from a fixed seed."""
    torch.manual_seed(0)
    theirs = getattr(rivals.library("dgl.nn"), kind)
    modules = nn.ModuleList(_LAYERS[kind](theirs, width) for width in widths)
    if name == OURS:
        state = modules.state_dict()
        modules = nn.ModuleList(_LAYERS[kind](getattr(bifurdgl.nn, kind), w) for w in widths)
        modules.load_state_dict(state)
    return modules.to(cell.device, getattr(torch, cell.dtype))


def _random(cell: Cell, rows: int, width: int) -> Tensor:
    values = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows + width))
    return values.to(cell.device, getattr(torch, cell.dtype))


def _one_layer(cell: Cell, name: str) -> Entry:
    graph = rivals.dgl_graph(graphs.adjacency(cell.graph), cell.device)
    (layer,) = _modules(name, cell, cell.kind, [cell.width])
    feat, inputs = _random(cell, graph.num_nodes(), cell.width), list(layer.parameters())
    # Wide inputs are raw features, which take no gradient unless nothing else would.
    if cell.width <= HIDDEN or not inputs:
        inputs.append(feat.requires_grad_())
    extra = {"ChebConv": [[2.0]], "GCN2Conv": [feat.detach().flip(0)]}.get(cell.kind, [])
    keeps_width = cell.kind in ("APPNPConv", "GCN2Conv")
    out_grad = _random(cell, len(feat), cell.width if keeps_width else HIDDEN).flip(1)

    def step() -> tuple[Tensor, ...]:
        out = layer(graph, feat, *extra)
        return out.detach(), *torch.autograd.grad(out, inputs, out_grad)

    return Entry(step)


def one_layer(cell: Cell) -> Builders:
    return {name: functools.partial(_one_layer, cell, name) for name in (OURS, "DGL")}


def _molecule_batch(cell: Cell) -> list[Any]:
    """128 chains of 10 to 40 atoms with a few rings each; three layers share the batch."""
    dgl, molecules = rivals.library("dgl"), []
    for atoms in torch.randint(10, 41, (128,)).tolist():
        ids, rings = torch.arange(atoms), torch.randperm(atoms - 5)[: atoms // 10]
        src, dst = torch.cat([ids[:-1], rings]), torch.cat([ids[1:], rings + 5])
        molecules.append(dgl.graph((torch.cat([src, dst, ids]), torch.cat([dst, src, ids]))))
    return [dgl.batch(molecules)] * 3


def _sampled_blocks(cell: Cell) -> list[Any]:
    """Two hops of ten neighbours each around 1,024 seeds."""
    graph = rivals.dgl_graph(graphs.adjacency(cell.graph), "cpu").long()
    sampler = rivals.library("dgl").dataloading.NeighborSampler([10, 10])
    blocks = sampler.sample_blocks(graph, torch.randperm(graph.num_nodes())[:1024])[2]
    for block in blocks:
        for fields in (block.srcdata, block.dstdata, block.edata):
            fields.clear()
    return blocks


def fresh_graphs(cell: Cell) -> Builders:
    @functools.cache
    def pool() -> list[tuple[bytes, Tensor, Tensor]]:
        torch.manual_seed(0)
        rivals.library("dgl").seed(0)
        draw = _molecule_batch if cell.kind == "batches" else _sampled_blocks
        return [
            (
                pickle.dumps(sample),
                _random(cell, sample[0].num_src_nodes(), cell.width),
                _random(cell, sample[-1].num_dst_nodes(), HIDDEN),
            )
            for sample in (draw(cell) for _ in range(_POOL))
        ]

    def build(name: str) -> Entry:
        samples, pending = itertools.cycle(pool()), []
        depth = len(pickle.loads(pool()[0][0]))
        kind = "SAGEConv" if cell.kind == "sage_blocks" else "GraphConv"
        layers = _modules(name, cell, kind, [cell.width] + [HIDDEN] * (depth - 1))
        parameters = list(layers.parameters())

        def before() -> None:
            # As from a loader's worker: new objects, which no contender has seen.
            stored, feat, out_grad = next(samples)
            sample = pickle.loads(stored)
            moved = {id(graph): graph.to(cell.device) for graph in sample}
            pending.append(([moved[id(graph)] for graph in sample], feat, out_grad))

        def step() -> tuple[Tensor, ...]:
            sample, feat, out_grad = pending.pop()
            for layer, graph in zip(layers, sample, strict=True):
                feat = layer(graph, feat)
            return feat.detach(), *torch.autograd.grad(feat, parameters, out_grad)

        return Entry(step, before=before)

    return {name: functools.partial(build, name) for name in (OURS, "DGL")}
