"""Batches, loaders, blocks, heterogeneous graphs, and graphs that change."""

import copy
import gc
import pickle
import sys
import weakref
from functools import partial

import pytest
import torch
from internals import native_teams
from layer_cases import CASES, IDS, NODES, SQUARE, as_dgl, looped_edges, run, width
from samples import assert_matches_reference

from bifurdgl import nn, poly_aggregate, prepare, reference

CPU = torch.device("cpu")


@pytest.fixture
def graph(dgl):
    return as_dgl(dgl, looped_edges())


@pytest.fixture
def blocks(dgl, graph):
    return dgl.dataloading.NeighborSampler([3, 3]).sample(graph, torch.tensor([4, 1, 9]))[2]


def check_aggregate(graph, coeffs=(0.3, 0.5, 0.2)):
    inputs = {"feat": torch.randn(graph.num_src_nodes(), 3), "coeffs": torch.tensor(coeffs)}
    calls = (partial(f, graph) for f in (poly_aggregate, reference.poly_aggregate))
    assert_matches_reference(*calls, inputs, CPU, torch.float64)


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_a_loaders_batch_is_its_graphs_side_by_side(dgl, name, options):
    graphs = [as_dgl(dgl, looped_edges(n), n) for n in (3, 12, 1, 7)]
    for graph in graphs:
        graph.ndata["x"] = torch.randn(graph.num_nodes(), width(options))
    layer, loader = getattr(nn, name)(**options), dgl.dataloading.GraphDataLoader
    outs = [
        torch.cat([run(layer, part, part.ndata["x"]) for part in parts])
        for parts in (loader(graphs, batch_size=3), graphs)
    ]
    torch.testing.assert_close(*outs)


def test_chebconv_reads_the_batch_sizes_on_every_call(dgl):
    batch = dgl.batch([as_dgl(dgl, looped_edges(n), n) for n in (4, 6)])
    ours, theirs, feat = nn.ChebConv(3, 3, 3), dgl.nn.ChebConv(3, 3, 3), torch.randn(10, 3)
    ours.load_state_dict(theirs.state_dict())
    for sizes in ([4, 6], [7, 3]):
        batch.set_batch_num_nodes(torch.tensor(sizes))
        torch.testing.assert_close(ours(batch, feat, [1.2, 2]), theirs(batch, feat, [1.2, 2]))


def test_sampled_subgraphs(dgl, graph):
    check_aggregate(dgl.dataloading.ShaDowKHopSampler([2, 2]).sample(graph, torch.arange(3))[2])
    check_aggregate(dgl.node_subgraph(graph, [9, 2, 10, 0]))


@pytest.mark.parametrize("norm", ["both", "right", "left", "none"])
@pytest.mark.parametrize("sizes", [(9, 2), (2, 9)])
@pytest.mark.parametrize("weighted", [False, True])
def test_graphconv_on_blocks_and_bipartite_graphs(dgl, blocks, norm, sizes, weighted):
    bipartite = dgl.heterograph({("a", "to", "b"): ([0, 1, 1], [2, 0, 4])})
    options = {"norm": norm, "activation": torch.tanh, "allow_zero_in_degree": True}
    layers = nn.GraphConv(*sizes, **options), dgl.nn.GraphConv(*sizes, **options)

    def call(layer, graph, feat, edge_weight=None, **parameters):
        pair = feat, feat.new_zeros(graph.num_dst_nodes(), 1)
        return run(layer, graph, feat if graph.is_block else pair, edge_weight, **parameters)

    for graph in (*blocks, bipartite):
        inputs = {"feat": torch.randn(graph.num_src_nodes(), sizes[0])}
        inputs |= {"weight": torch.randn(sizes) / 3, "bias": torch.randn(sizes[1])}
        inputs |= {"edge_weight": torch.randn(graph.num_edges())} if weighted else {}
        calls = (partial(call, layer, graph) for layer in layers)
        assert_matches_reference(*calls, inputs, CPU, torch.float64)


