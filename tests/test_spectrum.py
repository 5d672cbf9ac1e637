import math

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import bifurdgl
from bifurdgl import dominant_mode, filters, reference
from bifurdgl.spectrum import ConvergenceError, Filter, Spectrum, lanczos
from bifurdgl.spectrum import mode as mode_module
from bifurdgl.spectrum.filter import random_like


def both_ways(edges):
    return torch.cat([edges, edges.flip(0)], 1)


def chain(nodes):
    return torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])


def assert_dominant(graph, nodes, coeffs, device="cpu", **options):
    identity = torch.eye(nodes, dtype=torch.float64)
    dense = reference.poly_aggregate(graph, identity, coeffs, **options)
    mode = dominant_mode(graph, coeffs, num_nodes=nodes, device=device, **options)
    radius = float(torch.linalg.eigvals(dense).abs().max())
    assert abs(mode.value) == pytest.approx(radius, rel=1e-4, abs=1e-12)
    assert mode.vector.device.type == torch.device(device).type
    vector = mode.vector.cpu()
    residual = float((dense.to(vector.dtype) @ vector - mode.value * vector).norm())
    assert float(vector.norm()) == pytest.approx(1)
    assert residual == pytest.approx(mode.residual, abs=1e-10 * max(radius, 1))
    assert residual <= 1e-3 * radius + 1e-12


GRAPHS = {
    "one node": nx.empty_graph(1),
    "one loop": nx.Graph([(0, 0)]),
    "one edge": nx.path_graph(2),
    "edgeless": nx.empty_graph(5),
    "grid": nx.grid_2d_graph(6, 7),
    "star": nx.star_graph(90),
    "disconnected": nx.disjoint_union_all([nx.cycle_graph(9), nx.path_graph(4), nx.empty_graph(3)]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_small_graphs_on_every_backend(name, device):
    matrix = nx.to_scipy_sparse_array(GRAPHS[name])
    for coeffs in [(0, 1), (1, -1), (1, 0.3, -1.5)]:
        assert_dominant(matrix, matrix.shape[0], coeffs, device)


@given(
    nodes=st.integers(1, 180),
    seed=st.integers(0, 1000),
    order=st.integers(0, 5),
    norm=st.sampled_from(["both", "right", "left", "none"]),
    basis=st.sampled_from(["monomial", "chebyshev", "bernstein"]),
    weights=st.sampled_from([None, torch.rand, torch.randn]),
    directed=st.booleans(),
)
def test_matches_dense_eigenvalues(nodes, seed, order, norm, basis, weights, directed):
    torch.manual_seed(seed)
    edges = torch.randint(nodes, (2, (4 if directed else 1 + seed % 3) * nodes))
    weight = None if weights is None else weights(edges.shape[1]).double()
    if not directed:
        edges, weight = both_ways(edges), None if weight is None else weight.repeat(2)
    coeffs = torch.randn(order + 1).double()
    coeffs = coeffs.abs() if seed % 4 == 0 else coeffs
    assert_dominant(edges, nodes, coeffs, norm=norm, basis=basis, edge_weight=weight)


def test_sign_and_interior_peak():
    grid = nx.to_scipy_sparse_array(nx.grid_2d_graph(9, 8))
    assert dominant_mode(grid, (-1, 0.5)).value == pytest.approx(-1.5)
    assert dominant_mode(grid, (0, -1)).value == pytest.approx(1)
    assert dominant_mode(grid, norm="none").value > 0
    assert_dominant(grid, 72, filters.band_pass(30, 0.2, 0.4, "chebyshev"), basis="chebyshev")


@pytest.mark.parametrize(("coeffs", "radius"), [((0, 1), 1), ((1, -1), 2), ((1, 0, -1), 1)])
def test_long_path(coeffs, radius):
    assert dominant_mode(both_ways(chain(100_000)), coeffs).value == pytest.approx(radius, rel=1e-4)


def test_a_basis_too_large_to_keep_gives_the_same_vector(monkeypatch):
    graph = both_ways(chain(300))
    kept = dominant_mode(graph, (1, -1))
    monkeypatch.setattr(lanczos, "_KEPT_BYTES", 0)
    assert torch.equal(dominant_mode(graph, (1, -1)).vector, kept.vector)


def test_one_eigenvalue_just_above_very_many_is_found():
    weights = 1 + 1e-6 * np.random.default_rng(0).random(50_000)
    weights[123] = 1.0005
    mode = dominant_mode(scipy.sparse.diags(weights), norm="none")
    assert mode.value == pytest.approx(1.0005, rel=1e-5)
    assert mode.vector.argmax() == 123


def test_directed_chains_and_cycles_are_exact():
    nodes = 5000
    loops = torch.arange(nodes).repeat(2, 1)
    cycle = torch.cat([chain(nodes), torch.tensor([[nodes - 1], [0]])], 1)
    assert dominant_mode(chain(nodes)).value == 0
    assert dominant_mode(chain(nodes), (0.9, 0.1)).value == 0.9
    looped = dominant_mode(torch.cat([chain(nodes), loops], 1))
    assert looped.value == pytest.approx(math.sqrt(0.5))
    assert dominant_mode(cycle).value == pytest.approx(1)
    assert dominant_mode(torch.tensor([[0, 1, 2], [1, 2, 0]]), (1, -1)).value == pytest.approx(
        complex(1.5, math.sqrt(0.75))
    )
    with pytest.raises(ConvergenceError, match="ARPACK"):
        dominant_mode(cycle, (1, -1))


def test_a_filter_that_cancels_is_zero():
    assert dominant_mode(scipy.sparse.csr_matrix(np.ones((7, 7))), (0, 1, -1)).value == 0


def test_unconverged_values_are_not_given(monkeypatch):
    monkeypatch.setattr(lanczos, "MAX_STEPS", 30)
    with pytest.raises(ConvergenceError, match="Lanczos"):
        dominant_mode(both_ways(chain(5000)), (1, -1))


def test_repeatable_without_the_global_random_state():
    edges = torch.randint(400, (2, 2000))
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    for graph in (edges, both_ways(edges)):
        first, second = (dominant_mode(graph, (1, -1)) for _ in range(2))
        assert first.value == second.value
        assert torch.equal(first.vector, second.vector)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@pytest.mark.parametrize("norm", ["both", "none"])
def test_many_filters_agree_with_one_at_a_time(norm):
    spectrum = Spectrum(both_ways(torch.randint(150, (2, 400))), norm)
    polynomials = [Filter.of(row) for row in torch.randn(20, 4)]
    for polynomial, radius in spectrum.radii(polynomials).items():
        assert radius == pytest.approx(abs(spectrum.value(polynomial)), rel=1e-4)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (torch.zeros((2, 0), dtype=torch.int64), {}, "at least one node"),
        (scipy.sparse.eye(3, 4), {}, "one node set"),
        (chain(3), {"coeffs": []}, "coeffs"),
        (chain(3), {"coeffs": torch.tensor([0, math.nan])}, "coeffs"),
        (chain(3), {"norm": "in"}, "norm"),
        (chain(3), {"tol": 0}, "tol"),
        (chain(3), {"edge_weight": torch.ones(5)}, "edge_weight"),
        (chain(3), {"edge_weight": torch.tensor([1, math.inf])}, "finite"),
        (both_ways(chain(9)), {"coeffs": [0, 1e308, 1e308], "norm": "none"}, "overflows"),
    ],
)
def test_bad_input(graph, options, message):
    with pytest.raises(ValueError, match=message):
        dominant_mode(graph, **options)


