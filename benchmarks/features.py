"""Everything around the layers: preparation, the spectrum, initialisation, training, import."""

import functools
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

import bifurdgl

from . import graphs, rivals
from .entry import Builders, Entry, WrongAnswerError, fastest
from .suites import OURS, Cell

# Largest at the bottom of the spectrum, where no eigenvector is known in closed form.
HIGH_PASS = (0.2, -0.9, 0.3)
_EPOCHS = 20


def prepare(cell: Cell) -> Builders:
    """From a shuffled edge list to the end of a first narrow hop, forward and backward."""
    structure = graphs.adjacency(cell.graph)
    nodes = structure.shape[0]
    torch.manual_seed(0)
    edges = rivals.edge_index(structure)[:, torch.randperm(structure.nnz)].to(cell.device)
    feat = torch.randn(nodes, 8, device=cell.device, requires_grad=True)

    def ours() -> Tensor:
        return bifurdgl.poly_aggregate(bifurdgl.prepare(edges, num_nodes=nodes), feat, (0.0, 1.0))

    def with_dgl() -> Tensor:
        dgl = rivals.library("dgl")
        graph = dgl.graph((edges[0], edges[1]), num_nodes=nodes)
        sent = feat * graph.out_degrees().float().rsqrt()[:, None]
        return dgl.ops.copy_u_sum(graph, sent) * graph.in_degrees().float().rsqrt()[:, None]

    def with_torch() -> Tensor:
        src, dst = (ids.bincount(minlength=nodes).float().rsqrt()[ids] for ids in edges)
        coo = torch.sparse_coo_tensor(edges.flip(0), src * dst, check_invariants=False)
        return coo.to_sparse_csr() @ feat

    def build(hop: Callable[[], Tensor]) -> Entry:
        def step() -> tuple[Tensor, ...]:
            out = hop()
            return out.detach(), *torch.autograd.grad(out, feat, feat.detach())

        return Entry(step)

    hops = {OURS: ours, "DGL": with_dgl, "torch CSR": with_torch}
    return {name: functools.partial(build, hop) for name, hop in hops.items()}


def overhead(cell: Cell) -> Builders:
    """One layer on a tiny graph, beside torch's product and sine: what a call costs in itself."""
    edges = rivals.edge_index(graphs.adjacency(cell.graph)).to(cell.device)
    graph, layer = bifurdgl.prepare(edges), bifurdgl.nn.PolyConv(cell.width, cell.width)
    feat, out_grad = torch.randn(2, graph.num_src, cell.width, device=cell.device)
    feat, weight = feat.requires_grad_(), layer.to(cell.device).weight

    def build(forward: Callable[[], Tensor], inputs: list[Tensor], role: str) -> Entry:
        return Entry(
            lambda: torch.autograd.grad(forward(), inputs, out_grad), answer=None, role=role
        )

    return {
        OURS: lambda: build(lambda: layer(graph, feat), [feat, *layer.parameters()], ""),
        "torch alone": lambda: build(lambda: (feat @ weight).sin(), [feat, weight], "context"),
    }


def learned_weights(cell: Cell) -> Builders:
    """A stack's training step with edge weights that take a gradient, and with the same fixed."""
    edges = rivals.edge_index(graphs.adjacency(cell.graph)).to(cell.device)
    torch.manual_seed(0)
    graph, weights = bifurdgl.prepare(edges), torch.rand(edges.shape[1], device=cell.device) + 0.5
    stack = bifurdgl.nn.PolyStack(cell.width, cell.layers, cell.order).to(cell.device)
    feat, out_grad = torch.randn(2, graph.num_src, cell.width, device=cell.device)
    shared = [feat.requires_grad_(), *stack.parameters()]

    def build(learned: bool) -> Entry:
        edge_weight = weights.clone().requires_grad_(learned)
        inputs = [*shared, *[edge_weight] * learned]

        def step() -> tuple[Tensor, ...]:
            out = stack(graph, feat, edge_weight)
            return out.detach(), *torch.autograd.grad(out, inputs, out_grad)[: len(shared)]

        return Entry(step, role="" if learned else "context")

    return {OURS: lambda: build(True), "fixed weights": lambda: build(False)}


def _operator(cell: Cell, coeffs: Sequence[float], dtype: type) -> LinearOperator:
    matrix = graphs.normalized(graphs.adjacency(cell.graph)).astype(dtype)

    def apply(vector: np.ndarray) -> np.ndarray:
        out = coeffs[-1] * vector
        for theta in coeffs[-2::-1]:
            out = matrix @ out + theta * vector
        return out

    return LinearOperator(matrix.shape, apply, dtype=dtype)


