"""The rivals' sparse products, and the layer that is built on them.

Every benchmark graph is symmetric, so a rival's cached transpose is its matrix itself.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from .dense import Dense
from .entry import MissingError, WrongAnswerError, checked_error, fastest

Product = Callable[[Tensor], Tensor]


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise MissingError(str(error)) from error


def edge_index(matrix: sparse.csr_matrix) -> Tensor:
    entries = matrix.tocoo()
    return torch.stack([torch.from_numpy(entries.row), torch.from_numpy(entries.col)]).long()


def csr_tensor(matrix: sparse.csr_matrix, like: Tensor, index: torch.dtype = torch.int32) -> Tensor:
    ids = [torch.from_numpy(ids).to(like.device, index) for ids in (matrix.indptr, matrix.indices)]
    values = torch.from_numpy(matrix.data).to(like.device, like.dtype)
    return torch.sparse_csr_tensor(*ids, values, matrix.shape, check_invariants=False)


def dgl_graph(matrix: sparse.csr_matrix, device: torch.device | str) -> Any:
    dgl = library("dgl")
    dst, src = edge_index(matrix).int()
    try:
        graph = dgl.graph((src, dst), num_nodes=matrix.shape[0]).to(device)
    except dgl.DGLError as error:
        raise MissingError(f"this DGL does not run on {device}") from error
    graph.create_formats_()
    return graph


class Symmetric(torch.autograd.Function):
    """Torch's own backward would transpose the matrix on every call."""

    @staticmethod
    def forward(ctx: Any, product: Product, feat: Tensor) -> Tensor:
        ctx.product = product
        return product(feat)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.product(grad.contiguous())


def torch_kernels(matrix: sparse.csr_matrix, like: Tensor) -> dict[str, Product]:
    csr = csr_tensor(matrix, like)

    def addmm(feat: Tensor) -> Tensor:
        out = torch.empty_like(feat)
        return torch.addmm(out, csr, feat, beta=0, out=out)

    kernels: dict[str, Product] = {"mm": csr.matmul, "addmm": addmm}
    if like.device.type == "cpu":
        kernels["mm reduce"] = lambda feat: torch.sparse.mm(csr, feat, "sum")
    return kernels


def _torch_csr(matrix: sparse.csr_matrix, like: Tensor) -> dict[str, Product]:
    kernels = torch_kernels(matrix, like)
    return {name: functools.partial(Symmetric.apply, kernel) for name, kernel in kernels.items()}


def _dgl(matrix: sparse.csr_matrix, like: Tensor) -> dict[str, Product]:
    graph, ops = dgl_graph(matrix, like.device), library("dgl").ops
    values = torch.from_numpy(matrix.data).to(like)[:, None]
    scale = graph.in_degrees().double().rsqrt().to(like)[:, None]
    return {
        "u_mul_e_sum": lambda feat: ops.u_mul_e_sum(graph, feat, values),
        "copy_u_sum": lambda feat: ops.copy_u_sum(graph, feat * scale) * scale,
    }


def _pyg(matrix: sparse.csr_matrix, like: Tensor) -> dict[str, Product]:
    pyg, csr = library("torch_geometric"), csr_tensor(matrix, like, torch.int64)
    index = pyg.EdgeIndex(
        edge_index(matrix).to(like.device), sparse_size=matrix.shape, sort_order="row"
    ).fill_cache_()
    values = csr.values()
    return {
        "spmm": lambda feat: pyg.utils.spmm(csr, feat),
        "EdgeIndex": lambda feat: index.matmul(feat, input_value=values),
    }


def _coo(matrix: sparse.csr_matrix, like: Tensor) -> dict[str, Product]:
    coo = csr_tensor(matrix, like, torch.int64).to_sparse_coo().coalesce()
    return {"sparse.mm": lambda feat: torch.sparse.mm(coo, feat)}


PRODUCTS = {"DGL": _dgl, "torch CSR": _torch_csr, "PyG": _pyg, "torch COO": _coo}


def candidates(make: Callable, matrix: sparse.csr_matrix, like: Tensor) -> dict[str, Product]:
    """A rival's products. In half precision, which some lack, each may also run in float32."""
    products = make(matrix, like)
    if like.dtype.itemsize == 2:
        for name, wide in make(matrix, like.new_empty(0, dtype=torch.float32)).items():
            products[f"{name} in float32"] = lambda x, wide=wide: wide(x.float()).to(x.dtype)
    return products


def best_product(
    products: dict[str, Product], feat: Tensor, expected: Tensor, backward: bool
) -> str:
    """The fastest of the products that take this dtype and get `expected` from `feat`."""
    feat = feat.detach().requires_grad_(backward)

    def step(product: Product) -> Tensor:
        out = product(feat)
        # The matrix is symmetric, so this gradient is the same product again.
        return torch.autograd.grad(out, feat, feat.detach())[0] if backward else out

    steps, failure = {}, None
    for name, product in products.items():
        try:
            checked_error([step(product)], [expected], str(feat.dtype).removeprefix("torch."))
            steps[name] = functools.partial(step, product)
        except Exception as error:  # DGL's errors have no narrower base class
            failure = error.with_traceback(None)
    if not steps:
        raise failure or WrongAnswerError("no product")
    return fastest(steps, feat.device.type)


