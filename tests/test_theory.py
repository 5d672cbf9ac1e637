"""Each prediction against its measured counterpart."""

import contextlib
import copy
import doctest
import io
import math

import networkx as nx
import pytest
import torch
from torch import nn

import bifurdgl
from benchmarks.paper import figure3, figure4, figures
from bifurdgl import reference, theory
from bifurdgl.init import critical_
from bifurdgl.nn import PolyConv, PolyGNN, PolyStack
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


@pytest.mark.parametrize("feature_norm", [None, "layer", "batch"])
@pytest.mark.parametrize("field_shape", [(100, 4), (5, 100, 4)])
def test_depth_profile_of_a_general_stack(feature_norm, field_shape):
    options = {"keep": 0.5, "step": 0.7, "period": 2, "channel_filter": True, "bias": True}
    stack = PolyStack(4, 5, feature_norm=feature_norm, **options).double()
    for parameter in stack.parameters():
        nn.init.normal_(parameter)
    nn.utils.parametrize.register_parametrization(stack, "weight", nn.Tanh())
    feat, field = torch.randn(100, 4).double(), torch.randn(field_shape).double()
    for is_fresh in (True, False):  # a BatchNorm that has seen a batch uses what it has learned
        before = copy.deepcopy(stack.state_dict())
        profile = theory.depth_profile(stack, GRAPH, feat, field=field, all_layers=not is_fresh)
        torch.testing.assert_close(stack.state_dict(), before, rtol=0, atol=0)
        states = stack.train(is_fresh)(GRAPH, feat, field=field, all_layers=True)
        assert profile.signal_norm == pytest.approx(states.flatten(1).norm(dim=1).tolist())
        assert profile.is_held


class Network(nn.Module):
    """Holds its graph, takes its features second, and returns a dictionary."""

    def __init__(self, form):
        super().__init__()
        self.form, self.states = form, []
        self.convs = nn.ModuleList(PolyConv(4, 4, coeffs=(0, 0.3)) for _ in range(12))

    def forward(self, scale, batch):
        h, total, self.states = scale * batch["x"], torch.zeros(100, 4), []
        for conv in self.convs:
            if self.form == "plain":
                h = conv(GRAPH, h)
                total = total + h  # a sum that no layer is fed from
            elif self.form == "in place":
                h = h.clone()
                h += conv(GRAPH, h.clone()).relu()
            else:
                h = conv(feat=nn.functional.layer_norm(h, (4,)), graph=GRAPH).tanh() / 2 + h
            self.states.append(h)
        return {"count": 3, "out": h + total if self.form == "plain" else h}


@pytest.mark.parametrize("form", ["plain", "in place", "normalised"])
def test_depth_profile_follows_the_residual_path(form):
    model, batch = Network(form), {"x": torch.randn(100, 4)}
    profile = theory.depth_profile(model, 2.0, batch=batch, loss=lambda out: out["out"].sum())
    out = model(2.0, batch)["out"]
    grads = torch.autograd.grad(out.sum(), model.states)
    energies = [theory.dirichlet_energy(GRAPH, h).sum().item() for h in model.states]
    assert profile.signal_norm == pytest.approx([h.norm().item() for h in model.states], rel=1e-5)
    assert profile.gradient_norm == pytest.approx([g.norm().item() for g in grads], rel=1e-5)
    assert profile.energy == pytest.approx(energies, rel=1e-5)
    verdict = theory.depth_profile(model, 2.0, batch).verdict
    assert verdict == ("dying" if form == "plain" else "healthy")


@pytest.mark.parametrize(
    ("options", "delta", "verdict", "words"),
    [
        ({}, -0.3, "dying", "still falling"),
        ({"bias": True, "coeffs": (1, -1)}, -0.5, "dying", "reaches the last"),
        ({"activation": "relu"}, 0.05, "collapsed", "smoothest mode"),
        ({"activation": "relu", "norm": "right"}, 0.05, "collapsed", "smoothest mode"),
        ({}, 5, "chaotic", "small change"),
        ({"activation": "relu"}, 1, "chaotic", "signal grows"),
        ({"activation": "relu"}, 1e3, "chaotic", "overflows"),
        ({"coeffs": (1, -1)}, 0.05, "healthy", "last through"),
        ({"keep": 1.0}, 0.05, "healthy", "last through"),
    ],
)
def test_verdicts(options, delta, verdict, words, tmp_path):
    stack = PolyStack(32, 64, **{"coeffs": (0, 1)} | options)
    critical_(stack, GRAPH, delta)
    if stack.bias is not None:
        nn.init.normal_(stack.bias)
    profile = theory.depth_profile(stack, GRAPH, torch.randn(100, 32))
    *table, diagnosis, remedy = str(profile).splitlines()
    assert profile.verdict == verdict
    assert words in diagnosis
    assert profile.remedy in remedy
    assert [row.split()[0] for row in (table[1], table[-1])] == ["PolyStack[0]", "PolyStack[63]"]
    if words == "overflows":
        assert len(profile.plot(tmp_path / "plot.png").axes[0].lines) == 3
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_field_keeps_a_subcritical_stack_healthy():
    model = PolyGNN(4, 8, 2, 64, input_layer="linear", keep=0.5, step=0.5, period=2, field=True)
    critical_(model, GRAPH, -0.5)
    profile = theory.depth_profile(model, GRAPH, torch.randn(100, 4))
    assert profile.gradient_norm[0] < 1e-4 * profile.gradient_norm[-1]
    assert profile.verdict == "healthy"


def test_depth_profile_of_blocks_and_of_a_users_own_layers(dgl):
    class Mean(nn.Module):
        def forward(self, feat, graph):
            return dgl.ops.copy_u_mean(graph, feat), "more"

    class Model(nn.ModuleList):
        def forward(self, graph, block, feat):
            return self[1](self[0](feat, graph)[0][block.srcdata[dgl.NID]], block)

    graph, model = dgl.graph(GRAPH.nonzero()), Model([Mean(), Mean()])
    inputs = graph, dgl.to_block(graph.in_subgraph([0, 1]), [0, 1]), torch.randn(100, 3)
    with pytest.raises(ValueError, match="layer_types"):
        theory.depth_profile(model, *inputs)
    profile = theory.depth_profile(model, *inputs, layer_types=Mean)
    assert [math.isnan(energy) for energy in profile.energy] == [False, True]
    assert profile.signal_norm[1] == pytest.approx(model(*inputs)[0].norm().item())


def test_every_public_name_has_an_example_that_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = {name: getattr(theory, name) for name in theory.__all__ if name != "ConvergenceError"}
    public |= {name: getattr(bifurdgl.init, name) for name in ("critical_", "Report", "Setting")}
    given = {"torch": torch, "bifurdgl": bifurdgl, "graph": GRAPH, "feat": torch.randn(100, 4)}
    given |= {"dynamics": Dynamics(GRAPH), "branch": Branch(Dynamics(GRAPH))}
    given |= {"stack": PolyStack(4, 3), "model": PolyGNN(4, 4, 2, 3), "weight": torch.eye(1) * 1.01}
    for name, item in public.items():
        examples, names = doctest.DocTestParser().get_examples(item.__doc__), public | given
        assert examples, name
        for example in examples:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(example.source, name, "single"), names)
            assert example.want in ("", printed.getvalue()), name