def _eigsh_as_accurate(cell: Cell, coeffs: Sequence[float]) -> Entry:
    """SciPy's fastest precision, at the loosest tolerance that reaches our residual."""
    exact = _operator(cell, coeffs, np.float64)

    def residual(value: Any, vector: Any) -> float:
        vector = np.asarray(vector, np.float64).ravel()
        return float(np.linalg.norm(exact @ vector - value * vector) / np.linalg.norm(vector))

    mode = bifurdgl.dominant_mode(graphs.adjacency(cell.graph), coeffs)
    target = max(residual(float(mode.value), mode.vector.cpu()), 1e-12)
    steps: dict[str, Callable[[], Any]] = {}
    for dtype in (np.float32, np.float64):
        start = np.random.default_rng(0).standard_normal(exact.shape[0]).astype(dtype)
        operator = _operator(cell, coeffs, dtype)
        for tol in target * 2.0 ** np.arange(4, -5, -1):
            solve = functools.partial(eigsh, operator, 1, v0=start, tol=tol)
            if residual(*solve()) <= target:
                steps[f"{dtype.__name__}, tol={tol:.1e}"] = solve
                break
    if not steps:
        raise WrongAnswerError(f"did not reach a residual of {target:.1e}")
    best = fastest(steps, "cpu")
    return Entry(steps[best], best, answer=lambda pair: [torch.as_tensor(pair[0][0])])


def _on_new_graphs(cell: Cell, call: Callable[[Any], Any], answer: Callable) -> Entry:
    """Each call gets a prepared graph that holds no earlier result."""
    edges, pending = rivals.edge_index(graphs.adjacency(cell.graph)).to(cell.device), []
    return Entry(
        lambda: call(pending.pop()),
        before=lambda: pending.append(bifurdgl.prepare(edges)),
        answer=answer,
    )


def dominant_mode(cell: Cell) -> Builders:
    return {
        OURS: lambda: _on_new_graphs(
            cell,
            lambda graph: bifurdgl.dominant_mode(graph, HIGH_PASS),
            lambda mode: [torch.tensor(float(mode.value))],
        ),
        "SciPy": lambda: _eigsh_as_accurate(cell, HIGH_PASS),
    }


def critical(cell: Cell) -> Builders:
    stack = bifurdgl.nn.PolyStack(cell.width, cell.layers, 2, coeffs=HIGH_PASS).to(cell.device)

    def gains(_: Any) -> list[Tensor]:
        return [torch.linalg.svdvals(stack.weight.detach())]

    def by_hand() -> Entry:
        solver = _eigsh_as_accurate(cell, HIGH_PASS)

        def step() -> None:
            gain = 1.05**0.5 / abs(float(solver.step()[0][0]))
            for weight in stack.weight.detach():
                torch.nn.init.orthogonal_(weight, gain)

        return Entry(step, solver.variant, answer=gains)

    def initialise(graph: Any) -> None:
        bifurdgl.init.critical_(stack, graph, delta=0.05)

    return {OURS: lambda: _on_new_graphs(cell, initialise, gains), "SciPy": by_hand}


def epoch(cell: Cell) -> Builders:
    """The diffusion recipe's run, with its set-up and validation, divided by its epochs."""

    def build() -> Entry:
        from bifurdgl import train

        dataset = graphs.dataset(cell.graph)
        recipe = train.RECIPES["diffusion"](cell.layers, hidden=cell.width, epochs=_EPOCHS)
        task = train.Task.from_dataset(dataset, recipe.scaling, cell.device)
        split = train.choose_split(dataset, "random", 0)
        return Entry(lambda: train.run(recipe, task, split, 0), answer=None, repeats=_EPOCHS)

    return {OURS: build}


def imports(cell: Cell) -> Builders:
    """A new interpreter that imports one library. Ours imports torch, which is thus its floor."""

    def build(module: str) -> Entry:
        rivals.library(module)
        command = [sys.executable, "-c", f"import {module}"]
        step = functools.partial(subprocess.run, command, check=True, capture_output=True)
        return Entry(step, answer=None, role="context" if module == "torch" else "")

    modules = {OURS: "bifurdgl", "torch alone": "torch", "DGL": "dgl"}
    return {name: functools.partial(build, module) for name, module in modules.items()}