def powers(product: Product, feat: Tensor, thetas: Sequence[Tensor]) -> Tensor:
    out = thetas[0] * feat
    for theta in thetas[1:]:
        feat = product(feat)
        out = torch.addcmul(out, theta, feat)
    return out


def horner(product: Product, feat: Tensor, thetas: Sequence[Tensor]) -> Tensor:
    out = thetas[-1] * feat
    for theta in thetas[-2::-1]:
        out = torch.addcmul(product(out), theta, feat)
    return out


FORMS = {"horner": horner, "powers": powers}
# Horner's rule with each θₖ folded into its own W: more products, but X W is never kept.
FOLDED = "folded"


@dataclass(frozen=True)
class Convolution:
    """P(A) X W, in one of FORMS or FOLDED."""

    form: str
    dense: Dense = torch.matmul

    def __call__(
        self, product: Product, feat: Tensor, weight: Tensor | None, thetas: Sequence[Tensor]
    ) -> Tensor:
        if self.form != FOLDED:
            mixed = feat if weight is None else self.dense(feat, weight)
            return FORMS[self.form](product, mixed, thetas)
        out = self.dense(feat, thetas[-1] * weight)
        for theta in thetas[-2::-1]:
            if self.dense is torch.matmul:
                out = torch.addmm(product(out), feat, theta * weight)
            else:
                out = product(out) + self.dense(feat, theta * weight)
        return out


def layer(
    convolve: Convolution,
    product: Product,
    feat: Tensor,
    weight: Tensor | None,
    thetas: list,
    drop: float,
) -> Tensor:
    out = convolve(product, feat, weight, thetas).sin()
    return torch.nn.functional.dropout(out, drop) if drop else out


# torch.compile cannot trace a sparse tensor, so the product is an opaque op. Its kernel is looked
# up when it runs, which lets one compiled layer serve every graph.
_current_kernel: dict[torch.dtype, Product] = {}
_OPS = torch.library.Library("benchmarks", "DEF")
_OPS.define("product(Tensor feat) -> Tensor")
_OPS.impl("product", lambda feat: _current_kernel[feat.dtype](feat), "CompositeExplicitAutograd")
_OPS.impl("product", lambda feat: feat.new_empty(feat.shape), "Meta")


def _below_autograd(feat: Tensor) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.benchmarks.product(feat)


def _with_autograd(feat: Tensor) -> Tensor:
    # Compiled code has its own backward, and should not pay for a Function.
    is_recorded = torch.is_grad_enabled() and feat.requires_grad
    return Symmetric.apply(_below_autograd, feat) if is_recorded else _below_autograd(feat)


_OPS.impl("product", _with_autograd, "Autograd")


@functools.cache
def _compiled(layer: Callable, convolve: Convolution, dynamic: bool) -> Callable:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # Past the limit torch would run the layer eagerly, under the compiled rival's name.
    dynamo.cache_size_limit = dynamo.accumulated_cache_size_limit = 1024
    inductor.cpp.threads = torch.get_num_threads()  # which also keys the cache on disk
    with contextlib.suppress(AttributeError):  # older versions always specialise floats
        dynamo.specialize_float = True

    # A GPU's kernels are tuned to their sizes, and a CPU's would only take longer to compile.
    return torch.compile(functools.partial(layer, convolve), dynamic=dynamic, fullgraph=True)


def compiled_layer(
    layer: Callable, convolve: Convolution, kernel: Product, like: Tensor
) -> Callable:
    compiled = _compiled(layer, convolve, not like.is_cuda)

    def call(*arguments: Any) -> Tensor:
        # This also keeps the kernel's matrix alive, which a replayed step still points at.
        _current_kernel[like.dtype] = kernel
        return compiled(torch.ops.benchmarks.product, *arguments)

    return call


def compiled_message_passing(
    layer: Callable, convolve: Convolution, matrix: sparse.csr_matrix, like: Tensor
) -> Callable:
    """The layer on PyG's gather and scatter, which the compiler fuses into atomic additions."""
    scatter = library("torch_geometric.utils").scatter
    dst, src = edge_index(matrix).to(like.device)
    real = torch.promote_types(like.dtype, torch.float32)
    values = torch.from_numpy(matrix.data).to(like.device, real)[:, None]

    def product(feat: Tensor) -> Tensor:
        messages = values * feat.to(real).index_select(0, src)
        return scatter(messages, dst, dim_size=feat.shape[0]).to(feat.dtype)

    return functools.partial(_compiled(layer, convolve, not like.is_cuda), product)
