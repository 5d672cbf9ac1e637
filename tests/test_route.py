"""Which route a call takes, how short it is, and that every route gives the same answer."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from internals import INSTRUCTION_SETS, native_calls, was_renumbered
from samples import awkward_edges
from torch.utils.checkpoint import checkpoint

import bifurdgl
from bifurdgl import nn, poly_aggregate, prepare
from bifurdgl.graph.matrix import Reordered
from bifurdgl.ops import numbering
from bifurdgl.runtime import native, plan, private

EDGES = awkward_edges()
each_instruction_set = pytest.mark.parametrize("device", INSTRUCTION_SETS, indirect=True)


@pytest.mark.parametrize("make", [nn.PolyConv, nn.PolyStack, nn.GraphConv])
def test_the_kernel_is_at_most_five_calls_from_forward(make, monkeypatch):
    layer, feat, depths = make(4, 4), torch.randn(61, 4, requires_grad=True), []
    graph = torch.cat([EDGES, torch.arange(61).expand(2, -1)], 1)
    entry = native.entry

    def kernel(run, call, fields):
        frame, depth = sys._getframe(), 0
        while frame.f_code is not make.forward.__code__:
            frame, depth = frame.f_back, depth + 1
        depths.append(depth)
        run(call, fields)

    monkeypatch.setattr(native, "entry", lambda *where: partial(kernel, entry(*where)))
    layer(graph, feat)
    assert len(depths) == 1 and depths[0] <= 5


def test_graphs_of_any_size_share_a_plan():
    layer, plans = nn.PolyConv(5, 5), []
    for nodes in (10, 20, 30):
        layer(awkward_edges(nodes), torch.randn(nodes, 5)).sum().backward()
        plans.append(plan._plan.cache_info().misses)
    assert plans[0] == plans[-1]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_learned_edge_weights_take_the_fused_route(checkpointed):
    stack, weight = nn.PolyStack(8, 8, 3, checkpoint=checkpointed), torch.rand(EDGES.shape[1])
    with native_calls() as calls:
        stack.norm = "none"  # whose values need no hops of their own
        stack(EDGES, torch.randn(61, 8), weight.requires_grad_()).sum().backward()
    segments = ["forward"] * 4 + ["forward", "backward"] * 4
    assert calls == (segments if checkpointed else ["forward", "backward"])
    assert weight.grad.any()


def communities(nodes=1200, size=40):
    inside = torch.randint(size, (2, 4 * nodes)) + size * torch.randint(nodes // size, (4 * nodes,))
    return torch.randperm(nodes)[inside]


def results(call, feat, weight, stack):
    leaves = [t.detach().requires_grad_() for t in (feat, weight)]
    stack.zero_grad()
    torch.manual_seed(1)
    out = call(*leaves)
    out.square().sum().backward()
    return out, *[t.grad for t in (*leaves, *stack.parameters())]


@each_instruction_set
@pytest.mark.parametrize("width", [7, 32])
def test_one_seed_gives_one_dropout_mask_on_every_route(device, width, monkeypatch):
    edges, stack = communities(), nn.PolyStack(width, 18, 4, dropout=0.1).double()
    feat, weight = torch.randn(1200, width).double(), torch.rand(edges.shape[1]).double() + 0.5
    graph = prepare(edges, num_nodes=1200)
    call = partial(stack, graph)
    monkeypatch.setattr(numbering, "_MARGIN", float("inf"))
    expected = results(call, feat, weight, stack)
    assert not was_renumbered(graph) and 0.08 < (expected[0] == 0).double().mean() < 0.12
    monkeypatch.setattr(numbering, "_MARGIN", 0)

    def check(call):
        torch.testing.assert_close(results(call, feat, weight, stack), expected)

    check(call)
    assert was_renumbered(graph)
    check(partial(checkpoint, call, use_reentrant=True))
    check(lambda x, w: call(x.unsqueeze(1), w).squeeze(1))
    torch.manual_seed(1)
    out = call(feat.requires_grad_(), weight)
    (grad,) = torch.autograd.grad(out.square().sum(), feat, create_graph=True)
    torch.testing.assert_close(grad, expected[1])
    for stack.checkpoint in (False, True):
        for stack.activation in ("sin", lambda z: z.sin()):
            check(call)


def test_only_a_call_that_dwarfs_the_search_seeks_a_numbering():
    edges, feat = communities(), torch.randn(1200, 64)
    for layers, renumbers in ((16, False), (64, True)):
        graph, stack = prepare(edges, num_nodes=1200), nn.PolyStack(64, layers)
        with torch.no_grad():
            stack(graph, feat)
        assert was_renumbered(graph) == renumbers


@each_instruction_set
def test_earlier_calls_change_no_bit_of_a_result(device):
    graph, feat = prepare(communities(), num_nodes=1200), torch.randn(1200, 32)
    stack = nn.PolyStack(32, 30, dropout=0.1)

    def infer_and_train():
        torch.manual_seed(1)
        with torch.no_grad():
            inferred = stack(graph, feat)
        return inferred, torch.autograd.grad(stack(graph, feat).sum(), stack.weight)

    first = infer_and_train()
    assert not was_renumbered(graph)
    for _ in range(8):
        torch.testing.assert_close(infer_and_train(), first, rtol=0, atol=0)
    assert was_renumbered(graph), "repeated inference must have paid for a numbering"


@pytest.mark.parametrize("make", [partial(nn.PolyStack, 4, 3), partial(nn.TAGConv, 4, 4)])
def test_saved_tensor_hooks_cost_no_transposes(make, monkeypatch):
    layer, graph, feat = make(), prepare(EDGES, num_nodes=61), torch.randn(61, 4).requires_grad_()

    def step():
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.clone):
            return torch.autograd.grad(layer(graph, feat).sum(), feat)

    first = step()
    monkeypatch.setattr(native.extension, "transpose", None)
    monkeypatch.setattr(Reordered, "take", None)
    torch.testing.assert_close(step(), first)


def test_tensors_whose_memory_is_not_their_values():
    feat = torch.randn(61, 3, requires_grad=True)
    out = poly_aggregate(EDGES, feat, [0.5, 0.5])
    assert not torch.autograd.grad(out.sgn().sum(), feat)[0].any()  # a zero tensor with no memory
    assert torch.equal(poly_aggregate(EDGES, torch._neg_view(feat), [0.5, 0.5]), -out)


@each_instruction_set
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_fading_signal_never_becomes_subnormal(device, dtype):
    smallest = torch.finfo(dtype).tiny
    stack = nn.PolyStack(16, 8, 1, coeffs=[0.45, 0.05]).to(dtype)
    feat = (torch.randn(61, 16, dtype=dtype) * smallest * 5000).requires_grad_()
    out = stack(EDGES, feat)
    for result in (out, *torch.autograd.grad(out, feat, feat.detach())):
        assert result.any() and not result.all(), "the signal must be on the edge of fading"
        assert result[result != 0].abs().min() >= smallest
    assert torch.tensor(smallest, dtype=dtype) / 4 > 0, "the thread's own mode must be restored"


@each_instruction_set
def test_subnormal_float16_features_are_kept(device):
    feat = torch.arange(1, 1024, dtype=torch.int16).view(torch.float16).unsqueeze(0)
    assert torch.equal(poly_aggregate(torch.tensor([[0], [0]]), feat, [0, 1]), feat)


def run_python(code):
    root = Path(bifurdgl.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


INTERRUPTED = """
import signal, torch
from bifurdgl import nn, prepare
torch.set_num_threads(2)
graph, feat = prepare(torch.randint(5000, (2, 50_000)), num_nodes=5000), torch.randn(5000, 64)
short = nn.PolyStack(64, 2)
expected = short(graph, feat)
endless = nn.PolyStack(64, 10**9, share_weight=True, share_filter=True).requires_grad_(False)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 1)
try:
    endless(graph, feat)
