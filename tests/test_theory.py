"""Each prediction against its measured counterpart."""

import networkx as nx
import pytest
import torch
from torch import nn

from benchmarks.paper import figure3, figure4, figures
from bifurdgl import reference, theory
from bifurdgl.init import critical_
from bifurdgl.nn import PolyGNN, PolyStack
from bifurdgl.theory import AssumptionError, Branch, Dynamics

GRAPH = figures.matrix_of(figures.FAMILIES["Barabási–Albert"]())
GRID = figures.matrix_of(nx.grid_2d_graph(5, 4))
TRIANGLES = figures.matrix_of(nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3)))
DIRECTED_TRIANGLE = torch.tensor([[0, 1, 2], [1, 2, 0]])


@pytest.mark.parametrize(
    ("activation", "expected", "kind"),
    [
        ("sin", (0, 1, 0, 1), "pitchfork"),
        (nn.Tanh(), (0, 1, 0, 2), "pitchfork"),
        ("fisher_tanh", (0, 1, -1, 2), "transcritical"),
        (nn.SiLU(inplace=True), (0, 0.5, 0.5, 0), "transcritical"),
        (lambda z: -(2 * z).sin(), (0, -2, 0, -8), "pitchfork"),
        (torch.sinh, (0, 1, 0, -1), "subcritical pitchfork"),
        ("relu", (0, 1, 0, 0), "not smooth"),
        (nn.ELU(), (0, 1, 0, 0), "not smooth"),
        (None, (0, 1, 0, 0), "linear"),
        (torch.square, (0, 0, 2, 0), "flat"),
        (torch.cos, (1, 0, -1, 0), "shifted"),
    ],
)
def test_activation_expansion(activation, expected, kind):
    with torch.inference_mode():
        expansion = theory.expand_activation(activation)
    assert expansion[:4] == pytest.approx(expected)
    assert expansion.kind == kind


@pytest.mark.parametrize("family", figures.FAMILIES)
@pytest.mark.parametrize(
    ("activation", "exponent", "slack"),
    [("sin", 0.5, 0.02), ("tanh", 0.5, 0.02), ("fisher_tanh", 1, 0.05)],
)
def test_amplitude_law_and_exponent(family, activation, exponent, slack):
    branch = Branch(Dynamics(figures.matrix_of(figures.FAMILIES[family]()), activation=activation))
    sweep = figure3.sweep(branch, figure3.NEAR)
    assert figure3.NEAR[0] == 1e-3
    assert sweep.amplitude[0] == pytest.approx(sweep.predicted_amplitude[0], rel=0.01)
    assert figures.exponent(figure3.NEAR, sweep.amplitude) == pytest.approx(exponent, abs=slack)


def test_sweep_on_every_backend(device):
    dynamics = Dynamics(GRID, (0.5, 0.5), device=device)
    start = torch.rand(20, 2).double()
    expected = start
    for _ in range(20):
        expected = reference.poly_aggregate(
            GRID, expected * torch.tensor([0.75, 1.25]), (0.5, 0.5), "sin"
        )
    orbits = theory.iterate(dynamics, [0.75, 1.25], start, max_steps=20)
    torch.testing.assert_close(orbits.state.cpu(), expected)
    assert (orbits.outcomes, orbits.steps) == (["neither"] * 2, [20, 20])


@pytest.mark.parametrize(
    ("graph", "options", "instability"),
    [
        (GRAPH, {}, "steady"),
        (GRAPH, {"coeffs": (1, -1), "activation": lambda z: 2 * z.tanh()}, "steady"),
        (GRAPH, {"coeffs": (0, -1), "norm": "none"}, "flip"),
        (GRAPH, {"activation": lambda z: -z.sin(), "norm": "right"}, "flip"),
        (GRID, {}, "steady and flip"),
        (TRIANGLES, {}, "steady"),
        (DIRECTED_TRIANGLE, {"coeffs": (1, -1)}, "rotation"),
        (DIRECTED_TRIANGLE, {"coeffs": (1, 1)}, "steady"),
        (torch.tensor([[0, 1, 1, 2, 3], [1, 0, 2, 3, 0]]), {}, "steady and flip"),
    ],
)
def test_threshold_and_its_kind(graph, options, instability):
    dynamics = Dynamics(graph, **options)
    onset = theory.threshold(dynamics)
    assert onset.instability == instability
    assert theory.measure_threshold(dynamics) == pytest.approx(onset.coupling, rel=1e-4)
    assert onset.variance(16, 0.5) == pytest.approx(1.5 * onset.coupling**2 / 16)
    orbits = theory.iterate(dynamics, [0.9 * onset.coupling, 1.1 * onset.coupling], max_steps=3000)
    assert orbits.outcomes[0] == "fixed point"
    assert not orbits.state[:, 0].any()
    if instability != "rotation":
        assert orbits.outcomes[1] == ("fixed point" if instability == "steady" else "period 2")


