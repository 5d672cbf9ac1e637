"""Each kind of graph reads as the same matrix, and a DGL graph's Adjacency is cached safely."""

import copy
import gc
import pickle
import weakref

import pytest
import scipy.sparse
import torch
from samples import awkward_edges

from bifurdgl import poly_aggregate, prepare, reference, release_workspaces
from bifurdgl.nn import PolyStack
from bifurdgl.runtime import workspace

EDGES = awkward_edges()
FEAT = torch.randn(61, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
COEFFS = [0.2, 0.5, 0.3]


def assert_same_matrix(graph, **options):
    expected = reference.poly_aggregate(EDGES, FEAT, COEFFS, **options)
    torch.testing.assert_close(poly_aggregate(graph, FEAT, COEFFS), expected)


@pytest.fixture
def graph(dgl):
    return dgl.graph(tuple(EDGES.clone()), num_nodes=61)


@pytest.mark.parametrize("norm", ["both", "right", "left", "none"])
@pytest.mark.parametrize("idtype", [torch.int32, torch.int64])
def test_the_matrix_is_graphconvs(dgl, graph, norm, idtype):
    graph = graph.astype(idtype)
    conv = dgl.nn.GraphConv(3, 3, norm, weight=False, bias=False, allow_zero_in_degree=True)
    for aggregate in (poly_aggregate, reference.poly_aggregate):
        torch.testing.assert_close(aggregate(graph, FEAT, [0, 1], norm=norm), conv(graph, FEAT))


@pytest.mark.parametrize("only", ["coo", "csr", "csc"])
def test_edge_weights_follow_edge_ids_in_any_dgl_format(graph, only):
    restricted, weight = graph.formats(only), torch.rand(EDGES.shape[1], dtype=torch.float64)
    out = poly_aggregate(restricted, FEAT, COEFFS, edge_weight=weight)
    torch.testing.assert_close(
        out, reference.poly_aggregate(EDGES, FEAT, COEFFS, edge_weight=weight)
    )
    assert restricted.formats() == {"created": [only], "not created": []}


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "lil"])
def test_scipy_rows_are_sources_and_values_are_weights(layout):
    weight = torch.rand(EDGES.shape[1], dtype=torch.float64)
    matrix = scipy.sparse.coo_matrix((weight.numpy(), tuple(EDGES.numpy())), (61, 61))
    assert_same_matrix(matrix.asformat(layout), edge_weight=weight)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_torch_sparse_rows_are_sources(layout):
    matrix = torch.sparse_coo_tensor(EDGES, torch.ones(EDGES.shape[1]), (61, 61)).coalesce()
    assert_same_matrix(matrix.to_sparse(layout=layout))


def test_a_deep_stack_brings_scattered_communities_together_and_leaves_ordered_ones():
    def renumbered(ids):
        edges = torch.cat([torch.cartesian_prod(clique, clique) for clique in ids.view(-1, 8)]).T
        return prepare(edges).entries(edges.device).pattern.renumbered()

    pattern = renumbered(torch.randperm(1200)).entries.pattern
    assert torch.equal(pattern.col // 8, pattern.row_of_each_entry().int() // 8)
    assert renumbered(torch.arange(1200)) is None


def test_a_weighted_matrix_first_seen_under_a_transform_stays_usable():
    matrix = scipy.sparse.coo_matrix(([2.0, 3.0], ([0, 1], [1, 0])))
    adjacency, feat = prepare(matrix, norm="none"), torch.ones(2)
    for _ in range(2):
        grad = torch.func.grad(lambda x: poly_aggregate(adjacency, x, [0, 1]).sum())(feat)
        torch.testing.assert_close(grad, feat)
    torch.testing.assert_close(poly_aggregate(adjacency, feat, [0, 1]), feat)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_edges_that_come_row_by_row_are_read_and_checked(dtype):
    for dst, has_empty_row in (([1, 1, 3, 3, 3], True), ([0, 1, 2, 3, 4], False)):
        edges, feat = torch.tensor([[4, 0, 2, 2, 1], dst], dtype=dtype), torch.randn(5, 2)
        graph, weight = prepare(edges, num_nodes=5), torch.rand(5)
        assert graph.has_zero_in_degree == has_empty_row
        torch.testing.assert_close(
            poly_aggregate(graph, feat, [0, 1], edge_weight=weight),
            reference.poly_aggregate(edges, feat, [0, 1], edge_weight=weight),
        )
    for edges in ([[0, 0], [-1, 0]], [[0, 0], [0, 5]], [[0, 5], [0, 1]], [[-1, 0], [0, 1]]):
        with pytest.raises(ValueError, match="ids must lie in"):
            prepare(torch.tensor(edges, dtype=dtype), num_nodes=5)


def test_negative_and_zero_weights_stay_finite():
    pair, weight = torch.tensor([[0, 1], [1, 0]]), torch.tensor([-4.0, 0.0], requires_grad=True)
    out = poly_aggregate(pair, torch.tensor([1.0, 2.0]), [0, 1], edge_weight=weight)
    assert out.tolist() == [0, -1]
    assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()


def test_an_adjacency_pickles_and_outlives_its_edges():
    edges = EDGES.int()
    adjacency = prepare(edges, num_nodes=61)
    edges.fill_(10**6)
    assert_same_matrix(adjacency)
    assert_same_matrix(pickle.loads(pickle.dumps(adjacency)))


def test_a_graph_keeps_its_adjacency_and_its_copies_do_not(graph):
    adjacency = prepare(graph)
    with graph.local_scope():
        assert prepare(graph) is adjacency
    for other in (graph.clone(), copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert prepare(other) is not adjacency


def test_changing_a_graph_drops_its_adjacency_but_not_backwards(graph):
    feat = FEAT.clone().requires_grad_()
    out = poly_aggregate(graph, feat, COEFFS)
    graph.add_edges(60, 1)
    (expected,) = torch.autograd.grad(reference.poly_aggregate(EDGES, feat, COEFFS).sum(), feat)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), feat)[0], expected)
    changed = reference.poly_aggregate(torch.stack(graph.edges()), FEAT, COEFFS)
    torch.testing.assert_close(poly_aggregate(graph, FEAT, COEFFS), changed)


