"""Whatever DGL's layer accepts, its drop-in accepts, with the same result.

Both get the same odd inputs, in seeded combinations. A case that DGL refuses proves nothing.
"""

import copy
import inspect
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from internals import native_calls
from layer_cases import as_dgl, looped_edges

import bifurdgl
from bifurdgl import nn
from bifurdgl.nn.sageconv import Dropout

NAMES = [name for name in nn.__all__ if not name.startswith("Poly")]
DRAWS = 5000 if os.environ.get("BIFURDGL_TEST_PROFILE") == "long" else 250
TAKE_PAIRS = ("GraphConv", "SAGEConv", "GINConv")


def graphs(dgl):
    plain, ends = as_dgl(dgl, looped_edges(9), 9), ([0, 1, 1, 4, 3], [2, 0, 1, 1, 0])
    types = {("a", "to", "b"): ends}
    return [
        *[plain] * 4,
        plain.int(),
        plain.formats("csc"),
        plain.formats("coo"),
        dgl.reverse(plain),
        dgl.batch([plain, as_dgl(dgl, looped_edges(2), 2)]),
        dgl.graph(ends, num_nodes=7),
        dgl.graph(([0], [0])),
        dgl.graph(([], []), num_nodes=3),
        dgl.graph(([], []), num_nodes=0),
        dgl.heterograph({("a", "to", "a"): ends}),
        dgl.heterograph(types),
        dgl.heterograph(types, {"a": 5, "b": 5}),
        dgl.heterograph(types, {"a": 5, "b": 8}),
        dgl.heterograph({**types, ("b", "back", "a"): ends[::-1]})["to"],
        dgl.to_block(dgl.in_subgraph(plain, [4, 1]), [4, 1]),
        dgl.to_block(dgl.in_subgraph(plain, [4, 1]), [4, 1], include_dst_in_src=False),
        dgl.create_block(([], []), num_src_nodes=3, num_dst_nodes=2),
    ]


class Draw(random.Random):
    def usually(self, usual, *odd):
        return usual if self.random() < 0.7 else self.choice(odd)

    def count(self, number):
        return self.usually(int, np.int64, torch.tensor)(number)

    def options(self, name, sizes):
        factor = self.usually(0.3, 0, 1, -0.5, np.float32(0.5), torch.tensor(0.25))
        factor = self.usually(factor, factor, torch.nn.Parameter(torch.rand(sizes[0])))
        kinds = ("mean", "gcn", "pool", "lstm") if name == "SAGEConv" else ("sum", "mean", "max")
        norms = ("both", "left", "right", "none") if name == "GraphConv" else (None, torch.sin)
        linear, last = torch.nn.Linear(*sizes), torch.nn.Linear(sizes[1], 2)
        steps = [linear, self.choice([torch.nn.ReLU(True), torch.nn.ELU(inplace=True)]), last]
        steps = self.usually(steps, [], steps[:1], [torch.nn.Tanh(), *steps])
        offered = {
            "in_feats": self.count(sizes[0]),
            "out_feats": self.count(sizes[1]),
            "k": self.usually(self.count(self.choice([1, 2, 3])), True, int(name == "ChebConv")),
            "norm": self.choice(norms),
            "weight": self.usually(True, False),
            "bias": self.usually(True, False, 0, None),
            "activation": self.choice([None, torch.tanh, torch.nn.ReLU(True), torch.nn.PReLU()]),
            "allow_zero_in_degree": True,
            "alpha": factor,
            "layer": self.usually(2, 0.5, -4, torch.tensor(3)),
            "lambda_": self.usually(1, 0, np.float64(0.5), torch.tensor(1.5)),
            "project_initial_features": self.choice([True, False]),
            "aggregator_type": self.choice(kinds[:2] + kinds),
            "feat_drop": self.usually(0.0, 0.5),
            "apply_func": self.choice([None, torch.cos, linear, torch.nn.Sequential(*steps)]),
            "init_eps": self.usually(0, -1, 0.25, np.float64(0.5), torch.tensor(0.5)),
            "learn_eps": self.choice([True, False]),
        }
        if name == "SAGEConv":
            offered["in_feats"] = self.usually(offered["in_feats"], (sizes[0], 2), sizes[:1] * 2)
        accepted = inspect.signature(getattr(nn, name)).parameters
        return {key: value for key, value in offered.items() if key in accepted}

    def tensor(self, shape, dtype):
        values = (torch.rand(shape) + 0.5).to(dtype)
        return self.usually(
            lambda: values,
            lambda: values.transpose(0, -1).contiguous().transpose(0, -1),
            lambda: values.repeat_interleave(2, 0)[::2],
            lambda: values[:1].expand(shape),
        )()

    def features(self, shape, dtype):
        feat = self.tensor(shape, dtype)
        odd = (3 * feat).long(), (3 * feat).byte(), feat.to_sparse(), feat.float()
        return self.usually(feat, feat, *odd)

    def arguments(self, name, graph, sizes, dtype):
        sources, rows, edges = graph.num_src_nodes(), graph.num_dst_nodes(), graph.num_edges()
        tail = self.usually(sizes[:1], (13, sizes[0]), (13, 1, sizes[0]))
        given = {"feat": self.features((sources, *tail), dtype)}
        if name in TAKE_PAIRS and self.random() < 0.4:
            shape = self.usually((rows, *tail), (rows, *tail[:-1], 2), (1, *tail), (rows, 1))
            given["feat"] = given["feat"], self.features(shape, dtype)
        if name == "GCN2Conv":
            shape = self.usually((sources, *tail), (sources + 2, *tail), (1, *tail), (sources, 1))
            given["feat_0"] = self.features(shape, dtype)
        if name == "GraphConv":
            shape = self.usually(None, sizes, (sizes[0], 5), sizes[:1], (1, *sizes))
            given["weight"] = shape and self.tensor(shape, dtype)
        if name == "ChebConv":
            count = graph.batch_size
            shape = self.usually((count,), (count, 1), (count, sizes[0]))
            lambdas = [1.5] * count, [[2]] * count, torch.full(shape, 2), self.tensor(shape, dtype)
            given["lambda_max"] = self.choice(lambdas)
        elif self.random() < 0.5:
            channels = self.usually((), (1,), (1, 1), tail, sizes[1:], (*tail[:-1], 1))
            given["edge_weight"] = self.tensor((edges, *channels), dtype)
        return given


