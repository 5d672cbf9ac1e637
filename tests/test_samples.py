"""The comparison with the reference is as strict as it says."""

from functools import partial

import pytest
import torch
from samples import HALVES, StoredIn, assert_matches_reference, awkward_edges, largest

from bifurdgl import poly_aggregate, reference

each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)


@each_half
def test_rounding_each_result_errs_as_a_real_half_precision_run(dtype):
    def run(feat, weight):
        feat = feat.detach().requires_grad_()
        out = ((feat @ weight).sin() @ weight).sin()
        return torch.cat([out, *torch.autograd.grad(out, feat, out)]).double()

    inputs = torch.randn(200, 16).to(dtype), (torch.randn(16, 16) / 4).to(dtype)
    wide = [tensor.double() for tensor in inputs]
    with StoredIn(dtype):
        rounded = run(*wide)
    exact = run(*wide)
    assert largest(rounded - exact) == pytest.approx(largest(run(*inputs) - exact), rel=0.2)


@each_half
def test_an_error_of_five_units_in_the_last_place_is_caught(dtype):
    graph, inputs = awkward_edges(), {"feat": torch.randn(61, 16)}
    exact = partial(reference.poly_aggregate, graph, coeffs=[0.5, 0.5])

    def off_by(units, feat):
        return poly_aggregate(graph, feat, [0.5, 0.5]) * (1 + units * torch.finfo(dtype).eps)

    assert_matches_reference(partial(off_by, 0), exact, inputs, "cpu", dtype)
    with pytest.raises(AssertionError, match="output is off"):
        assert_matches_reference(partial(off_by, 5), exact, inputs, "cpu", dtype)