def test_laplacian_lambda_max_of_a_batch(dgl):
    def graph(edges, nodes):
        return dgl.graph(tuple(torch.as_tensor(edges, dtype=torch.int64)), num_nodes=nodes)

    parts = [
        graph([[0], [0]], 1),
        graph([[0, 1], [1, 0]], 2),
        graph(both_ways(torch.tensor([[0, 1, 2], [1, 2, 0]])), 3),
        graph([[], []], 5),
        graph(chain(30), 30),
        graph(both_ways(chain(200)), 200),
    ]
    expected = pytest.approx([0, 2, 1.5, 1, 1, 2], abs=1e-6)
    values = bifurdgl.laplacian_lambda_max(dgl.batch(parts))
    assert values == expected
    assert values == bifurdgl.laplacian_lambda_max(dgl.batch(parts))
    assert [bifurdgl.laplacian_lambda_max(part)[0] for part in parts] == expected
    directed = graph(torch.randint(60, (2, 500)), 60)
    theirs = dgl.laplacian_lambda_max(directed)
    assert bifurdgl.laplacian_lambda_max(directed) == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("slope", [1e-3, 3e-3])
def test_a_mode_on_two_of_many_nodes_is_not_lost_in_rounding(slope):
    # A has the eigenvalue −1 once, on the one edge, and otherwise only 1.
    edges = torch.cat([both_ways(chain(2)), torch.arange(2, 200_000).repeat(2, 1)], 1)
    assert dominant_mode(edges, [10, -slope, -9]).value == pytest.approx(1 + slope, rel=1e-4)


