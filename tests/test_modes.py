"""Every layer under every mode of torch's, in shuffled order, on graphs that all of them share.

Each pair gives the eager values, and leaves the layer's and the graph's later calls unchanged.
"""

import contextlib
import copy
import random
from functools import partial

import emulator
import pytest
import torch
from layer_cases import CASES, NODES, RELAXATION, arguments, as_dgl, looped_edges, width
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Linear, Sequential, Tanh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from bifurdgl import nn, poly_aggregate, prepare
from bifurdgl.runtime import native

EDGES = looped_edges()
NEW_TORCH = torch.__version__ >= "2.4"


class Aggregate(torch.nn.Module):
    def forward(self, graph, feat, edge_weight):
        return poly_aggregate(
            graph, feat, [0.3, 0.5, 0.2], "tanh", edge_weight=edge_weight, basis="legendre"
        )


class WithField(nn.PolyStack):
    """Gives a general stack its field, and takes one layer's output from each end."""

    def forward(self, graph, feat, edge_weight):
        if self.keep < 1:
            return super().forward(graph, feat, edge_weight, field=feat.cos())
        field = torch.stack([feat.cos() / (1 + layer) for layer in range(self.num_layers)])
        states = super().forward(graph, feat, edge_weight, field=field, all_layers=True)
        return states[0] * states[-1]


LAYERS = [(partial(getattr(nn, name), **options), width(options)) for name, options in CASES] + [
    (partial(nn.SGConv, 4, 3, 2, cached=True), 4),
    (partial(nn.PolyConv, 7, 3, 2, bias=True), 7),
    (partial(nn.PolyConv, 3, 7, 3, torch.nn.GELU(), basis="jacobi(0.5, 1)"), 3),
    (partial(nn.PolyStack, 5, 3, 2, basis="bernstein", dropout=0.3), 5),
    (partial(nn.PolyStack, 5, 4, share_weight=True, checkpoint=True, dropout=0.3), 5),
    (partial(nn.PolyGNN, 6, 5, 3, 3, dropout=0.2, input_dropout=0.2), 6),
    (Aggregate, 2),
    (partial(nn.SAGEConv, 4, 3, "mean", feat_drop=0.3), 4),
    (lambda: nn.GINConv(Sequential(Linear(6, 4), Tanh()), activation=torch.sin), 6),
    (lambda: nn.GINConv(Linear(4, 6), init_eps=0.5, activation=torch.tanh), 4),
]
GENERAL = len(LAYERS)
LAYERS += [
    (partial(WithField, 5, 3, 2, basis="legendre", **RELAXATION), 5),
    (partial(WithField, 5, 3, keep=1, feature_norm="layer", checkpoint=True), 5),
    (lambda: WithField(5, 3, keep=1, feature_norm="batch", period=2).eval(), 5),
    (partial(nn.PolyStack, 5, 3, keep=1, feature_norm="batch", dropout=0.3), 5),
]


class Bound(torch.nn.Module):
    """A layer on its graph, as a function of the features and perhaps of edge weights."""

    def __init__(self, layer, graph):
        super().__init__()
        self.layer, self.structure = layer, graph

    def forward(self, feat, edge_weight=None):
        return self.layer(*arguments(self.layer, self.structure, feat, edge_weight))


def seeded(call, *inputs):
    torch.manual_seed(1)
    return call(*inputs)


