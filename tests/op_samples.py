"""The arguments of one good call of each registered op. Each of their tensors is read."""

import torch

from bifurdgl import prepare
from bifurdgl.graph import Adjacency, Edges, Matrix, Pattern
from bifurdgl.ops.fused import op_arguments
from bifurdgl.ops.normalize import normalized
from bifurdgl.ops.terms import Terms
from bifurdgl.runtime.plan import Settings, Tensors

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


def bare(matrix, requires_grad=False):
    pattern = Pattern(matrix.pattern.rowptr, matrix.pattern.col, matrix.cols, trusted=False)
    return Matrix(pattern, matrix.value.clone().requires_grad_(requires_grad))


def stack_samples(matrix, tensors, settings, learned):
    """For the three ops of the fused route. Only a stack's kernels give the matrix's gradient."""
    arguments = op_arguments(bare(matrix, learned), tensors, settings)
    frozen = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
    out, byproduct, saved = torch.ops.bifurdgl.stack_forward(*frozen, True, True)
    is_bank = settings.bank is not None
    wanted = [not is_bank] + [t is not None and t.is_floating_point() for t in tensors]
    given = byproduct if is_bank else None, saved, torch.randn_like(out), wanted
    return {
        "stack": arguments,
        "stack_forward": (*frozen, True, True),
        "stack_backward": (*frozen, *bare(matrix.transposed()).arguments(), *given),
    }


def op_samples(learned=False):
    matrix = normalized(prepare(PATH), "right", torch.float32, PATH.device)
    forward = bare(matrix, learned).arguments()
    shapes = (3, 4), (3, 4), (2, 4, 4), (2, 3), (1, 4)
    x, y, *parameters = (torch.randn(shape, requires_grad=learned) for shape in shapes)
    seeds, settings = torch.tensor([5, 6]), Settings(2, "chebyshev", "sin", 0.5)
    return {
        "compress": (PATH[1], PATH[0], 3, 3),
        "hop": (*forward, x, 2.0, y, 0.5, y, 1.0),
        "edge_dot": (*forward[1:], x, y),
        "dropout_mask": (seeds[:1], torch.tensor([2, 0, 1]).int(), 3, 4, 0.5, torch.float32),
        **stack_samples(matrix, Tensors(x, *parameters, seeds), settings, learned),
    }


def bank_samples(learned=False):
    """On a block, with three sources and two destinations."""
    block = Adjacency(Edges(PATH[0], PATH[1] % 2, 3, 2, None, "block"))
    matrix = normalized(block, "right", torch.float32, PATH.device)
    shapes = (3, 4), (8, 5), (5,), (2, 4)
    feat, weight, bias, own = (torch.randn(shape, requires_grad=learned) for shape in shapes)
    settings = Settings(activation="sin", bank=Terms(1, 0, scale=0.5, shift=2.0))
    return stack_samples(matrix, Tensors(feat, weight, bias=bias, own=own), settings, learned)
