"""The general layer: a relaxation, and a residual network with each norm."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

import bifurdgl

from . import rivals, stacks
from .entry import Builders, Entry
from .stacks import leaf
from .suites import CHECKPOINTED, TWIN, Cell


def relaxation_layer(
    convolve: rivals.Convolution,
    product: rivals.Product,
    feat: Tensor,
    weight: Tensor,
    thetas: Sequence[Tensor],
    drive: Tensor,
    dropout: float,
) -> Tensor:
    update = convolve(product, feat, weight, thetas).add_(drive).sin()
    return torch.lerp(feat, functional.dropout(update, dropout) if dropout else update, 0.5)


def residual_layer(
    convolve: rivals.Convolution,
    product: rivals.Product,
    feat: Tensor,
    weight: Tensor,
    thetas: Sequence[Tensor],
    bias: Tensor,
    affine: tuple[Tensor, Tensor],
    running: tuple[Tensor, Tensor] | None,
    training: bool,
    dropout: float,
) -> Tensor:
    z = convolve(product, feat, weight, thetas).add_(bias)
    if running is None:
        update = functional.layer_norm(z, z.shape[1:], *affine).relu_()
    else:
        update = functional.batch_norm(z, *running, *affine, training).relu_()
    return feat + (functional.dropout(update, dropout) if dropout else update)


class Relaxation(stacks.Problem):
    """X ← (X + dropout(sin(P(A) X W + b + field))) / 2, with a filter for each column.

    Two sets of parameters take turns.
    """

    layer = staticmethod(relaxation_layer)
    forms = (*rivals.FORMS, rivals.FOLDED)

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self.period = min(2, self.layers)
        self.weight = self.weight[: self.period] / 2
        coeffs = torch.randn(self.period, cell.order + 1, cell.width)
        self.coeffs = functional.normalize(coeffs, dim=1).to(self.feat)
        self.bias = (torch.randn(self.period, cell.width) / 10).to(self.feat)
        self.field = torch.randn_like(self.feat) / 2

    def unfused(self, layer: Callable, layers: int, dropout: float, dtype: torch.dtype) -> Entry:
        thetas = [[leaf(theta, dtype) for theta in row] for row in self.coeffs]
        weights, biases = ([leaf(t, dtype) for t in both] for both in (self.weight, self.bias))
        field = leaf(self.field, dtype)

        def forward(feat: Tensor) -> Tensor:
            # Once a step, which spares each layer an addition and a sum over the nodes.
            drives = [field + bias for bias in biases]
            for index in range(layers):
                turn = index % self.period
                feat = layer(feat, weights[turn], thetas[turn], drives[turn], dropout)
            return feat

        groups = [weights, [theta for row in thetas for theta in row], biases, [field]]
        return self.entry(forward, groups, dtype)

    def fused(self, name: str, layers: int, dropout: float) -> Entry:
        cell, dtype = self.cell, torch.float32 if name == TWIN else self.dtype
        stack = bifurdgl.nn.PolyStack(
            cell.width,
            layers,
            cell.order,
            keep=0.5,
            step=0.5,
            period=self.period,
            channel_filter=True,
            bias=True,
            dropout=dropout,
            checkpoint=name == CHECKPOINTED,
        ).to(cell.device, dtype)
        stack.load_state_dict({"weight": self.weight, "coeffs": self.coeffs, "bias": self.bias})
        graph, field = self.graph, leaf(self.field, dtype)
        groups = [[stack.weight], [stack.coeffs], [stack.bias], [field]]
        return self.entry(lambda feat: stack(graph, feat, field=field), groups, dtype)


class Residual(stacks.Problem):
    """X ← X + dropout(relu(norm(P(A) X W + b))). Inference takes BatchNorm's running statistics."""

    layer = staticmethod(residual_layer)
    forms = (*rivals.FORMS, rivals.FOLDED)
    drifts = True  # rounding flips a few of ReLU's slopes in every layer

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self.feature_norm, self.training = cell.kind.removeprefix("residual_"), cell.mode == "train"
        noise = (torch.randn(3, self.layers, cell.width) / 10).to(self.feat)
        self.bias, self.norm_weight, self.norm_bias = noise[0], 0.5 + noise[1], noise[2]

    def unfused(self, layer: Callable, layers: int, dropout: float, dtype: torch.dtype) -> Entry:
        thetas = [[leaf(theta, dtype) for theta in row] for row in self.coeffs[:layers]]
        weights, biases, gains, shifts = (
            [leaf(t, dtype) for t in parameter[:layers]]
            for parameter in (self.weight, self.bias, self.norm_weight, self.norm_bias)
        )
        is_batch = self.feature_norm == "batch"
        running = [(torch.zeros_like(b), torch.ones_like(b)) if is_batch else None for b in biases]
        affine = zip(gains, shifts, strict=True)
        rows = list(zip(weights, thetas, biases, affine, running, strict=True))

        def forward(feat: Tensor) -> Tensor:
            for row in rows:
                feat = layer(feat, *row, self.training, dropout)
            return feat

        # BatchNorm leaves the bias a gradient of zero, which is judged beside that of the shift.
        groups = [weights, [theta for row in thetas for theta in row], gains, biases + shifts]
        return self.entry(forward, groups, dtype)

    def fused(self, name: str, layers: int, dropout: float) -> Entry:
        cell, dtype = self.cell, torch.float32 if name == TWIN else self.dtype
        stack = bifurdgl.nn.PolyStack(
            cell.width,
            layers,
            cell.order,
            "relu",
            keep=1.0,
            feature_norm=self.feature_norm,
            bias=True,
            dropout=dropout,
            checkpoint=name == CHECKPOINTED,
        ).to(cell.device, dtype)
        state = {key: getattr(self, key)[:layers] for key, _ in stack.named_parameters()}
        stack.train(self.training).load_state_dict(stack.state_dict() | state)
        graph = self.graph
        groups = [[stack.weight], [stack.coeffs], [stack.norm_weight]]
        groups.append([stack.bias, stack.norm_bias])
        return self.entry(lambda feat: stack(graph, feat), groups, dtype)


def workload(cell: Cell) -> Builders:
    return stacks.workload(cell, Relaxation if cell.kind == "relaxation" else Residual)
