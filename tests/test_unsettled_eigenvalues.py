"""Matrices whose eigenvalues rounding would move: each gets the right value, or an error."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from bifurdgl import dominant_mode, init, nn, theory
from bifurdgl.spectrum import ConvergenceError, perron


def path(nodes, forward, back):
    return scipy.sparse.diags([forward, back], [1, -1], (nodes, nodes), dtype=float)


def cycle_with_chord(nodes, target):
    sources = np.append(np.arange(nodes), 0)
    targets = np.append((np.arange(nodes) + 1) % nodes, target)
    return scipy.sparse.coo_matrix((np.ones(nodes + 1), (sources, targets)))


def radius(matrix, coeffs=(0, 1), norm="none"):
    return abs(dominant_mode(matrix, coeffs, norm=norm).value)


def dense_radius(dense, coeffs):
    return np.abs(np.polynomial.polynomial.polyval(np.linalg.eigvals(dense), coeffs)).max()


def test_a_path_that_is_heavier_one_way():
    assert radius(path(100, 1, 0.1), norm="both") == pytest.approx(0.635, abs=5e-4)


@pytest.mark.parametrize(
    ("nodes", "coeffs"),
    [(n, c) for n in (30, 100, 300) for c in [(0, 1), (1, -1), (0.2, -0.9, 0.3)]]
    + [(4000, (0, 1)), (4000, (-1, -2))],
)
@pytest.mark.parametrize("back", [0.1, 1e-9, -0.3])
def test_paths_against_their_closed_form(nodes, coeffs, back):
    values = 2 * np.emath.sqrt(back) * np.cos(np.pi * np.arange(1, nodes + 1) / (nodes + 1))
    expected = np.abs(np.polynomial.polynomial.polyval(values, coeffs)).max()
    if nodes > 2500 and back < 0:
        with pytest.raises(ConvergenceError, match="could not settle"):
            radius(path(nodes, 1, back), coeffs)
    else:
        assert radius(path(nodes, 1, back), coeffs) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("target", [2, 1500, 2999])
def test_a_long_cycle_with_a_chord(target):
    graph, stack = cycle_with_chord(3000, target), nn.PolyStack(2, 2, coeffs=(0, 1), norm="none")
    # Both cycles pass through node 0, so ρ to the power of minus each length adds up to 1.
    lengths = np.array([3000, 3001 - target])
    assert (radius(graph) ** -lengths).sum() == pytest.approx(1, rel=1e-4)
    gain = init.critical_(stack, graph, delta=0).set["PolyStack"].gain
    assert gain == pytest.approx([1 / radius(graph)] * len(gain))
    assert radius(graph, norm="both") == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    ("target", "coeffs", "instability"),
    [
        (1500, (0, 1), "steady"),  # cycles of 3,000 and 1,501
        (1501, (0, 1), "steady and flip"),  # of 3,000 and 1,500
        (1501, (0, 0, 1), "steady and flip"),
        (2999, (0, 0, 1), "steady"),  # of 3,000 and 2
        (1501, (0, 1, 1), "steady"),
    ],
)
def test_the_threshold_of_a_long_cycle_follows_its_period(target, coeffs, instability):
    onset = theory.threshold(theory.Dynamics(cycle_with_chord(3000, target), coeffs))
    assert onset.coupling == pytest.approx(1 / sum(coeffs), rel=1e-4)
    assert onset.instability == instability


@pytest.mark.parametrize("coeffs", [(0, 1), (1, -1)])
@pytest.mark.parametrize("nodes", [20, 200])
def test_the_tightest_tolerance_on_a_directed_graph(nodes, coeffs):
    matrix = scipy.sparse.random(nodes, nodes, 0.3, random_state=0)
    value = dominant_mode(matrix, coeffs, norm="none", tol=1e-12).value
    assert abs(value) == pytest.approx(dense_radius(matrix.toarray(), coeffs), rel=1e-12)


@pytest.mark.parametrize("heavy", [1e14, 1e100, 1e-100])
@pytest.mark.parametrize("inward", [False, True])
def test_a_heavy_pair_does_not_hide_a_directed_star(heavy, inward):
    star = np.zeros((9, 9))
    star[0, 1:] = 1
    graph = scipy.sparse.block_diag([star.T if inward else star, path(2, heavy, heavy)])
    assert radius(graph, (1, -1), "both") == pytest.approx(2)


def test_a_heavy_edge_on_no_cycle_does_not_hide_an_eigenvalue():
    graph = scipy.sparse.block_diag([path(2, 1e16, 0), path(2, 0.5, 0.5)])
    assert radius(graph) == pytest.approx(0.5)


@pytest.mark.parametrize("unit", [1e-200, 1e-30, 1e30, 1e200])
@pytest.mark.parametrize("kind", ["symmetric", "directed", "signed"])
def test_the_unit_of_the_weights_does_not_matter(unit, kind):
    dense = scipy.sparse.random(200, 200, 0.05, random_state=0).toarray()
    dense = {"symmetric": dense + dense.T, "directed": dense, "signed": dense - dense.T / 2}[kind]
    expected = dense_radius(dense, (0, 1))
    assert radius(scipy.sparse.csr_matrix(dense * unit)) / unit == pytest.approx(expected, rel=1e-4)


def test_a_large_graph_with_a_long_tail_is_bounded_without_factorising(monkeypatch):
    random = np.random.default_rng(0)
    graph = scipy.sparse.block_diag([random.random((50, 50)), path(3000, 1, 0.5)]).tolil()
    graph[0, 50] = graph[50, 0] = 1
    monkeypatch.setattr(perron, "can_factorise", lambda matrix: False)
    assert radius(graph) == pytest.approx(dense_radius(graph[:60, :60].toarray(), (0, 1)), rel=1e-4)
    with pytest.raises(ConvergenceError, match="could not be bounded"):
        radius(path(3000, 1, 0.5))


def test_a_dense_nilpotent_matrix_is_refused():
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((20, 20)))[0]
    with pytest.raises(ConvergenceError, match="could not settle"):
        radius(scipy.sparse.csr_matrix(rotation @ np.eye(20, k=1) @ rotation.T))


@given(
    nodes=st.integers(2, 170),
    seed=st.integers(0, 10_000),
    shape=st.sampled_from(["path", "cycle", "band", "random"]),
    signed=st.booleans(),
    coeffs=st.sampled_from([(0, 1), (0.5, 0.3, 0.2), (1, -1), (0.2, -0.9, 0.3)]),
    drift=st.sampled_from([0, 0.3, 1.5]),
    spread=st.sampled_from([0, 1, 8]),
)
def test_a_diagonal_similarity_changes_no_eigenvalue(
    nodes, seed, shape, signed, coeffs, drift, spread
):
    """The dense eigenvalues are taken before the scaling, while the matrix is near to normal."""
    random = np.random.default_rng(seed)
    weights = random.uniform(0.5, 1.5, (nodes, nodes))
    weights *= random.choice([-1, 1], weights.shape) if signed else 1
    steps = np.subtract.outer(np.arange(nodes), np.arange(nodes))
    if shape in ("path", "band"):
        dense = (weights + weights.T) * (steps != 0) * (abs(steps) <= (1 if shape == "path" else 3))
    else:
        dense = weights * (steps % nodes == 1)
        dense += weights * (random.random(dense.shape) < (4 / nodes if shape == "random" else 0))
    logs = spread * random.standard_normal(nodes)
    logs += drift * np.arange(nodes) * (shape in ("path", "band"))
    order = random.permutation(nodes)
    scaled = (dense * np.exp(np.subtract.outer(logs, logs)))[order][:, order]
    expected = dense_radius(dense, coeffs)
    assert radius(scipy.sparse.csr_matrix(scaled), coeffs) == pytest.approx(expected, rel=1e-4)