@pytest.mark.parametrize("activation", ["relu", lambda z: z + z**3])
def test_one_runaway_column_leaves_the_others(activation):
    orbits = theory.iterate(Dynamics(GRAPH, activation=activation), [0.5, 1e4], torch.rand(100) / 9)
    assert orbits.outcomes == ["fixed point", "diverged"]
    with pytest.raises(theory.ConvergenceError, match="diverged"):
        orbits.fixed_points()


def test_chaos_is_neither_and_a_slow_alternation_is_a_fixed_point():
    one_loop = Dynamics(torch.zeros((2, 1), dtype=torch.int64))
    orbits = theory.iterate(one_loop, [2.26, 2.4, 2.9], max_steps=50_000)
    assert orbits.outcomes == ["fixed point", "period 2", "neither"]


def test_a_sweep_wider_than_one_call():
    couplings = torch.linspace(1.1, 1.5, 70)
    states = theory.iterate(Dynamics(GRAPH), couplings).fixed_points()
    torch.testing.assert_close(Dynamics(GRAPH).step(states, couplings.double()), states)
    assert (states.norm(dim=0).diff() > 0).all()


@pytest.mark.parametrize("activation", ["sin", "fisher_tanh", nn.SiLU()])
def test_potential_and_multiplier(activation):
    branch = Branch(dynamics := Dynamics(GRAPH, activation=activation))
    for mu in (-2e-3, 2e-3):
        coupling, scale = branch.coupling(mu), branch.amplitude(branch.coupling(2e-3))
        amplitudes = scale * torch.tensor([-0.5, 0.5, 1.0]).double()
        measured = theory.measure_potential(dynamics, coupling, amplitudes)
        torch.testing.assert_close(
            measured, branch.potential(amplitudes, coupling), rtol=0.02, atol=0
        )
        start = scale * branch.vector / 2
        state = theory.iterate(dynamics, coupling, start, tol=1e-6).fixed_points()[:, 0]
        measured = theory.measure_multiplier(dynamics, coupling, state, steps=200)
        assert 1 - measured == pytest.approx(1 - branch.multiplier(coupling), rel=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": lambda z: 2 * z.tanh(), "coeffs": (1, -1)}, {"activation": "fisher_tanh"}],
)
def test_the_state_under_a_weak_field(options):
    branch = Branch(dynamics := Dynamics(GRAPH, **options))
    field = 1e-5 * (torch.randn(100).double() + 9 * branch.vector)
    couplings = [branch.coupling(mu) for mu in (-1, -0.5, -0.01, -1e-3, 0, 1e-3)]
    start = torch.zeros(100)
    states = theory.iterate(dynamics, couplings, start, field=field, tol=1e-7).fixed_points()
    for coupling, state in zip(couplings, states.T, strict=True):
        assert (branch.state(coupling, field) - state).norm() < 0.01 * state.norm()
        amplitude = float(branch.vector @ state)
        assert branch.amplitude(coupling, field) == pytest.approx(amplitude, rel=0.01)


def test_the_response_is_linear_below_the_threshold_and_a_cube_root_at_it():
    branch, field = Branch(dynamics := Dynamics(GRAPH)), -1e-5 * torch.rand(100)
    weak, strong = (
        theory.iterate(dynamics, [0.9, 1], field=h, tol=1e-7).fixed_points().T @ branch.vector
        for h in (field, 8 * field)
    )
    assert (strong / weak).tolist() == pytest.approx([8, 2], rel=0.01)
    assert branch.amplitude(1, field) == pytest.approx(float(weak[1]), rel=0.01)
    assert branch.amplitude(1.01, 0 * field) == branch.amplitude(1.01)


