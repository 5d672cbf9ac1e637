"""Higher derivatives, function transforms, compilation, autocast, inference mode and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from layer_cases import CASES, IDS, NODES, as_dgl, looped_edges, run, width
from op_samples import op_samples
from samples import assert_as_near_as_stock
from torch.autograd import forward_ad

from bifurdgl import nn, poly_aggregate, prepare, reference
from bifurdgl.graph import matrix

EDGES = looped_edges()
OWN = [
    ("PolyConv", {"in_feats": 7, "out_feats": 3, "order": 2, "bias": True}),
    ("PolyConv", {"in_feats": 3, "out_feats": 7, "order": 3, "basis": "jacobi(0.5, 1)"}),
    ("PolyStack", {"feats": 5, "num_layers": 3, "order": 2, "basis": "bernstein"}),
    ("PolyStack", {"feats": 5, "num_layers": 4, "share_weight": True, "checkpoint": True}),
]
each_layer = pytest.mark.parametrize(
    ("name", "options"), CASES + OWN, ids=IDS + [f"{name}{i}" for i, (name, _) in enumerate(OWN)]
)
needs_new_compiler = pytest.mark.skipif(
    torch.__version__ < "2.4", reason="this torch's compiler cannot trace the layers"
)


def build(name, options, dtype=torch.float64):
    layer = getattr(nn, name)(**options).to(dtype)
    return layer, torch.randn(NODES, width(options), dtype=dtype)


def edge_weights(dtype=torch.float64):
    return torch.rand(EDGES.shape[1], dtype=dtype) + 0.5


def value_and_grads(call, layer, *inputs):
    inputs = [t.detach().requires_grad_() for t in inputs]
    out = call(*inputs)
    leaves = [*inputs, *layer.parameters()]
    return out, *torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)


def test_the_second_derivative_of_a_sine_layer():
    x = torch.tensor([0.3, 0.5], requires_grad=True)
    out = poly_aggregate(torch.tensor([[0, 1], [1, 0]]), x, [0, 1], "sin")
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    assert curvature.tolist() == pytest.approx([-0.2955, -0.4794], abs=5e-5)


@each_layer
@pytest.mark.parametrize("weighted", [False, True])
def test_second_derivatives(name, options, weighted):
    (layer, feat), graph = build(name, options), prepare(EDGES)
    inputs = {"feat": feat, **dict(layer.named_parameters())}
    inputs |= {"edge_weight": edge_weights()} if weighted else {}

    def call(*tensors):
        return run(layer, graph, **dict(zip(inputs, tensors, strict=True)))

    leaves = [t.detach().requires_grad_() for t in inputs.values()]
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@each_layer
def test_grad_vmap_and_jacobians(name, options):
    layer, feat = build(name, options)
    call, weights = partial(run, layer, prepare(EDGES)), edge_weights()
    parameters = dict(layer.named_parameters())

    def loss(parameters, feat, weights):
        return call(feat, weights, **parameters).sin().sum()

    feats, many_weights = torch.stack([feat, 2 * feat]), torch.stack([weights, weights.flip(0)])
    per_sample = torch.func.vmap(torch.func.grad(loss, (1, 2, 0)), (None, 0, 0))
    *by_input, by_parameter = per_sample(parameters, feats, many_weights)
    for i in range(2):
        expected = value_and_grads(call, layer, feats[i], many_weights[i])[1:]
        for grads, grad in zip([*by_input, *by_parameter.values()], expected, strict=True):
            torch.testing.assert_close(grads[i], 0 * grads[i] if grad is None else grad)
    torch.testing.assert_close(torch.func.vmap(call)(feats), torch.stack([*map(call, feats)]))
    jacobian = torch.autograd.functional.jacobian(lambda x: call(x)[:3], feat)
    torch.testing.assert_close(torch.func.jacrev(call)(feat)[:3], jacobian)
    torch.testing.assert_close(torch.func.jacfwd(call)(feat)[:3], jacobian)


def test_a_graph_first_seen_under_a_transform_stays_usable(dgl):
    graph, feat = as_dgl(dgl, EDGES), torch.randn(NODES, 2, dtype=torch.float64)

    def loss(aggregate, feat):
        return aggregate(graph, feat, [0.2, 0.5, 0.3], "sin", basis="legendre").sum()

    ours, exact = partial(loss, poly_aggregate), partial(loss, reference.poly_aggregate)
    hessian = torch.autograd.functional.hessian
    torch.testing.assert_close(torch.func.hessian(ours)(feat), hessian(exact, feat))
    torch.testing.assert_close(hessian(ours, feat), hessian(exact, feat))


def check_compiled(layer, graph, inputs, backend="aot_eager"):
    torch.compiler.reset()
    call = partial(run, layer, graph)
    compiled = torch.compile(lambda *tensors: call(*tensors), fullgraph=True, backend=backend)
    actual = value_and_grads(compiled, layer, *inputs)
    torch.testing.assert_close(actual, value_and_grads(call, layer, *inputs))


@needs_new_compiler
@each_layer
def test_compiling_on_an_adjacency(name, options):
    layer, feat = build(name, options, torch.float32)
    check_compiled(layer, prepare(EDGES), [feat])


@needs_new_compiler
@pytest.mark.parametrize(("name", "options"), [CASES[0], CASES[4], CASES[6], OWN[2]])
def test_compiling_on_a_dgl_graph_with_learned_edge_weights(dgl, name, options):
    (layer, feat), graph = build(name, options, torch.float32), as_dgl(dgl, EDGES)
    prepare(graph)
    check_compiled(layer, graph, [feat, edge_weights(torch.float32)])


@needs_new_compiler
def test_a_compiled_model_follows_its_graph(dgl):
    torch.compiler.reset()
    layer, graph = nn.GraphConv(4, 3), as_dgl(dgl, EDGES)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        prepare(graph)
        feat = torch.randn(graph.num_nodes(), 4)
        torch.testing.assert_close(compiled(graph, feat), layer(graph.clone(), feat))
        graph.add_edges([0, graph.num_nodes()], [graph.num_nodes(), 1])
    graph.add_nodes(1)
    prepare(graph)
    with pytest.raises(Exception, match="0-in-degree"):
        torch.compile(layer, backend="aot_eager")(graph, torch.randn(graph.num_nodes(), 4))


@pytest.mark.parametrize("case", [CASES[0], CASES[4], OWN[2]])
def test_compiling_without_preparing_only_breaks_the_graph(dgl, case):
    torch.compiler.reset()
    layer, feat = build(*case, torch.float32)
    out = torch.compile(layer, backend="aot_eager")(as_dgl(dgl, EDGES), feat)
    torch.testing.assert_close(out, layer(EDGES, feat))


@needs_new_compiler
@pytest.mark.parametrize(("name", "options"), [CASES[0], CASES[4], OWN[2]])
def test_graphs_of_new_sizes_stop_recompiling(dgl, name, options):
    torch.compiler.reset()
    layer = build(name, options, torch.float32)[0]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for step, nodes in enumerate([20, 31, 45, 26]):
        graph, feat = as_dgl(dgl, looped_edges(nodes), nodes), torch.randn(nodes, width(options))
        prepare(graph)
        with torch._dynamo.config.patch(error_on_recompile=step > 1):
            results = [value_and_grads(partial(f, graph), layer, feat) for f in (compiled, layer)]
        torch.testing.assert_close(*results)


@needs_new_compiler
def test_chebconv_compiles_on_a_batch(dgl):
    torch.compiler.reset()
    batch = dgl.batch([as_dgl(dgl, looped_edges(n), n) for n in (10, 13)])
    layer, feat = build(*CASES[6], torch.float32)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    prepare(batch)
    for lambdas in ([1.5, 1.9], [1.6, 1.7], torch.tensor([1.4, 2.0])):
        torch.testing.assert_close(compiled(batch, feat, lambdas), layer(batch, feat, lambdas))


@needs_new_compiler
def test_inductor():
    layer, feat = build("PolyStack", {"feats": 5, "num_layers": 3, "order": 2}, torch.float32)
    check_compiled(layer, prepare(EDGES), [feat], "inductor")


@pytest.mark.skipif(not hasattr(torch.library, "opcheck"), reason="this torch has no opcheck")
@pytest.mark.parametrize("op", op_samples())
def test_opcheck(op):
    report = torch.library.opcheck(getattr(torch.ops.bifurdgl, op).default, op_samples(True)[op])
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "options"), OWN)
@pytest.mark.parametrize("weighted", [False, True])
def test_autocast(name, options, weighted):
    layer, feat = build(name, options, torch.float32)
    inputs = [feat, edge_weights(torch.float32)] if weighted else [feat]
    call = partial(layer, EDGES)
    casting = torch.autocast("cpu", dtype=torch.bfloat16)(call)
    actual = value_and_grads(casting, layer, *inputs)
    assert [t.dtype for t in actual] == [torch.bfloat16] + [torch.float32] * (len(actual) - 1)
    exact = copy.deepcopy(layer).double()

    def plain(feat, edge_weight=None):
        # The copies stand for autocast's casts.
        tensors = {n: p.clone() for n, p in exact.named_parameters()}
        tensors = {n: p if name == "PolyStack" else p[None] for n, p in tensors.items()}
        settings = {"num_layers": options.get("num_layers"), "basis": exact.basis}
        return reference.poly_stack(
            EDGES, feat.clone(), edge_weight=edge_weight, **tensors, **settings
        )

    compute = partial(value_and_grads, plain, exact, *(t.double() for t in inputs))
    assert_as_near_as_stock(actual, compute, torch.bfloat16)


@each_layer
def test_training_after_a_first_pass_in_inference_mode(dgl, name, options):
    (layer, feat), graph = build(name, options), as_dgl(dgl, EDGES)
    with torch.inference_mode():
        validated = run(layer, graph, feat)
    trained = value_and_grads(partial(run, layer, graph), layer, feat)
    torch.testing.assert_close(trained, value_and_grads(partial(run, layer, EDGES), layer, feat))
    torch.testing.assert_close(validated, trained[0])


def test_threads_share_a_new_graph_and_the_workspaces(dgl):
    edges, stack = looped_edges(1200), nn.PolyStack(64, 3, 2)
    feats = torch.randn(8, 1200, 64).unbind()

    def step(graph, feat):
        return value_and_grads(partial(stack, graph), stack, feat)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(step, as_dgl(dgl, edges, 1200)), feats))
    torch.testing.assert_close(results, [step(edges, feat) for feat in feats])


@pytest.mark.parametrize(("name", "options"), [CASES[0], CASES[4], OWN[2]])
def test_later_steps_neither_check_nor_transpose_the_graph(name, options, monkeypatch):
    layer, feat = build(name, options)
    step = partial(value_and_grads, partial(run, layer, prepare(EDGES)), layer, feat)
    first = step()
    monkeypatch.setattr(matrix, "check_compressed", None)
    monkeypatch.setattr(matrix, "lasting_tensors", None)  # under which it builds whatever it keeps
    torch.testing.assert_close(step(), first)


def test_saved_memory_does_not_grow_with_the_order_or_the_edges():
    def saved_numbers(order, edges):
        stack, sizes = nn.PolyStack(16, 64, order, share_weight=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            stack(edges, torch.randn(NODES, 16))
        return sum(sizes) - stack.coeffs.numel()

    assert saved_numbers(10, EDGES.repeat(1, 9)) == saved_numbers(1, EDGES) > 64 * NODES * 16


def test_64_layers_of_order_10_with_a_shared_weight():
    coeffs = [0.9] + [0.01] * 10
    stack = nn.PolyStack(5, 64, 10, share_weight=True, coeffs=coeffs).double()
    feat = torch.randn(NODES, 5, dtype=torch.float64)
    exact = partial(reference.poly_stack, EDGES, weight=stack.weight, coeffs=stack.coeffs)
    results = (value_and_grads(call, stack, feat) for call in (partial(stack, EDGES), exact))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("name", "options"), OWN)
def test_dual_tensors_carry_the_directional_derivative(name, options):
    layer = partial(getattr(nn, name)(**options).double(), prepare(EDGES, num_nodes=NODES))
    feats = options.get("feats") or options["in_feats"]
    feat, step = torch.randn(2, NODES, feats, dtype=torch.float64)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(feat, step))).tangent
    expected = (layer(feat + 1e-6 * step) - layer(feat - 1e-6 * step)) / 2e-6
    torch.testing.assert_close(tangent, expected)