def is_a_listed_fault(name, options, graph, given):
    """Whether docs/dgl.md says that DGL gets this case wrong."""
    feat, *others = given["feat"] if isinstance(given["feat"], tuple) else [given["feat"]]
    edge_weight, weight = given.get("edge_weight"), given.get("weight")
    axes = max(feat.dim(), 0 if edge_weight is None else edge_weight.dim())
    if options.get("aggregator_type") == "gcn":
        return axes > 2 or (bool(others) and len(graph.ntypes) == 1)
    if name in ("SGConv", "GCN2Conv"):
        return axes > 2 and (edge_weight is None or given.get("feat_0", feat).dim() < axes)
    if name == "ChebConv":
        return axes > 2 or (isinstance(given["lambda_max"], list) and not feat.is_floating_point())
    if name == "GraphConv":
        axes_differ = axes != (others or [feat])[0].dim() or getattr(weight, "ndim", 2) != 2
        return axes_differ and options["norm"] in ("both", "right")
    return axes > feat.dim()


def outcome(layer, graph, given):
    """The output, and the gradient of each dense floating input and of each parameter."""
    leaves = []

    def leaf(value):
        if isinstance(value, tuple):
            return tuple(map(leaf, value))
        if torch.is_tensor(value) and value.is_floating_point() and not value.is_sparse:
            leaves.append(value := value.detach().requires_grad_())
        return value

    torch.manual_seed(0)
    out = layer(graph, **{key: leaf(value) for key, value in given.items()})
    leaves += layer.parameters()
    loss = out.sin().sum() + sum(0 * each.sum() for each in leaves)
    return [out, *(torch.autograd.grad(loss, leaves) if leaves else ())]


