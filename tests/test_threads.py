"""Real teams of threads give the reference's values, and the same bits every time."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import unsynchronised
from general_cases import EVERYTHING, FEATURE_NORMS, check_stack, random_tensors
from internals import INSTRUCTION_SETS, native_teams
from layer_cases import CASES, IDS, run, width
from samples import assert_matches_reference, awkward_edges, call_with

from bifurdgl import nn, poly_aggregate, prepare, reference

each_team = pytest.mark.parametrize("team", [2, 3, 7])
each_instruction_set = pytest.mark.parametrize("device", INSTRUCTION_SETS, indirect=True)

# A call takes no more threads than it can keep busy, so these sizes are enough for seven.
NODES, WIDTH = 1500, 72
EDGES = awkward_edges(NODES, edges=15_000, hub=600)
NARROW_NODES = 4000
NARROW_EDGES = torch.cat(
    [awkward_edges(NARROW_NODES, edges=120_000, hub=600), torch.arange(NARROW_NODES).expand(2, -1)],
    1,
)


def assert_repeats_on_a_team(team, call, leaves):
    """`call` and its gradients have the same bits twice, and `team` threads run each direction."""

    def forward():
        torch.manual_seed(3)
        return call()

    def backward(out):
        return torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)

    # The first pass is not counted, as it also prepares the graph.
    first = forward()
    first_grads = backward(first)
    with native_teams() as forward_teams:
        second = forward()
    with native_teams() as backward_teams:
        second_grads = backward(second)
    assert max(forward_teams) == max(backward_teams) == team
    torch.testing.assert_close((first, first_grads), (second, second_grads), rtol=0, atol=0)


def test_a_small_graph_is_left_to_one_thread(threads):
    threads(7)
    with native_teams() as teams:
        poly_aggregate(awkward_edges(), torch.randn(61, 8), [0, 1])
    assert set(teams) == {1}


@each_instruction_set
@each_team
@pytest.mark.parametrize("weighted", [False, True])
def test_threads_share_the_rows(device, threads, team, weighted):
    threads(team)
    graph, stack = prepare(EDGES, num_nodes=NODES), nn.PolyStack(WIDTH, 3, 2, bias=True)
    inputs = {"feat": torch.randn(NODES, WIDTH), "weight": stack.weight}
    inputs |= {"coeffs": torch.rand(3, 3) / 1.5, "bias": torch.randn(3, WIDTH) / 4}
    if weighted:
        inputs["edge_weight"] = torch.rand(EDGES.shape[1]) + 0.1
    ours, exact = partial(call_with, stack, graph), partial(reference.poly_stack, EDGES)
    with native_teams() as teams:
        assert_matches_reference(ours, exact, inputs, device, torch.float32)
    assert teams.count(team) >= 2


@each_instruction_set
@each_team
def test_a_team_gives_a_stack_identical_bits(device, threads, team):
    threads(team)
    graph = prepare(EDGES, num_nodes=NODES)
    stack = nn.PolyStack(WIDTH, 3, 2, bias=True, dropout=0.2)
    feat = torch.randn(NODES, WIDTH, requires_grad=True)
    assert_repeats_on_a_team(team, partial(stack, graph, feat), [feat, *stack.parameters()])


@each_instruction_set
@pytest.mark.parametrize(
    ("team", "feature_norm"), [(3, None), (2, "batch"), (7, "batch"), (7, "layer")]
)
def test_threads_share_the_rows_of_a_general_stack(device, threads, team, feature_norm):
    threads(team)
    stack = nn.PolyStack(WIDTH, 3, 1 + team % 3, feature_norm=feature_norm, **EVERYTHING)
    field, learned = ("each", EDGES.shape[1]) if team == 3 else ("shared", None)
    tensors = random_tensors(stack, (NODES, WIDTH), field, learned)
    # The threads' rows differ in their means, which the columns' variances must count.
    tensors["field"] += torch.linspace(-2, 2, NODES)[:, None]
    graph = prepare(EDGES, num_nodes=NODES)
    with native_teams() as teams:
        check_stack(device, torch.float64, graph, stack, tensors, all_layers=team == 3)
    assert teams.count(team) >= 2


@each_instruction_set
@each_team
@pytest.mark.parametrize("feature_norm", FEATURE_NORMS)
def test_a_team_gives_a_general_stack_identical_bits(device, threads, team, feature_norm):
    threads(team)
    graph = prepare(EDGES, num_nodes=NODES)
    stack = nn.PolyStack(WIDTH, 5, 2, feature_norm=feature_norm, dropout=0.2, **EVERYTHING)
    feat, field = (torch.randn(NODES, WIDTH, requires_grad=True) for _ in range(2))
    call = partial(stack, graph, feat, field=field, all_layers=team == 3)
    assert_repeats_on_a_team(team, call, [feat, field, *stack.parameters()])


@each_team
@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_a_team_gives_a_drop_in_identical_bits(threads, team, name, options):
    threads(team)
    layer, graph = getattr(nn, name)(**options), prepare(NARROW_EDGES)
    inputs = torch.randn(NARROW_NODES, width(options)), torch.rand(NARROW_EDGES.shape[1]) + 1
    leaves = [t.requires_grad_() for t in (*inputs, *layer.parameters())]
    assert_repeats_on_a_team(team, partial(run, layer, graph, *inputs), leaves)


@each_team
def test_a_team_prepares_the_graph_that_one_thread_does(threads, team):
    feat = torch.randn(NARROW_NODES, 2)
    threads(team)
    with native_teams() as teams:
        shared = prepare(NARROW_EDGES)
    assert max(teams) == team
    threads(1)
    alone = prepare(NARROW_EDGES)
    assert torch.equal(poly_aggregate(shared, feat, [0, 1]), poly_aggregate(alone, feat, [0, 1]))


def test_a_removed_barrier_fails_these_tests():
    command = [sys.executable, unsynchronised.__file__, unsynchronised.build()]
    environment = {**os.environ, "BIFURDGL_CPU": "baseline"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    environment.pop("BIFURDGL_EMULATOR", None)
    with native_teams():  # skips where the tests themselves would
        report = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert report.stdout.splitlines() == [
        "none removed: values pass, bits pass",
        "ForwardHop removed: values fail, bits fail",
        "BackwardHop removed: values fail, bits fail",
    ], report.stderr