def test_fields_without_a_law():
    branch = Branch(Dynamics(GRAPH, activation="fisher_tanh"))
    with pytest.raises(AssumptionError, match="no fixed point near zero"):
        branch.state(1, -1e-4 * torch.ones(100))
    with pytest.raises(ValueError, match=r"field must have shape \(100\)"):
        branch.state(1, torch.ones(3))
    with pytest.raises(ValueError, match="field must be finite"):
        theory.iterate(branch.dynamics, 1, field=torch.full((100,), torch.nan))


def test_energy_is_linear_only_for_a_rough_mode():
    rough = figure3.sweep(Branch(Dynamics(GRAPH, (1, -1))), figure3.NEAR)
    assert rough.energy[0] == pytest.approx(rough.predicted_energy[0], rel=0.02)
    smooth = figure3.sweep(Branch(Dynamics(GRAPH)), figure3.NEAR)
    assert smooth.predicted_energy.max() < 1e-14
    assert figures.exponent(figure3.NEAR, smooth.energy) == pytest.approx(3, abs=0.05)


def test_tangent_kernel_diverges_at_a_pitchfork():
    dynamics = Dynamics(GRAPH)
    measured = [theory.measure_tangent_kernel(dynamics, 1 + mu) for mu in figure3.NEAR]
    slope = figures.exponent(figure3.NEAR, [kernel.eigenvalue for kernel in measured])
    assert slope == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize("activation", ["sin", "fisher_tanh"])
def test_tangent_kernel_above(activation):
    dynamics, vectors = Dynamics(GRAPH, activation=activation), torch.rand(100, 3)
    predicted = theory.tangent_kernel(dynamics, 1.001)
    measured = theory.measure_tangent_kernel(dynamics, 1.001)
    torch.testing.assert_close(predicted @ vectors, measured @ vectors, rtol=0.02, atol=0)


def test_tangent_kernel_below():
    dynamics, vectors = (
        Dynamics(GRAPH, activation=lambda z: 2 * z.sin()),
        torch.rand(100, 3).double(),
    )
    vectors[:, 1] = 0
    identity = torch.eye(100).double()
    resolvent = (identity - 0.9 * reference.poly_aggregate(GRAPH, identity, (0, 1))).inverse()
    for find in (theory.tangent_kernel, theory.measure_tangent_kernel):
        kernel = find(dynamics, 0.45)
        torch.testing.assert_close(kernel @ vectors, resolvent @ resolvent @ vectors)
        torch.testing.assert_close(kernel @ vectors[:, 0], resolvent @ resolvent @ vectors[:, 0])
        with pytest.raises(AssumptionError, match="critical"):
            find(dynamics, 0.5)


@pytest.mark.parametrize("activation", ["sin", "fisher_tanh"])
def test_rank_one_pattern_for_a_weight_that_is_not_symmetric(activation):
    branch, weight = Branch(Dynamics(GRAPH, activation=activation)), torch.rand(5, 5).double() ** 3
    weight *= 1.001 / torch.linalg.eigvals(weight).abs().max()
    pattern = theory.rank_one_pattern(branch, weight)
    state = theory.iterate_matrix(branch.dynamics, weight, torch.rand(100, 5) / 9).fixed_points()
    assert (state - pattern.state()).norm() < 0.01 * state.norm()


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ([[0, 1.1], [-1.1, 0]], "rotates"),
        ([[-1.1, 0], [0, 0.5]], "flips"),
        ([[1.1, 0], [0, 1.1]], "as large"),
    ],
)
def test_weights_without_a_rank_one_pattern(weight, message):
    with pytest.raises(AssumptionError, match=message):
        theory.rank_one_pattern(Branch(Dynamics(GRAPH)), torch.tensor(weight))


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (TRIANGLES, {}, "simple"),
        (figures.matrix_of(nx.cycle_graph(7)), {"coeffs": (1, -1)}, "simple"),
        (GRID, {}, "bipartite"),
        (GRID, {"coeffs": (1, -1), "activation": "fisher_tanh"}, "balanced"),
        (DIRECTED_TRIANGLE, {}, "directed"),
        (GRAPH, {"norm": "left"}, "symmetric"),
        (GRAPH, {"coeffs": (0, -1)}, "period 2"),
        (GRAPH, {"coeffs": (0,)}, "other than zero"),
        (GRAPH, {"activation": "relu"}, "kink"),
        (GRAPH, {"activation": torch.sinh}, "cubic"),
        (GRAPH, {"activation": None}, "saturate"),
        (GRAPH, {"activation": torch.sigmoid}, "fixed point"),
    ],
)
def test_failed_assumptions_are_named(graph, options, message):
    with pytest.raises(AssumptionError, match=message):
        Branch(Dynamics(graph, **options))