@pytest.mark.parametrize(
    ("coeffs", "solves"), [((0.2, -0.9, 0.3), ["A"]), ((1, 0.1, -1), ["A", "P(A)"])]
)
def test_lanczos_runs_on_a_itself_unless_the_peak_is_inside(monkeypatch, coeffs, solves):
    seen = []

    def watched(*arguments):
        seen.append("A" if isinstance(arguments[-1], Filter) else "P(A)")
        return lanczos.lanczos(*arguments)

    monkeypatch.setattr(mode_module, "lanczos", watched)
    assert_dominant(both_ways(torch.randint(300, (2, 1200))), 300, coeffs)
    assert seen == solves


def chebconv_laplacian(matrix):
    """ChebConv's first term is L − I when λ is 2."""
    nodes = matrix.shape[0]
    layer = bifurdgl.nn.ChebConv(nodes, nodes, 2, activation=None, bias=False).double()
    identity = torch.eye(nodes, dtype=torch.float64)
    layer.load_state_dict({"linear.weight": torch.cat([0 * identity, identity], 1)})
    return (layer(matrix, identity, 2.0) + identity).detach().numpy()


def stored(kind):
    """A dense matrix whose rows are sources, and a sparse one that equals it."""
    random = np.random.default_rng(0)
    dense = 1.0 * (random.random((25, 25)) < 0.2)
    dense[:, 3] = 0  # a node without in-edges
    dense = dense * random.uniform(0.1, 5, dense.shape) if "weighted" in kind else dense
    dense = dense + dense.T if "symmetric" in kind else dense
    rows, columns = dense.nonzero()
    if "zero" in kind:
        rows, columns = np.append(rows, 0), np.append(columns, 3)
    return dense, scipy.sparse.coo_matrix((dense[rows, columns], (rows, columns)), dense.shape)


def dominant_real_part(dense):
    values = np.linalg.eigvals(dense)
    return values[np.abs(values).argmax()].real


each_storage = pytest.mark.parametrize(
    "kind", ["ones", "ones and a zero", "weighted", "weighted and symmetric"]
)


@each_storage
def test_laplacian_lambda_max_takes_weighted_in_degrees(kind):
    dense, matrix = stored(kind)
    scale = np.where(dense.any(0), dense.sum(0), 1) ** -0.5
    expected = dominant_real_part(np.eye(25) - scale[:, None] * dense.T * scale)
    assert bifurdgl.laplacian_lambda_max(matrix) == pytest.approx([expected], rel=1e-4)


@each_storage
def test_laplacian_lambda_max_is_of_the_matrix_that_chebconv_uses(kind):
    _, matrix = stored(kind)
    expected = dominant_real_part(chebconv_laplacian(matrix))
    assert bifurdgl.laplacian_lambda_max(matrix) == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize("coeffs", [(1, -1), (0.2, -0.9, 0.3)])
def test_torchs_vector_operations_agree_with_blas(monkeypatch, coeffs):
    graph = both_ways(torch.randint(300, (2, 900)))
    with_blas = dominant_mode(graph, coeffs)
    assert lanczos._Algebra.suiting(with_blas.vector).view is torch.Tensor.numpy
    monkeypatch.setattr(lanczos, "_BLAS_NODES", 0)
    assert lanczos._Algebra.suiting(with_blas.vector).view is not torch.Tensor.numpy
    with_torch = dominant_mode(graph, coeffs)
    assert with_torch.value == pytest.approx(with_blas.value, rel=1e-12)
    torch.testing.assert_close(with_torch.vector, with_blas.vector)


def test_a_mode_that_the_start_all_but_misses_still_gets_its_vector():
    nodes = 22
    start = random_like((nodes,), torch.device("cpu"))
    columns = torch.randn(nodes, nodes, dtype=torch.float64)
    columns[:, 0] -= (1 - 1e-4) * start * start.dot(columns[:, 0]) / start.dot(start)
    vectors = torch.linalg.qr(columns)[0]
    values = torch.tensor([1.05, *np.linspace(-0.9, 1, nodes - 1)])
    dense = (vectors * values) @ vectors.T
    mode = dominant_mode(scipy.sparse.csr_matrix((dense + dense.T).numpy() / 2), norm="none")
    assert mode.value == pytest.approx(1.05)
    assert abs(float(mode.vector @ vectors[:, 0])) == pytest.approx(1)