def test_the_adjacency_is_freed_with_its_graph_without_a_collection(dgl):
    graph = dgl.graph(tuple(EDGES), num_nodes=61)
    poly_aggregate(graph, FEAT.clone().requires_grad_(), COEFFS).sum().backward()
    adjacency = weakref.ref(prepare(graph))
    rowptr = weakref.ref(adjacency().entries(FEAT.device).pattern.rowptr)
    gc.disable()
    try:
        del graph
        assert adjacency() is None and rowptr() is None
    finally:
        gc.enable()


def test_a_first_call_in_inference_mode_does_not_spoil_training(graph):
    stack = PolyStack(3, 2).double()
    with torch.inference_mode():
        expected = stack(graph, FEAT)
    out = stack(graph, FEAT)
    out.sum().backward()
    assert torch.equal(out, expected) and stack.weight.grad.any()


def test_workspaces_are_reused_bounded_and_given_back():
    graph = prepare(EDGES, num_nodes=61)
    release_workspaces()

    def step(layers):
        PolyStack(64, layers)(graph, torch.randn(61, 64)).sum().backward()
        return {block.address: block.size for block in workspace.idle_blocks()}

    assert step(40) == step(40) != {}
    for layers in range(41, 60):
        idle = step(layers)
    assert sum(idle.values()) <= 2 * (2 * 59 * 61 * 64 * 4)
    release_workspaces()
    assert not workspace.idle_blocks()


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("norm", ["both", "right", "left"])
def test_threads_share_the_preparation_of_a_graph(threads, count, norm):
    threads(count)
    edges = torch.randint(10, 900, (2, 100_003), generator=torch.Generator().manual_seed(0))
    edges[1, ::2] = 450  # a hub that spans several threads' runs
    graph = prepare(edges, num_nodes=1000)
    assert graph.has_zero_in_degree
    assert torch.equal(graph.entries(graph.device).order.long(), edges[1].argsort(stable=True))
    feat, results = torch.randn(1000, 2, dtype=torch.float64, requires_grad=True), []
    for aggregate, given in ((poly_aggregate, graph), (reference.poly_aggregate, edges)):
        out = aggregate(given, feat, COEFFS, norm=norm)
        results.append((out, *torch.autograd.grad(out, feat, feat)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm", ["both", "right", "left"])
@pytest.mark.parametrize(
    ("dtype", "logit"), [(torch.float32, -62), (torch.float32, -85), (torch.float64, -600)]
)
def test_nodes_joined_by_closed_gates_have_no_gradient(norm, dtype, logit):
    logits = torch.full((2,), logit, dtype=dtype, requires_grad=True)
    pair, feat = torch.tensor([[0, 1], [1, 0]]), torch.tensor([1.0, 2.0], dtype=dtype)
    out = poly_aggregate(pair, feat, [0, 1], norm=norm, edge_weight=logits.sigmoid())
    torch.testing.assert_close(out, feat.flip(0))
    assert torch.autograd.grad(out.sum(), logits)[0].abs().max() < 1e-12


@pytest.mark.parametrize("size", [3e38, 1e-42])
def test_the_size_of_the_weights_does_not_change_a_normalised_matrix(size):
    weight = torch.full((EDGES.shape[1],), size)
    out = poly_aggregate(EDGES, FEAT.float(), COEFFS, edge_weight=weight)
    torch.testing.assert_close(out, poly_aggregate(EDGES, FEAT.float(), COEFFS))