def test_a_block_allows_one_hop(blocks):
    check_aggregate(blocks[0], (0.4, 0.6))
    feat = torch.randn(blocks[0].num_src_nodes(), 4)
    for layer in (nn.PolyConv(4, 4, order=2), nn.PolyStack(4, 2)):
        with pytest.raises(ValueError, match="ShaDowKHopSampler"):
            layer(blocks[0], feat)


@pytest.mark.parametrize(("name", "options"), CASES[SQUARE], ids=IDS[SQUARE])
def test_the_other_drop_ins_refuse_a_block(dgl, blocks, name, options):
    feat = torch.randn(blocks[0].num_src_nodes(), width(options))
    with pytest.raises(dgl.DGLError, match="ShaDowKHopSampler"):
        run(getattr(nn, name)(**options), blocks[0], feat)


@pytest.mark.parametrize("sampled", [False, True])
def test_heterographconv(dgl, sampled):
    graph = dgl.heterograph(
        {
            ("user", "follows", "user"): ([0, 1, 3], [1, 2, 1]),
            ("user", "plays", "game"): ([0, 2, 3], [0, 1, 1]),
            ("game", "attracts", "user"): ([0, 1], [3, 0]),
        }
    )
    if sampled:
        seeds = {"user": torch.tensor([1, 3]), "game": torch.tensor([1])}
        graph = dgl.to_block(dgl.in_subgraph(graph, seeds), seeds)
    ours, theirs = (
        dgl.nn.HeteroGraphConv({etype: source.GraphConv(4, 3) for etype in graph.etypes})
        for source in (nn, dgl.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    feats = {ntype: torch.randn(graph.num_src_nodes(ntype), 4) for ntype in graph.srctypes}
    results = []
    for model in (ours, theirs):
        out = model(graph, feats)
        sum(part.square().sum() for part in out.values()).backward()
        results.append((out, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="HeteroGraphConv"):
        nn.GraphConv(4, 3)(graph, feats["user"])


def test_a_graph_changed_in_place_is_read_again(graph):
    for change in (
        lambda: graph.add_edges([0, 5], [7, 2]),
        lambda: graph.add_nodes(2),
        lambda: graph.remove_edges([0, 3]),
        lambda: graph.remove_nodes([1]),
    ):
        before = prepare(graph)
        change()
        assert prepare(graph) is not before
        check_aggregate(graph)


def test_backward_uses_the_graph_that_forward_saw(graph):
    feat, original = torch.randn(NODES, 2, requires_grad=True), graph.clone()
    out = poly_aggregate(graph, feat, [0, 1, 1])
    graph.remove_edges(torch.arange(40))
    expected = reference.poly_aggregate(original, feat, [0, 1, 1])
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), feat) for y in (out, expected)))


def test_which_copies_share_the_preparation(dgl, graph):
    size = len(pickle.dumps(graph))
    prepared = prepare(graph)
    assert len(pickle.dumps(graph)) == size
    for shared in (graph, graph.local_var(), copy.copy(graph)):
        assert prepare(shared) is prepared
    copies = copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), graph.int()
    for other in (*copies, dgl.add_self_loop(graph), dgl.reverse(graph), graph.formats("csr")):
        assert prepare(other) is not prepared
        check_aggregate(other)


def test_the_preparation_is_freed_with_the_graph(dgl):
    graph, layer = as_dgl(dgl, looped_edges()), nn.SGConv(2, 2, cached=True)
    layer(graph, torch.ones(NODES, 2))
    prepared = weakref.ref(prepare(graph))
    del graph
    gc.collect()
    assert prepared() is None


def test_a_graph_built_from_compressed_arrays(dgl):
    indptr, indices = torch.tensor([0, 2, 3, 5]), torch.tensor([2, 1, 0, 1, 1])
    graph = dgl.graph(("csc", (indptr, indices, torch.tensor([4, 0, 3, 1, 2]))))
    layers = [source.GraphConv(2, 2, weight=False) for source in (nn, dgl.nn)]
    feat, weights = torch.randn(3, 2), torch.randn(5)
    torch.testing.assert_close(*(layer(graph, feat, edge_weight=weights) for layer in layers))


