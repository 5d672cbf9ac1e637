"""Follows the signal through one call of any model, from each graph layer to the next."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graph import Adjacency, Graph, is_dgl_graph
from ..nn.poly import PolyStack

_SUMS = {"add", "add_", "__add__", "__radd__", "__iadd__", "lerp", "lerp_"}


@dataclass
class Signal:
    """What a graph layer hands on: its output, or the residual sum that this goes into."""

    name: str
    graph: Graph | None
    edge_weight: Any
    is_held: bool  # something besides the layer's own input feeds it: a field, or a residual path
    value: Tensor
    is_sum: bool = False
    gradient_norm: float = 0.0


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested tuples, lists and dictionaries."""
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def _is_graph(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_index = value.dim() == 2 and len(value) == 2 and not value.is_floating_point()
        return is_index or value.layout != torch.strided
    return isinstance(value, Adjacency) or is_dgl_graph(value) or hasattr(value, "tocoo")


def _is_graph_layer(module: nn.Module, kinds: type | tuple[type, ...]) -> bool:
    names = (kind.__name__ for kind in type(module).__mro__)
    return isinstance(module, (PolyStack, kinds)) or any(name.endswith("Conv") for name in names)


class Recorder(TorchFunctionMode):
    """Sees the torch calls between graph layers, to find which tensor carries the signal on."""

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.signals: list[Signal] = []
        self.outputs: list[Tensor] = []
        self._default_graph = next(filter(_is_graph, leaves(inputs)), None)
        # The tensors made from the last layer's output, by id. They are held so no id is reused.
        self._descendants: dict[int, tuple[Tensor, Signal]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not (self._descendants and isinstance(result, Tensor)):
            return result
        sources = self._sources((args, kwargs))
        if sources:
            signal = max(sources, key=lambda source: source.is_sum)
            shapes = [item.shape for item in leaves((args, kwargs)) if isinstance(item, Tensor)]
            has_bypass = len(sources) == 1 and shapes[:2] == [signal.value.shape] * 2
            if has_bypass and getattr(func, "__name__", "") in _SUMS and result.requires_grad:
                about = signal.name, signal.graph, signal.edge_weight, True
                signal = _watched(Signal(*about, result, is_sum=True))
            self._descendants[id(result)] = result, signal
        return result

    def _sources(self, values: Any) -> list[Signal]:
        known = self._descendants
        return [known[id(item)][1] for item in leaves(values) if id(item) in known]

    def arrive(self, values: Any) -> None:
        """If the next layer's inputs come from a residual sum, that sum is the signal."""
        sums = [source for source in self._sources(values) if source.is_sum]
        if sums:
            self.signals[-1] = sums[0]
        self._descendants = {}

    def finish(self, output: Any) -> list[Signal]:
        # If no earlier layer had a residual sum, a final sum only combines the layers' outputs.
        is_residual = len(self.signals) == 1 or any(signal.is_sum for signal in self.signals)
        self.arrive(output if is_residual else ())
        return list(self.signals)

    def _record(self, name: str, arguments: dict[str, Any], output: Tensor) -> Tensor:
        self._descendants, given = {}, list(leaves(arguments))
        graph = next(filter(_is_graph, given), self._default_graph)
        feeds = {id(x) for x in given if isinstance(x, Tensor) and x.shape == output.shape}
        output = output if output.requires_grad else output.detach().requires_grad_()
        signal = Signal(name, graph, arguments.get("edge_weight"), len(feeds) > 1, output)
        self.signals.append(_watched(signal))
        self.outputs.append(output)
        handed_on = output.clone()  # the model may go on to change it in place
        self._descendants = {id(handed_on): (handed_on, signal)}
        return handed_on

    def after_layer(self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        arguments = dict(inspect.signature(layer.forward).bind(*args, **kwargs).arguments)
        if isinstance(layer, PolyStack) and type(layer).forward is PolyStack.forward:
            return self._layer_by_layer(name, layer, arguments)
        if isinstance(output, Tensor):
            return self._record(name, arguments, output)
        if type(output) is tuple and output and isinstance(output[0], Tensor):
            return self._record(name, arguments, output[0]), *output[1:]
        return None

    def _layer_by_layer(self, name: str, stack: PolyStack, arguments: dict[str, Any]) -> Tensor:
        """The stack's output again, with a gradient at every layer."""
        all_layers, fields, states = arguments.pop("all_layers", False), arguments.get("field"), []
        for index in range(stack.num_layers):
            if fields is not None and fields.dim() > next(leaves(arguments["feat"])).dim():
                arguments["field"] = fields[index]
            self._descendants = {}
            output = _one_layer(stack, index).forward(**arguments)
            states.append(self._record(f"{name}[{index}]", arguments, output))
            arguments["feat"] = states[-1]
        return torch.stack(states) if all_layers else states[-1]


def _watched(signal: Signal) -> Signal:
    def keep_norm(gradient: Tensor | None) -> None:
        signal.gradient_norm = 0.0 if gradient is None else float(gradient.double().norm())

    signal.value.register_hook(keep_norm)
    signal.value = signal.value.detach().clone() if signal.is_sum else signal.value.detach()
    return signal


def _one_layer(stack: PolyStack, index: int) -> PolyStack:
    """Layer `index` as a stack of its own, without dropout."""
    layer = object.__new__(PolyStack)  # copy.copy refuses a stack with a parametrised weight
    vars(layer).update(vars(stack))
    layer.num_layers, layer.period, layer.dropout, layer.checkpoint = 1, None, 0.0, False
    for name in ("weight", "coeffs", "bias", "norm_weight", "norm_bias", *stack._buffers):
        if (tensor := getattr(stack, name)) is not None and tensor.dim():
            vars(layer)[name] = tensor[index % len(tensor)].unsqueeze(0).clone()
    return layer


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, but a BatchNorm that has seen no batch yet takes this one's statistics."""
    modes = {module: module.training for module in model.modules()}
    fresh = [module for module in modes if getattr(module, "num_batches_tracked", None) == 0]
    buffers = [(b, b.clone()) for module in fresh for b in module.buffers(recurse=False)]
    try:
        model.eval()
        for module in fresh:
            module.training = True
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for buffer, value in buffers:
            buffer.copy_(value)


@contextmanager
def recording(model: nn.Module, inputs: Any, kinds: type | tuple[type, ...]) -> Iterator[Recorder]:
    """Hooks on the innermost graph layers of `model`, which is left as it was afterwards."""
    recorder = Recorder(inputs)
    with ExitStack() as undo:
        undo.enter_context(_evaluating(model))
        for name, module in model.named_modules():
            own, *inner = (_is_graph_layer(part, kinds) for part in module.modules())
            if own and not any(inner):
                before = module.register_forward_pre_hook(
                    lambda _, *given: recorder.arrive(given), with_kwargs=True
                )
                hook = partial(recorder.after_layer, name or type(module).__name__)
                undo.callback(before.remove)
                undo.callback(module.register_forward_hook(hook, with_kwargs=True).remove)
        yield recorder
