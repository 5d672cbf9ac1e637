"""The bases against SciPy's polynomials on a dense eigendecomposition, and the filter helpers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TOLERANCE, assert_as_near_as_stock, assert_near
from scipy import linalg, special, stats

from bifurdgl import bases, filters, poly_aggregate, reference
from bifurdgl.nn import PolyConv, PolyStack

ORACLES = {
    "monomial": lambda k, order, x: x**k,
    "chebyshev": lambda k, order, x: special.eval_chebyt(k, x),
    "legendre": lambda k, order, x: special.eval_legendre(k, x),
    "jacobi": lambda k, order, x: special.eval_jacobi(k, 1, 1, x),
    "jacobi(-0.5, 2)": lambda k, order, x: special.eval_jacobi(k, -0.5, 2, x),
    "bernstein": lambda k, order, x: stats.binom.pmf(k, order, (1 - x) / 2),
}
each_basis = pytest.mark.parametrize("basis", ORACLES)
GRID = torch.linspace(-1, 1, 201, dtype=torch.float64)

# Every degree is 16, so A is exact in float32. Order K would magnify its rounding K² times.
NODES = 23
HALF = np.random.default_rng(0).permuted(np.tile(np.arange(NODES), (2, 8)), axis=1)
GRAPH = torch.from_numpy(np.concatenate([HALF, HALF[::-1]], 1))
COUNTS = np.zeros((NODES, NODES))
np.add.at(COUNTS, tuple(GRAPH.numpy()), 1)
MATRIX = COUNTS / 16


def exact_terms(oracle, order, feat):
    """pₖ(A) feat, as (order + 1, N, F)."""
    values, vectors = np.linalg.eigh(MATRIX)
    gains = np.stack([oracle(k, order, values.clip(-1, 1)) for k in range(order + 1)])
    return torch.from_numpy((vectors * gains[:, None]) @ vectors.T) @ feat.detach().double()


def check_basis(basis, oracle, order, dtype):
    feat, probe = torch.randn(2, NODES, 6).to(dtype)
    coeffs = torch.randn(order + 1).to(dtype).requires_grad_()
    terms = exact_terms(oracle, order, feat)
    out = poly_aggregate(GRAPH, feat, coeffs, basis=basis)
    assert_near(out, torch.tensordot(coeffs.double(), terms, 1), TOLERANCE[dtype])
    (grad,) = torch.autograd.grad(out, coeffs, probe)
    assert_near(grad, (terms * probe).sum((1, 2)), TOLERANCE[dtype], "coeffs' gradient")


@each_basis
@pytest.mark.parametrize("order", [0, 1, 2, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_basis_is_scipys(basis, order, dtype):
    check_basis(basis, ORACLES[basis], order, dtype)


@given(st.floats(-0.95, 3), st.floats(-0.95, 3), st.integers(0, 12))
def test_jacobi_with_any_parameters(alpha, beta, order):
    def oracle(k, order, x):
        return special.eval_jacobi(k, alpha, beta, x)

    check_basis(bases.jacobi(alpha, beta), oracle, order, torch.float64)


@each_basis
@pytest.mark.parametrize("order", [0, 1, 7])
def test_layers_start_from_the_same_lazy_filter(basis, order):
    coeffs = PolyConv(2, 2, order, basis=basis).coeffs
    expected = 0.9 + 0.1 * GRID if order else torch.ones_like(GRID)
    assert_near(filters.response(coeffs, GRID, basis), expected, 1e-6)


@each_basis
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_modules(basis, dtype):
    stack = PolyStack(6, 2, 5, basis=basis, coeffs=filters.heat(5, 1, basis)).to(dtype)
    feat = torch.randn(NODES, 6).to(dtype)
    out = stack(GRAPH, feat)
    out.sum().backward()
    assert out.dtype == stack.coeffs.grad.dtype == dtype
    tensors = [t.double() for t in (feat, stack.weight, stack.coeffs)]
    assert_as_near_as_stock(
        [out], lambda: [reference.poly_stack(GRAPH, *tensors, basis=basis)], dtype
    )


def test_autocast_does_not_round_the_conversion():
    coeffs = torch.randn(9)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        converted, _ = bases.native_form(coeffs, "legendre")
    assert torch.equal(converted, bases.native_form(coeffs, "legendre")[0])


@each_basis
def test_heat_and_pagerank_are_the_matrix_functions(basis):
    feat, identity = torch.randn(NODES, 3), np.eye(NODES)
    for coeffs, matrix in [
        (filters.heat(30, 2.0, basis), linalg.expm(2 * (MATRIX - identity))),
        (filters.pagerank(30, 0.3, basis), 0.3 * np.linalg.inv(identity - 0.7 * MATRIX)),
    ]:
        out = poly_aggregate(GRAPH, feat, coeffs, basis=basis)
        assert_near(out, torch.from_numpy(matrix) @ feat.double(), TOLERANCE[torch.float32])


@each_basis
def test_pass_filters_keep_their_band_in_float32_at_order_30(basis):
    loops = torch.arange(len(GRID)).expand(2, -1)  # with these weights, A = diag(GRID)
    for coeffs, low, high in [
        (filters.low_pass(30, 0.2, basis), 0.2, 2),
        (filters.high_pass(30, -0.1, basis), -2, -0.1),
        (filters.band_pass(30, -0.3, 0.5, basis), -0.3, 0.5),
    ]:
        options = {"norm": "none", "edge_weight": GRID, "basis": basis}
        gains = poly_aggregate(loops, torch.ones(len(GRID)), coeffs, **options)
        clear = torch.minimum((GRID - low).abs(), (GRID - high).abs()) > 0.25
        ideal = ((low < GRID) & (high > GRID)).double()
        assert_near(gains[clear], ideal[clear], 0.02)


@given(st.integers(0, 40), st.floats(-1, 0.9), st.floats(0.01, 1))
def test_a_band_pass_never_rings(order, low, span):
    coeffs = filters.band_pass(order, low, min(low + span, 1), "chebyshev")
    gains = filters.response(coeffs, GRID, "chebyshev")
    assert gains.min() >= -1e-12 and gains.max() <= 1 + 1e-12


def test_a_polynomial_response_comes_back():
    coeffs = filters.from_response(lambda x: 1 - 2 * x**3, 4)
    assert coeffs.tolist() == pytest.approx([1, 0, 0, -2, 0], abs=1e-8)
    assert filters.from_response(lambda x: 3, 1).tolist() == pytest.approx([3, 0], abs=1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PolyConv(2, 2, basis="hermite"), "basis must be one of .*'hermite'"),
        (lambda: poly_aggregate(GRAPH, torch.ones(NODES), [1], basis=["x"]), "basis must"),
        (lambda: bases.jacobi(-1, 0), "above -1"),
        (lambda: filters.heat(-1), "order must"),
        (lambda: filters.heat(10**9), "order must"),
        (lambda: filters.heat(3, -1), "time must"),
        (lambda: filters.pagerank(3, 0), "alpha must"),
        (lambda: filters.low_pass(3, 1), "cutoff must"),
        (lambda: filters.band_pass(3, 0.5, 0.2), "low must be below high"),
        (lambda: filters.from_response(torch.log, 3), "response must be finite"),
        (lambda: filters.from_response(lambda x: x[:2], 3), "one gain for each"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_manuals_band_pass_prior_selects_its_band():
    manual = (Path(__file__).parents[1] / "docs" / "filters.md").read_text(encoding="utf-8")
    names = {}
    exec(manual.split("```python")[1].split("```")[0], names)
    hidden = names["hidden"].detach()
    power = torch.fft.fft(hidden, dim=0).abs().square().sum(1)  # a ring's modes are Fourier's
    eigenvalues = torch.cos(2 * torch.pi * torch.fft.fftfreq(len(hidden)))
    assert power[(eigenvalues - 0.5).abs() < 0.1].sum() > 0.95 * power.sum()