def test_edge_weights_are_read_on_every_call(graph):
    feat, weights = torch.randn(NODES, 2, requires_grad=True), torch.ones(graph.num_edges())
    for _ in range(2):
        weights.data.uniform_(0.1, 2)  # unseen by the version counter
        outs = [
            aggregate(graph, feat, [0, 1], norm="none", edge_weight=weights)
            for aggregate in (poly_aggregate, reference.poly_aggregate)
        ]
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), feat)) for y in outs))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_aggregate_after_their_parent_has(dgl, threads):
    threads(2)
    graph = as_dgl(dgl, looped_edges(1500), 1500)

    def smooth(feat):
        return poly_aggregate(graph, feat, [0.2, 0.3, 0.5])

    feats = list(torch.randn(4, 1500, 64))
    with native_teams() as teams:
        expected = [smooth(feat) for feat in feats]
    assert teams[-1] == 2, "the parent must hold a pool of threads when it forks"
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader(feats, None, collate_fn=smooth, **options)
    torch.testing.assert_close(list(loader), expected)


def copying_layer(kind):
    """P(A) = 1 and W = 1, so the result is the destinations' own features."""
    layer = kind(1, 1, activation=None, coeffs=[1, 0])
    torch.nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize("kind", [nn.PolyConv, nn.PolyStack])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_blocks_destinations_need_not_be_its_first_sources(dgl, kind, prepared):
    block = dgl.to_block(dgl.graph(([2, 3, 4], [0, 1, 1])), [0, 1], include_dst_in_src=False)
    feat = torch.arange(10.0, 15.0).unsqueeze(1)
    pair = feat[block.srcdata[dgl.NID]], feat[block.dstdata[dgl.NID]]
    graph = prepare(block) if prepared else block
    assert copying_layer(kind)(graph, pair).flatten().tolist() == [10, 11]
    mean = poly_aggregate(graph, pair, [1, 2], norm="right")
    assert mean.flatten().tolist() == [10 + 2 * 12, 11 + 2 * 13.5]
    with pytest.raises(ValueError, match="feat must be a pair"):
        copying_layer(kind)(graph, pair[0])
    with pytest.raises(ValueError, match=r"destinations' feat must have shape \(2, 1\)"):
        copying_layer(kind)(graph, (pair[0], pair[0]))


def test_a_bipartite_graph_takes_a_pair(dgl):
    graph = dgl.heterograph({("a", "to", "b"): ([0, 1], [1, 0])})
    pair = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])
    assert poly_aggregate(graph, pair, [1, 1]).tolist() == [12, 21]
    with pytest.raises(ValueError, match="feat must be a pair"):
        poly_aggregate(graph, pair[0], [1, 1])


@pytest.mark.parametrize("block_first", [False, True])
def test_a_block_and_the_graph_made_of_it_are_told_apart(dgl, blocks, block_first):
    block, layer = blocks[0], nn.PolyConv(2, 2)
    plain, feat = dgl.block_to_graph(block), torch.randn(block.num_src_nodes(), 2)
    assert plain._graph is block._graph
    for graph in (block, plain) if block_first else (plain, block):
        nn.GraphConv(2, 2)(graph, feat)
    expected = reference.poly_stack(block, feat, layer.weight[None], layer.coeffs[None])
    torch.testing.assert_close(layer(block, feat), expected)
    with pytest.raises(ValueError, match="feat must be a pair"):
        layer(plain, feat)


def test_a_distributed_graph_is_told_what_to_pass(dgl):
    graph = object.__new__(dgl.distributed.DistGraph)
    with pytest.raises(TypeError, match="got DistGraph; pass its sampled blocks"):
        nn.GraphConv(2, 2)(graph, torch.ones(3, 2))