def describe(value):
    if isinstance(value, tuple):
        return tuple(map(describe, value))
    is_tensor = torch.is_tensor(value)
    return (
        f"{tuple(value.shape)} {value.dtype}{' sparse' * value.is_sparse}" if is_tensor else value
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_odd_inputs(dgl, name):
    draw, pool, compared, failures = Draw(name), graphs(dgl), 0, []
    for _ in range(DRAWS):
        sizes = draw.choice([(6, 3), (3, 6), (4, 4), (1, 4), (4, 1)])
        graph, dtype = draw.choice(pool), draw.usually(torch.float32, torch.float64)
        options, given = draw.options(name, sizes), draw.arguments(name, graph, sizes, dtype)
        if is_a_listed_fault(name, options, graph, given):
            continue
        try:
            theirs = getattr(dgl.nn, name)(**copy.deepcopy(options)).to(dtype)
            if name == "SAGEConv":  # the masks differ, as docs/dgl.md says
                theirs.feat_drop = Dropout(options["feat_drop"])
            expected = outcome(theirs, graph, given)
        except Exception:
            continue
        compared += 1
        try:
            ours = getattr(nn, name)(**options).to(dtype)
            ours.load_state_dict(theirs.state_dict())
            actual = outcome(ours, graph, given)
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        except Exception as error:
            inputs = {key: describe(value) for key, value in given.items()}
            shape = graph.num_src_nodes(), graph.num_dst_nodes(), graph.num_edges()
            failures.append(f"{error!r:.200} for {options} on {shape}, {dtype}: {inputs}")
    assert not failures, f"{len(failures)} of {compared}\n" + "\n".join(failures[:12])
    assert compared > DRAWS / 6


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "pool", "lstm"])
@pytest.mark.parametrize("bias", [True, False])
def test_sageconv_draws_what_dgl_draws(dgl, aggregator, bias):
    states = []
    for source in (nn, dgl.nn):
        torch.manual_seed(3)
        states.append(source.SAGEConv((4, 2), 3, aggregator, bias=bias).state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("aggregator", ["mean", "gcn", "sum"])
def test_a_layer_on_a_block_is_one_native_call_each_way(dgl, aggregator):
    block = dgl.to_block(dgl.in_subgraph(as_dgl(dgl, looped_edges()), [4, 1]), [4, 1])
    is_gin = aggregator == "sum"
    layer = nn.GINConv(torch.nn.Linear(4, 4)) if is_gin else nn.SAGEConv(4, 4, aggregator)
    feat = torch.randn(block.num_src_nodes(), 4, requires_grad=True)
    layer(block, feat)  # which normalises the block
    with native_calls() as calls:
        layer(block, feat).sum().backward()
    assert calls == ["forward", "backward"]


def test_ginconv_fuses_the_start_of_a_sequential_unless_it_has_hooks():
    first, last, called = torch.nn.Linear(4, 3), torch.nn.Linear(3, 2), []
    layer = nn.GINConv(torch.nn.Sequential(first, torch.nn.ReLU(), last))
    graph, feat = bifurdgl.prepare(looped_edges(9)), torch.randn(9, 4)
    with torch.profiler.profile() as profile:
        fused = layer(graph, feat)
    assert [event.name for event in profile.events()].count("aten::linear") == 1
    layer.apply_func.register_forward_hook(lambda *_: called.append(True))
    torch.testing.assert_close(layer(graph, feat), fused)
    assert called


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_sageconv_drops_features_with_the_kernels_masks(rate):
    layer, feat = nn.SAGEConv(50, 50, "gcn", rate, bias=False), torch.ones(200, 50)
    torch.nn.init.eye_(layer.fc_neigh.weight)
    graph = bifurdgl.prepare(torch.empty(2, 0, dtype=torch.long), num_nodes=200)
    torch.testing.assert_close(layer.eval()(graph, feat), feat)
    with native_calls() as calls:
        out = layer.train()(graph, feat)
    assert calls == ["forward"] * 2
    assert (out == 0).float().mean() == pytest.approx(rate, abs=0.02)
    torch.testing.assert_close(out * (1 - rate), (out != 0).float())


def test_graphconv_stays_fused_with_learned_edge_weights():
    edges, feat = looped_edges(9), torch.randn(9, 4)
    weights = torch.rand(edges.shape[1], requires_grad=True)
    with native_calls() as calls:
        nn.GraphConv(4, 4)(edges, feat, edge_weight=weights).sum().backward()
    assert calls == ["forward", "backward"] and weights.grad.any()


def test_what_sageconv_and_ginconv_refuse(dgl):
    with pytest.raises(dgl.DGLError, match="aggregator_type must"):
        nn.SAGEConv(1, 1, "sum")
    with pytest.raises(KeyError, match="aggregator_type must"):
        nn.GINConv(None, "gcn")
    graph, feat = dgl.heterograph({("a", "to", "b"): ([0, 2], [1, 0])}), torch.ones(3, 4)
    for layer in (nn.SAGEConv(4, 2, "pool"), nn.GINConv(None, "max")):
        with pytest.raises(TypeError, match="graph must be a DGLGraph"):
            layer(bifurdgl.prepare(graph), feat)
    for layer in (nn.SAGEConv(4, 2, "mean"), nn.GINConv()):
        with pytest.raises(ValueError, match="second item has 2 rows"):
            layer(graph, feat)
        with pytest.raises(ValueError, match="the destinations' feat must"):
            layer(graph, (feat, feat[:2, :3]))
    with pytest.raises(dgl.DGLError, match="pair of one shape"):
        nn.SAGEConv(4, 2, "gcn")(graph, (feat, feat[:2, :3]))


def test_any_other_name_is_dgls_own(dgl):
    from bifurdgl.nn import GATConv, HeteroGraphConv

    assert (GATConv, HeteroGraphConv) == (dgl.nn.GATConv, dgl.nn.HeteroGraphConv)
    with pytest.raises(AttributeError, match="neither has dgl"):
        _ = nn.NoSuchConv


WITHOUT_DGL = """
import sys
from bifurdgl.nn import *
import bifurdgl
assert not hasattr(bifurdgl.nn, "__wrapped__") and "dgl" not in sys.modules
sys.modules["dgl"] = None
bifurdgl.nn.GATConv
"""


def test_another_name_says_that_it_needs_dgl():
    command, root = [sys.executable, "-c", WITHOUT_DGL], Path(bifurdgl.__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "no attribute 'GATConv', and DGL, which may, cannot be imported" in done.stderr