def with_grads(call, inputs, model):
    """The output and every gradient. Some modes reach the parameters only through `backward`."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    model.zero_grad()
    out = seeded(call, *leaves)
    out.sin().sum().backward()
    tensors = [*leaves, *model.parameters()]
    return [out, *[torch.zeros_like(t) if t.grad is None else t.grad for t in tensors]]


def eager(model, inputs):
    return with_grads(model, inputs, model)


def without_grad(context, model, inputs):
    with context():
        return [seeded(model, *inputs)]


def autocast(model, inputs):
    """It leaves float64 alone. test_torch_features.py has what it does to float32."""
    return with_grads(torch.autocast("cpu", dtype=torch.bfloat16)(model), inputs, model)


def checkpointed(reentrant, model, inputs):
    return with_grads(partial(checkpoint, model, use_reentrant=reentrant), inputs, model)


def compiled(model, inputs):
    torch.compiler.reset()
    return with_grads(torch.compile(model, backend="aot_eager"), inputs, model)


def exported(strict, model, inputs):
    return with_grads(torch.export.export(model, inputs, strict=strict).module(), inputs, model)


def traced(model, inputs):
    trace = torch.jit.trace(model, tuple(t.flip(0) for t in inputs), check_trace=False)
    return with_grads(trace, inputs, model)


def fx_traced(model, inputs):
    trace = make_fx(model)(*(t.flip(0) for t in inputs))
    return [seeded(trace, *inputs)]


def faked(strict, model, inputs):
    with FakeTensorMode(allow_non_fake_inputs=not strict) as mode:
        fake = {name: mode.from_tensor(t) for name, t in model.state_dict(keep_vars=True).items()}
        leaves = tuple(mode.from_tensor(t).requires_grad_() for t in inputs)
        out = torch.func.functional_call(model, fake, leaves)
        (grad,) = torch.autograd.grad(out.sum(), leaves[0])
    assert isinstance(out, FakeTensor) and isinstance(grad, FakeTensor)
    results = eager(model, inputs)
    assert (out.shape, grad.shape) == (results[0].shape, results[1].shape)
    return results


def by_vjp(model, inputs):
    out, pull_back = seeded(torch.func.vjp, model, *inputs)
    return [out, *pull_back(out.cos())]


def by_jvp(model, inputs):
    return [seeded(torch.func.jvp, model, inputs, inputs)[0]]


def by_vmap(model, inputs):
    batches = [torch.stack([t.flip(0), t]) for t in inputs]
    return [seeded(torch.func.vmap(model, randomness="same"), *batches)[1]]


def unusual_backward(options, model, inputs):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = seeded(model, *leaves)
    batched = "is_grads_batched" in options
    probe = out.cos().expand(2, -1, -1) if batched else out.cos()
    grad = torch.autograd.grad(out, leaves[0], probe, **options)[0]
    return [out, grad[1] if batched else grad]


def within(context, model, inputs):
    with context():
        return eager(model, inputs)


class Onlooker(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def checkpointed_under_a_mode(model, inputs):
    """Backward runs forward again, outside the mode."""

    def call(*leaves):
        with Onlooker():
            return checkpoint(model, *leaves, use_reentrant=False)

    return with_grads(call, inputs, model)


def counting_flops():
    return FlopCounterMode(display=False)


@contextlib.contextmanager
def global_hook():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield


MODES = {
    "eager": eager,
    "no_grad": partial(without_grad, torch.no_grad),
    "inference": partial(without_grad, torch.inference_mode),
    "autocast": autocast,
    "reentrant checkpoint": partial(checkpointed, True),
    "checkpoint": partial(checkpointed, False),
    "jit.trace": traced,
    "make_fx": fx_traced,
    "fake": partial(faked, False),
    "only fake": partial(faked, True),
    "vjp": by_vjp,
    "jvp": by_jvp,
    "vmap": by_vmap,
    "create_graph": partial(unusual_backward, {"create_graph": True}),
    "batched backward": partial(unusual_backward, {"is_grads_batched": True}),
    "module hook": partial(within, global_hook),
    "saved-tensor hooks": partial(
        within, partial(torch.autograd.graph.saved_tensors_hooks, torch.detach, torch.clone)
    ),
    "dispatch mode": partial(within, counting_flops),
    "checkpoint under a dispatch mode": checkpointed_under_a_mode,
    "compile": compiled,
}
TRANSFORMS = ("vjp", "jvp", "vmap")
if NEW_TORCH:
    MODES["export"] = partial(exported, False)
if hasattr(torch.compiler, "is_exporting"):
    MODES["strict export"] = partial(exported, True)


@pytest.mark.filterwarnings("ignore")
def test_every_layer_in_every_mode(dgl):
    shuffler, cases = random.Random(0), []
    for make, feats in LAYERS:
        layer, feat = make().double(), torch.randn(NODES, feats, dtype=torch.float64)
        forms = []
        for inputs in ((feat,), (feat, torch.rand(EDGES.shape[1], dtype=torch.float64) + 0.5)):
            forms.append((inputs, eager(Bound(copy.deepcopy(layer), EDGES), inputs)))
        tracks = layer.training and getattr(layer, "feature_norm", None) == "batch"
        modes = [mode for mode in MODES if not (tracks and mode in TRANSFORMS)]
        cases += [(layer, *shuffler.choice(forms), mode) for mode in modes]
    shuffler.shuffle(cases)
    graph, failures = as_dgl(dgl, EDGES), []
    for layer, inputs, expected, mode in cases:
        # A graph serves a few pairs in turn, so each mode also meets some for the first time.
        if shuffler.random() < 0.4:
            graph = shuffler.choice([partial(as_dgl, dgl)] * 2 + [prepare, torch.clone])(EDGES)
        model = Bound(layer, graph)
        for run in (MODES[mode], eager):
            try:
                results = run(model, inputs)
                torch.testing.assert_close(results, expected[: len(results)])
            except Exception as error:
                stage = mode if run is not eager else f"eager after {mode}"
                failures.append(f"{layer}, {stage}, {type(graph).__name__}: {error!r:.300}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("mode", TRANSFORMS)
def test_a_transform_may_not_move_running_statistics_as_with_torchs_batch_norm(mode):
    stack, inputs = nn.PolyStack(5, 3, feature_norm="batch"), (torch.randn(NODES, 5),)
    stack(EDGES, *inputs)
    before = copy.deepcopy(stack.state_dict())
    for model in (torch.nn.BatchNorm1d(5), Bound(stack, EDGES)):
        with pytest.raises(RuntimeError):
            MODES[mode](model, inputs)
    torch.testing.assert_close(stack.state_dict(), before, rtol=0, atol=0)


@pytest.mark.skipif(not NEW_TORCH, reason="this torch's compiler cannot trace the layers")
def test_compiled_code_moves_running_statistics_once_a_step():
    stack = nn.PolyStack(5, 5, keep=1, feature_norm="batch", checkpoint=True)
    models = [Bound(copy.deepcopy(stack), prepare(EDGES)) for _ in range(2)]
    torch.compiler.reset()
    calls = models[0], torch.compile(models[1], backend="aot_eager", fullgraph=True)
    for feat in torch.randn(2, NODES, 5):
        results = [with_grads(c, [feat], m) for c, m in zip(calls, models, strict=True)]
        torch.testing.assert_close(*results)
    assert models[1].layer.num_batches_tracked == 2
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["jit.trace", *["export"] * NEW_TORCH])
@pytest.mark.parametrize(
    "index", [0, 3, 4, 6, 8, 9, 12, 14, 15, 18, 20, 22, *range(GENERAL, GENERAL + 3)]
)
def test_a_trace_with_edge_index_as_an_input_serves_other_graphs(tracer, index):
    class Model(torch.nn.Module):
        def forward(self, edges, feat):
            return self.layer(*arguments(self.layer, edges, feat))

    (make, feats), model = LAYERS[index], Model()
    model.layer = make().eval()
    example = EDGES, torch.randn(NODES, feats)
    if tracer == "export":
        sizes = {1: torch.export.Dim("edges")}, {0: torch.export.Dim("nodes")}
        trace = torch.export.export(model, example, dynamic_shapes=sizes, strict=False).module()
    else:
        trace = torch.jit.trace(model, example, check_trace=False)
    nodes = 40 if tracer == "export" else NODES  # jit.trace fixes the count of nodes
    edges, feat = looped_edges(nodes, seed=1), torch.randn(nodes, feats)
    results = [with_grads(partial(call, edges), [feat], model) for call in (trace, model)]
    torch.testing.assert_close(*results)
    with pytest.raises((ValueError, RuntimeError), match="ids must lie in" if NEW_TORCH else None):
        trace(edges + 1, feat)


@pytest.mark.emulator
@pytest.mark.skipif(not NEW_TORCH, reason="this torch's compiler cannot trace the layers")
@pytest.mark.parametrize("index", [0, 4, 20])
def test_compiled_code_works_nothing_out_for_the_cuda_kernels(index, monkeypatch):
    """A CUDA graph gets copies of the indices, and may not wait for a new schedule."""
    emulator.load().install(monkeypatch)
    make, feats = LAYERS[index]
    model = Bound(make(), prepare(EDGES))
    inputs = torch.randn(NODES, feats), torch.rand(EDGES.shape[1]) + 0.5
    expected = eager(model, inputs)
    monkeypatch.setattr(native, "schedule", None)
    monkeypatch.setattr(native.extension, "transpose", None)

    def on_copies(graph, _):
        def run(*tensors):
            return graph(*[t.clone() if isinstance(t, torch.Tensor) else t for t in tensors])

        return run

    torch.compiler.reset()
    call = torch.compile(model, backend=on_copies, fullgraph=True)
    torch.testing.assert_close(with_grads(call, inputs, model), expected)
