"""Is a model oversmoothing? Its signal and its gradient, layer by layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import bases
from ..graph import Graph, adjacency_of
from ..nn.poly import PolyStack
from ..ops.aggregate import operands
from ..ops.general import split_layers
from ..ops.route import run_layers
from ..runtime.plan import Settings, Tensors
from ..spectrum.filter import random_like
from .dynamics import dirichlet_energy


class DepthProfile(NamedTuple):
    """One entry for each graph layer's output X, in the order that they ran."""

    names: list[str]
    energy: list[float]  # tr(XᵀLX)
    signal_norm: list[float]  # ‖X‖
    gradient_norm: list[float]  # ‖∂loss/∂X‖


def _is_graph_layer(module: nn.Module) -> bool:
    return isinstance(module, PolyStack) or any(
        kind.__name__.endswith("Conv") for kind in type(module).__mro__
    )


def _layer_by_layer(
    stack: PolyStack,
    record: Callable[[int, Tensor], Tensor],
    graph: Graph,
    feat: Tensor,
    edge_weight: Tensor | None = None,
) -> Tensor:
    thetas, basis = bases.native_form(stack.coeffs, stack.basis)
    weight, layers, settings = stack.weight, stack.num_layers, Settings(1, basis, stack.activation)
    whole = settings._replace(layers=layers)
    matrix, feat, _, coeffs = operands(graph, feat, weight, thetas, stack.norm, edge_weight, whole)
    for index, own in enumerate(split_layers(Tensors(feat, weight, coeffs, stack.bias), whole)):
        feat = record(index, run_layers(matrix, own._replace(feat=feat), settings))
    return feat


def depth_profile(
    model: nn.Module,
    graph: Graph,
    feat: Any,
    *,
    loss: Callable[[Tensor], Tensor] | None = None,
    **inputs: Any,
) -> DepthProfile:
    """Dirichlet energy, signal norm and gradient norm at each layer of `model(graph, feat, ...)`.

    The layers are those inside each PolyStack, and every module whose class is named "…Conv".
    The model runs once in evaluation mode, and is left as it was, gradients included.
    `loss` maps the output to a scalar; by default it projects on a fixed, random unit direction.

    Example:
        >>> profile = depth_profile(model, graph, feat)
        >>> profile.energy[-1] / profile.signal_norm[-1] ** 2  # near 0 when oversmoothed
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    names: list[str] = []
    outputs: list[Tensor] = []

    def record(name: str, output: Tensor) -> Tensor:
        names.append(name)
        outputs.append(output if output.requires_grad else output.detach().requires_grad_())
        return outputs[-1].clone()  # the model may go on to change it in place

    def hook_for(name: str) -> Callable[..., Any]:
        def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            if isinstance(module, PolyStack):
                return _layer_by_layer(
                    module, lambda i, out: record(f"{name}[{i}]", out), *args, **kwargs
                )
            return record(name, output) if isinstance(output, Tensor) else None

        return hook

    modes = {module: module.training for module in model.modules()}
    handles = [
        module.register_forward_hook(hook_for(name or type(module).__name__), with_kwargs=True)
        for name, module in model.named_modules()
        if _is_graph_layer(module) and not any(map(_is_graph_layer, [*module.modules()][1:]))
    ]
    try:
        with torch.enable_grad():
            output = model.eval()(graph, feat, **inputs)
            if not outputs:
                raise ValueError(
                    "model must call a PolyStack or a layer named like GraphConv, "
                    f"got a {type(model).__name__} that calls none"
                )
            if loss is None:
                probe = random_like(output.shape, output.device)
                total = (output * probe).sum() / probe.norm()
            else:
                total = loss(output)
            grads = torch.autograd.grad(total, outputs, allow_unused=True, materialize_grads=True)
    finally:
        for handle in handles:
            handle.remove()
        for module, training in modes.items():
            module.training = training

    adjacency, edge_weight = adjacency_of(graph, len(outputs[0])), inputs.get("edge_weight")
    with torch.no_grad():
        energy = [float(dirichlet_energy(adjacency, x, edge_weight).sum()) for x in outputs]
        signal, gradient = ([float(x.double().norm()) for x in xs] for xs in (outputs, grads))
    return DepthProfile(names, energy, signal, gradient)
