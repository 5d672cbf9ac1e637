"""Prints the launches and bytes per layer of a training step, fused and unfused. It times nothing.

A launch is charged once for each array that it reads or writes, as if caches were perfect. Each
figure is the difference between a stack of three layers and one of two.
"""

import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import emulator  # noqa: E402

from bifurdgl import prepare  # noqa: E402
from bifurdgl.nn import PolyStack  # noqa: E402
from bifurdgl.runtime import workspace  # noqa: E402

MULTIPROCESSORS = 132
NODES, ENTRIES = 2708, 13_264  # Cora's, with self-loops
MATRIX_BYTES = 4 * (NODES + 1) + 8 * ENTRIES


class Counter(TorchDispatchMode):
    """Counts each torch op that is not a view as one launch, which is the least that it takes."""

    launches = moved = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            tensors = {id(t): t for t in tree_leaves((args, out)) if isinstance(t, torch.Tensor)}
            self.launches += 1
            self.moved += sum(
                MATRIX_BYTES if t.is_sparse_csr else t.nbytes for t in tensors.values()
            )
        return out


class CachedProduct(torch.autograd.Function):
    """A x, with the transpose made ahead of time."""

    @staticmethod
    def forward(ctx, matrix, transpose, feat):
        ctx.transpose = transpose
        return matrix @ feat

    @staticmethod
    def backward(ctx, grad):
        return None, None, ctx.transpose @ grad


def count_unfused(edges, width, order, layers):
    coo = torch.sparse_coo_tensor(edges, torch.ones(ENTRIES), (NODES, NODES), check_invariants=True)
    matrices = coo.to_sparse_csr(), coo.T.to_sparse_csr()
    feat = out = torch.randn(NODES, width, requires_grad=True)
    weights = [torch.randn(width, width, requires_grad=True) for _ in range(layers)]
    filters = [[torch.ones((), requires_grad=True) for _ in range(order + 1)] for _ in weights]
    with Counter() as counter:
        for weight, coeffs in zip(weights, filters, strict=True):
            power = out @ weight
            total = coeffs[0] * power
            for theta in coeffs[1:]:
                power = CachedProduct.apply(*matrices, power)
                total = total + theta * power
            out = total.sin()
        torch.autograd.grad(out, [feat, *weights, *tree_leaves(filters)], out.detach())
    return counter.launches, counter.moved


def count_fused(edges, width, order, layers):
    """Launches and scratch as the emulator saw them; the other bytes follow from csrc/stack.h."""
    gpu, scratch, allocate = emulator.load(), [0], workspace.borrow

    def recording(device, size):
        if sys._getframe(1).f_code.co_name != "_stack":  # which borrows the work buffers
            scratch.append(size)
        return allocate(device, size)

    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu.install(monkeypatch, multiprocessors=MULTIPROCESSORS)
        monkeypatch.setattr(workspace, "borrow", recording)
        graph, stack = prepare(edges, num_nodes=NODES), PolyStack(width, layers, order)
        feat = torch.randn(NODES, width, requires_grad=True)
        stack(graph, feat)  # normalises the matrix
        before = gpu.launches
        stack(graph, feat).sum().backward()
    # Passes over a (nodes, width) array: 3 K forward. Backward, a hop that only gathers makes 2,
    # and one that also sums makes 5, or 4 if it is the layer's first hop.
    passes = 3 * order + 2 * (order // 2) + 5 * ((order + 1) // 2) - order % 2
    # W is read twice and its gradient written once. Scratch holds two sets of that gradient's
    # parts, and one set is written and then read.
    moved = passes * feat.nbytes + 2 * order * MATRIX_BYTES + 3 * 4 * width**2
    return gpu.launches - before, layers * (moved + max(scratch))


def main():
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    edges = torch.randint(NODES, (2, ENTRIES), generator=torch.Generator().manual_seed(0))
    print("| Width | Order | Launches, fused | Launches, unfused | MB, fused | MB, unfused |")
    print("|--:|--:|--:|--:|--:|--:|")
    for width, order in [(64, 1), (64, 3), (128, 2)]:
        fused, unfused = (
            torch.tensor(count(edges, width, order, 3))
            - torch.tensor(count(edges, width, order, 2))
            for count in (count_fused, count_unfused)
        )
        launches, megabytes = (
            f"{fused[0]} | {unfused[0]}",
            f"{fused[1] / 1e6:.1f} | {unfused[1] / 1e6:.1f}",
        )
        print(f"| {width} | {order} | {launches} | {megabytes} |")


if __name__ == "__main__":
    main()