def test_filters_select_smooth_striped_and_checkered_patterns():
    signs = {}
    for name, centre in figure4.CENTRES.items():
        dynamics, _, state = figure4.select(centre)
        for pattern in (state, dynamics.mode.vector):
            assert float(dynamics.frequency(pattern)) == pytest.approx(
                centre, abs=0.05
            )  # the nearest mode
        signs[name] = state.view(10, 10).sign()
    changes = [signs["Middle"].diff(dim=axis).count_nonzero() for axis in (0, 1)]
    assert sorted(changes) == [0, 40]  # five stripes
    assert signs["Low"].sum().abs() == 100
    assert (signs["High"].diff(dim=0).abs() == 2).all()
    assert (signs["High"].diff(dim=1).abs() == 2).all()


def test_depth_profile_sees_inside_a_stack():
    stack = PolyStack(4, 5, order=2, share_filter=True, bias=True, dropout=0.5).double()
    nn.init.normal_(stack.bias)
    feat, weights = torch.randn(100, 4).double(), torch.rand(GRAPH.nnz).double()
    profile = theory.depth_profile(stack, GRAPH, feat, loss=torch.sum, edge_weight=weights)
    layers = [feat]
    for weight, bias in zip(stack.weight, stack.bias, strict=True):
        options = {"bias": bias, "edge_weight": weights}
        layers += [
            reference.poly_aggregate(GRAPH, layers[-1] @ weight, stack.coeffs[0], "sin", **options)
        ]
    grads = torch.autograd.grad(layers[-1].sum(), layers[1:])
    rough = [reference.poly_aggregate(GRAPH, x, (1, -1), edge_weight=weights) * x for x in layers]
    assert profile.names == [f"PolyStack[{i}]" for i in range(5)]
    assert profile.energy == pytest.approx([x.sum().item() for x in rough[1:]])
    assert profile.signal_norm == pytest.approx([x.norm().item() for x in layers[1:]])
    assert profile.gradient_norm == pytest.approx([grad.norm().item() for grad in grads])
    assert stack.training
    assert stack.weight.grad is None
    assert not stack._forward_hooks


def test_depth_profile_shows_oversmoothing():
    model, feat, last = (
        PolyGNN(6, 16, 3, 64, coeffs=(0, 1)).requires_grad_(False),
        torch.randn(100, 6),
        [],
    )
    for delta in (-0.5, 0.3):
        critical_(model, GRAPH, delta)
        profile = theory.depth_profile(model, GRAPH, feat)
        last.append((profile.signal_norm[-1], profile.gradient_norm[0]))
    assert profile.names[:2] == ["first", "stack[0]"]
    assert max(last[0]) < 1e-8 < 1e-3 < min(last[1])


def test_depth_profile_of_dgl_layers(dgl):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = dgl.nn.GraphConv(3, 3)

        def forward(self, graph, feat):
            return self.conv(graph, self.conv(graph, feat).relu_())

    model, graph, feat = Model(), dgl.graph(GRAPH.nonzero()), torch.randn(100, 3)
    profile = theory.depth_profile(model, graph, feat)
    outputs = model.conv(graph, feat), model(graph, feat)
    assert profile.signal_norm == pytest.approx([x.norm().item() for x in outputs])
    assert profile.gradient_norm[-1] == pytest.approx(1)