except KeyboardInterrupt:
    print("stopped", torch.equal(short(graph, feat), expected))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
def test_a_signal_ends_a_call_that_would_take_days():
    assert run_python(INTERRUPTED) == "stopped True\n"


SHARDED = """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from bifurdgl import init, nn
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
mesh, graph = init_device_mesh("cpu", (1,)), torch.randint(20, (2, 80))
models = [nn.PolyGNN(5, 4, 3, 3, bias=True) for _ in range(2)]
fully_shard(models[1], mesh=mesh)
assert hasattr(models[1].stack.weight, "placements")
for change in (lambda m: m.stack.reset_parameters(), lambda m: init.critical_(m, graph)):
    for model in models:
        torch.manual_seed(0)
        change(model)
    for plain, sharded in zip(*(model.stack.parameters() for model in models)):
        assert torch.equal(plain, sharded.full_tensor())
models[1].reset_parameters()
models[1](graph, torch.randn(20, 5)).sum().backward()
print(bool(models[1].stack.weight.grad.full_tensor().any()))
"""


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no public FSDP2")
def test_sharded_parameters_can_be_set():
    assert run_python(SHARDED) == "True\n"


WITHOUT_PRIVATE_NAMES = """
import torch
names = "_len_torch_dispatch_stack", "_has_storage", "_get_dispatch_mode"
hidden = {name: vars(torch._C).pop(name) for name in names}
from bifurdgl import nn, reference
vars(torch._C).update(hidden)
graph, feat, stack = torch.randint(9, (2, 30)), torch.randn(9, 4), nn.PolyStack(4, 2)
weight = torch.rand(30, requires_grad=True)
outs = stack(graph, feat, weight), reference.poly_stack(
    graph, feat, stack.weight, stack.coeffs, edge_weight=weight
)
torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), weight)) for out in outs])
"""


def test_private_modules_of_torch_are_named_in_one_file():
    sources = Path(bifurdgl.__file__).parent.rglob("*.py")
    named = r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
    users = {path.name for path in sources if re.search(named, path.read_text(encoding="utf-8"))}
    assert users <= {"private.py"}


def test_the_stand_in_for_torchs_tree_map_reaches_every_tensor():
    nested = {"loss": torch.ones(1), "more": ([torch.zeros(1)], "text")}
    for map_only in (private.map_only, private._map_by_fx):
        assert map_only(torch.Tensor, float, nested) == {"loss": 1, "more": ([0], "text")}


def test_private_names_that_torch_drops_break_nothing():
    assert run_python(WITHOUT_PRIVATE_NAMES) == ""
