"""The main workload, L times X ← sin(P(A) X W), for us and for each rival."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import bifurdgl

from . import dense, graphs, rivals
from .entry import Builders, Entry, checked_error, fastest
from .suites import CHECKPOINTED, OURS, TWIN, Cell

COMPILED = "torch.compile"
COMPILED_PYG = "PyG compiled"
RIVALS = ("DGL", "torch CSR", COMPILED, "PyG", COMPILED_PYG, "torch COO")
# A name with this ending runs with torch's switch for TF32 on.
TF32 = " TF32"
# Rivals that are held to one form, since the fastest need not be the leanest.
_IN_ONE_FORM = {
    f"{name} {form}": (name, form)
    for name in ("DGL", "torch CSR", COMPILED)
    for form in (*rivals.FORMS, rivals.FOLDED)
}
CONTENDERS = (OURS, CHECKPOINTED, TWIN, *RIVALS, *_IN_ONE_FORM)
CONTENDERS += tuple(name + TF32 for name in (OURS, *RIVALS))


def leaf(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.detach().to(dtype, copy=True).requires_grad_()


class Problem:
    """A cell's graph, inputs and parameters. Contenders are checked on its first few layers."""

    layer = staticmethod(rivals.layer)
    forms: Sequence[str] = tuple(rivals.FORMS)
    drifts = False  # whether sound contenders part ways at full depth

    def __init__(self, cell: Cell) -> None:
        self.cell, self.dtype = cell, getattr(torch, cell.dtype)
        self.layers = 1 if cell.kind == "aggregate" else cell.layers
        self.shallow = min(self.layers, max(2, min(self.layers // 8, 8)))
        self.matrix = graphs.normalized(graphs.adjacency(cell.graph))
        torch.manual_seed(0)
        shape = self.matrix.shape[0], cell.width
        self.feat = torch.randn(shape, device=cell.device).mul_(0.5).to(self.dtype)
        self.out_grad = torch.randn(shape, device=cell.device).to(self.dtype)
        # Near the critical point, values and gradients keep their size at any depth.
        weight = torch.linalg.qr(torch.randn(self.layers, cell.width, cell.width)).Q * 1.05**0.5
        coeffs = torch.rand(self.layers, cell.order + 1) + 0.1
        coeffs[:, 0] += 2 * cell.order
        self.weight = weight.contiguous().to(self.feat)
        self.coeffs = (coeffs / coeffs.sum(1, keepdim=True)).to(self.feat)

    @functools.cached_property
    def graph(self) -> bifurdgl.Adjacency:
        edges = rivals.edge_index(self.matrix).flip(0).to(self.cell.device)
        return bifurdgl.prepare(edges, num_nodes=self.matrix.shape[0])

    @functools.cached_property
    def exact_product(self) -> rivals.Product:
        csr = rivals.csr_tensor(self.matrix, self.feat.new_empty(0, dtype=torch.float64))
        return functools.partial(rivals.Symmetric.apply, csr.matmul)

    @functools.cached_property
    def one_hop(self) -> Tensor:
        return self.exact_product(self.feat.double())

    @functools.cached_property
    def expected(self) -> Sequence[Tensor]:
        """The shallow network's answer in float64."""
        layer = functools.partial(self.layer, rivals.Convolution("horner"), self.exact_product)
        return answer(self.unfused(layer, self.shallow, 0.0, torch.float64))

    def entry(self, forward: Callable, groups: list[list[Tensor]], dtype: torch.dtype) -> Entry:
        """A step that returns the output, then in training the gradient of each input."""
        feat, out_grad = self.feat.to(dtype).detach().requires_grad_(), self.out_grad.to(dtype)
        groups = [[feat], *filter(None, groups)] if self.cell.mode == "train" else []
        inputs = [tensor for group in groups for tensor in group]

        def step() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(bool(inputs)):
                out = forward(feat)
            return out.detach(), *(torch.autograd.grad(out, inputs, out_grad) if inputs else ())

        def joined(results: Sequence[Tensor]) -> list[Tensor]:
            rest = iter(results[1:])
            return [results[0], *(torch.cat([next(rest).flatten() for _ in g]) for g in groups)]

        return Entry(step, answer=joined)

    def unfused(self, layer: Callable, layers: int, dropout: float, dtype: torch.dtype) -> Entry:
        # Separate leaves spare the rivals the cost of slicing and restacking their parameters.
        thetas = [[leaf(theta, dtype) for theta in row] for row in self.coeffs[:layers]]
        weights = [leaf(w, dtype) for w in self.weight[:layers] if self.cell.kind != "aggregate"]

        def forward(feat: Tensor) -> Tensor:
            for index, row in enumerate(thetas):
                feat = layer(feat, weights[index] if weights else None, row, dropout)
            return feat

        return self.entry(forward, [weights, [theta for row in thetas for theta in row]], dtype)

    def fused(self, name: str, layers: int, dropout: float) -> Entry:
        cell, graph = self.cell, self.graph
        dtype = torch.float32 if name == TWIN else self.dtype
        if cell.kind == "aggregate":
            coeffs = leaf(self.coeffs[0], dtype)
            return self.entry(
                lambda feat: bifurdgl.poly_aggregate(graph, feat, coeffs, "sin"), [[coeffs]], dtype
            )
        modules: list[Any]
        if cell.kind == "loop":
            sizes = cell.width, cell.width, cell.order
            modules = [bifurdgl.nn.PolyConv(*sizes) for _ in range(layers)]
        else:
            options: dict[str, Any] = {"dropout": dropout, "checkpoint": name == CHECKPOINTED}
            modules = [bifurdgl.nn.PolyStack(cell.width, layers, cell.order, **options)]
        for index, module in enumerate(modules):
            part = index if cell.kind == "loop" else slice(layers)
            state = {"weight": self.weight[part], "coeffs": self.coeffs[part]}
            module.to(cell.device, dtype).load_state_dict(state)

        def forward(feat: Tensor) -> Tensor:
            for module in modules:
                feat = module(graph, feat)
            return feat

        groups = [[module.weight for module in modules], [module.coeffs for module in modules]]
        return self.entry(forward, groups, dtype)

    def variants(self, name: str) -> dict[str, Callable[[int, float], Entry]]:
        """The ways in which a contender can run, each as a function of depth and dropout."""
        if name.startswith(OURS):
            return {"": functools.partial(self.fused, name)}
        variants = self.rival_variants(name, self.feat)
        # Many processors have no dense product in half precision, and emulate it slowly.
        if self.dtype.itemsize == 2 and self.cell.device == "cpu":
            wide = self.rival_variants(name, self.feat.float())
            variants |= {f"{variant}, all in float32": make for variant, make in wide.items()}
        return variants

    def rival_variants(self, name: str, feat: Tensor) -> dict[str, Callable[[int, float], Entry]]:
        forms: Sequence[str] = ["powers"] if name == "torch COO" else self.forms
        if name in (COMPILED, COMPILED_PYG):
            forms = self.cell.compiled_forms
        name, *forms = _IN_ONE_FORM.get(name, (name, *forms))
        dense_name, dense_product = dense.best(feat, self.weight[0], self.cell.mode == "train")
        ways = {f"{form}, {dense_name}": rivals.Convolution(form, dense_product) for form in forms}
        if name == COMPILED_PYG:
            return {
                way: functools.partial(
                    self.unfused,
                    rivals.compiled_message_passing(self.layer, convolve, self.matrix, feat),
                    dtype=feat.dtype,
                )
                for way, convolve in ways.items()
            }
        make = rivals.torch_kernels if name == COMPILED else rivals.PRODUCTS[name]
        products = rivals.candidates(make, self.matrix, feat)
        backward = self.cell.mode == "train" and name != COMPILED
        kernel = rivals.best_product(products, feat, self.one_hop, backward)
        if name == COMPILED:
            layers = [
                rivals.compiled_layer(self.layer, c, products[kernel], feat) for c in ways.values()
            ]
        else:
            layers = [functools.partial(self.layer, c, products[kernel]) for c in ways.values()]
        return {
            f"{kernel}, {way}": functools.partial(self.unfused, layer, dtype=feat.dtype)
            for way, layer in zip(ways, layers, strict=True)
        }

    def build(self, name: str) -> Entry:
        cell, tf32 = self.cell, name.endswith(TF32)
        variants = self.variants(name.removesuffix(TF32))
        if tf32:
            variants = {key: functools.partial(with_tf32, make) for key, make in variants.items()}
        shallow = {variant: make(self.shallow, 0.0) for variant, make in variants.items()}
        errors = {
            variant: checked_error(answer(entry), self.expected, "tf32" if tf32 else cell.dtype)
            for variant, entry in shallow.items()
        }
        best = fastest({variant: entry.step for variant, entry in shallow.items()}, cell.device)
        entry = replace(variants[best](self.layers, cell.dropout), variant=best, error=errors[best])
        # Masks differ between contenders, and half precision drifts apart with depth.
        if cell.dropout or self.dtype.itemsize == 2 or self.drifts:
            entry.answer = None
        entry.role = "context" if name == TWIN else ""
        return entry


def with_tf32(make: Callable[[int, float], Entry], layers: int, dropout: float) -> Entry:
    entry = make(layers, dropout)

    def step() -> Any:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return entry.step()
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    return replace(entry, step=step, tf32=True)


def answer(entry: Entry) -> Sequence[Tensor]:
    assert entry.answer is not None
    return entry.answer(entry.step())


def workload(cell: Cell, problem_type: type[Problem] = Problem) -> Builders:
    names = [OURS, *[TWIN] * (cell.dtype in ("bfloat16", "float16"))]
    if cell.device == "cpu":
        names += ["DGL", "torch CSR", COMPILED, "PyG"]
    else:
        # Replayed, the others would run torch CSR's own kernel or a slower one.
        names += ["torch CSR", COMPILED, COMPILED_PYG]
        names += [] if cell.replayed else ["DGL", "PyG", "torch COO"]
        if cell.dtype == "float32":
            names += [name + TF32 for name in names if name not in ("PyG", "torch COO")]
    problem = problem_type(cell)
    wanted = [name for name in cell.contenders if name in CONTENDERS] if cell.contenders else names
    return {name: functools.partial(problem.build, name) for name in wanted}
