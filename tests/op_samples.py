"""The arguments of one good call of each registered op. Each of their tensors is read."""

import torch

from bifurdgl import prepare
from bifurdgl.graph import Matrix, Pattern
from bifurdgl.ops.normalize import normalized
from bifurdgl.runtime.plan import Settings, Tensors

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


def bare(matrix, requires_grad=False):
    pattern = Pattern(matrix.pattern.rowptr, matrix.pattern.col, matrix.cols, trusted=False)
    return Matrix(pattern, matrix.value.clone().requires_grad_(requires_grad)).arguments()


def op_samples(learned=False):
    matrix = normalized(prepare(PATH), "right", torch.float32, PATH.device)
    forward, backward = bare(matrix, learned), bare(matrix.transposed())
    shapes = (3, 4), (3, 4), (2, 4, 4), (2, 3), (1, 4)
    x, y, *parameters = (torch.randn(shape, requires_grad=learned) for shape in shapes)
    seeds = torch.tensor([5, 6])
    stack = *forward, *Tensors(x, *parameters, seeds), *Settings(2, "chebyshev", "sin", 0.5)
    frozen = [a.detach() if isinstance(a, torch.Tensor) else a for a in stack] + ["pre projected"]
    saved = torch.ops.bifurdgl.stack_forward(*frozen)[2]
    wanted = [True] + [t is not None for t in Tensors(x, *parameters)]
    return {
        "compress": (PATH[1], PATH[0], 3, 3),
        "hop": (*forward, x, 2.0, y, 0.5, y, 1.0),
        "edge_dot": (*forward[1:], x, y),
        "dropout_mask": (seeds[:1], torch.tensor([2, 0, 1]).int(), 3, 4, 0.5, torch.float32),
        "stack": stack,
        "stack_forward": tuple(frozen),
        "stack_backward": (*frozen, *backward, None, saved, y.detach(), wanted),
    }
