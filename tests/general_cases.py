"""Random tensors for a PolyStack with any options, and its comparison with the reference."""

import contextlib
import itertools
import math
from unittest import mock

import torch
from internals import native_calls
from samples import HALVES, TOLERANCE, assert_matches_reference, assert_near, random_filter

from bifurdgl import reference
from bifurdgl.activations import as_function
from bifurdgl.nn import PolyStack
from bifurdgl.ops import route

FEATURE_NORMS = [None, "batch", "layer"]
FIELDS = [None, "shared", "each"]
RUNNING = ("running_mean", "running_var")
# Every option that the constructor adds to the paper's layer, but for the norm.
EVERYTHING = {"keep": 0.6, "step": 0.7, "channel_filter": True, "period": 2, "bias": True}
SEED = 7


def random_tensors(stack, shape, field=None, edges=None):
    """Features of `shape`, and all else that takes a gradient. `edges` counts learned weights."""
    tensors = {"feat": torch.randn(shape), "weight": stack.weight.detach()}
    filters = stack.coeffs.movedim(1, -1).shape
    tensors["coeffs"] = random_filter(*filters).movedim(-1, 1).contiguous()
    if stack.bias is not None:
        tensors["bias"] = torch.randn(stack.bias.shape) / 4
    if stack.feature_norm:
        tensors["norm_weight"] = 0.7 + torch.randn(stack.norm_weight.shape) / 4
        tensors["norm_bias"] = torch.randn(stack.norm_bias.shape) / 4
    if field:
        tensors["field"] = torch.randn((stack.num_layers, *shape) if field == "each" else shape) / 2
    if edges is not None:
        tensors["edge_weight"] = torch.rand(edges) + 0.1
    return tensors


def random_statistics(stack):
    if stack.feature_norm != "batch":
        return {}
    shape = stack.num_layers, stack.feats
    return {"running_mean": torch.randn(shape) / 4, "running_var": torch.rand(shape) + 0.5}


def call(stack, graph, feat, edge_weight=None, field=None, all_layers=False, **state):
    """The stack with these parameters and buffers, and with the masks of SEED."""
    torch.manual_seed(SEED)
    options = {"field": field, "all_layers": all_layers}
    return torch.func.functional_call(stack, state, (graph, feat, edge_weight), options)


def masks_of(stack, shape, device):
    """Each layer's dropout factors, read from a stack whose every Z is a field of ones."""
    if not (stack.dropout and stack.training):
        return None
    probe = PolyStack(stack.feats, stack.num_layers, 0, None, dropout=stack.dropout)
    ones, no_edges = torch.ones(shape).to(device, torch.float64), torch.zeros((2, 0)).long()
    state = {"weight": torch.zeros_like(probe.to(ones).weight)}
    with torch.no_grad():
        return call(probe, no_edges, ones, field=ones, all_layers=True, **state).cpu()


def call_reference(stack, graph, masks=None, **arguments):
    names = "num_layers", "norm", "basis", "keep", "step", "feature_norm", "training"
    function = as_function(stack.activation)
    factors = itertools.repeat(1) if masks is None else iter(masks)
    arguments |= {name: getattr(stack, name) for name in names}
    arguments["activation"] = lambda z: next(factors) * function(z)
    return reference.poly_stack(graph, **arguments)


@contextlib.contextmanager
def only_fused():
    """Yields the names of the stack's native calls, and fails if the general loop is entered."""
    refusal = AssertionError("the general loop ran")
    with mock.patch.object(route, "general_loop", side_effect=refusal), native_calls() as names:
        yield names


def check_stack(
    device,
    dtype,
    graph,
    stack,
    tensors,
    frozen=(),
    all_layers=False,
    layout=torch.clone,
    may_cancel=False,
    fused=True,
):
    """Compare the output, the running statistics, and the gradient of all that is not `frozen`.

    If `fused`, also require one native call each way, or under `checkpoint` one for each run of
    layers and one to recompute it.
    """
    fixed = {name: tensors[name].to(dtype) for name in frozen}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in frozen}
    start = {name: t.to(dtype) for name, t in random_statistics(stack).items()}
    masks = masks_of(stack, tensors["feat"].shape, device)
    moved, expected = {name: t.to(device, copy=True) for name, t in start.items()}, []
    stack.to(device)

    def ours(**learned):
        given = {name: layout(t.to(device)) for name, t in (learned | fixed).items()}
        return call(stack, graph, all_layers=all_layers, **given, **moved)

    def exact(**learned):
        expected.append({name: t.to(torch.float64, copy=True) for name, t in start.items()})
        given = learned | {name: t.double() for name, t in fixed.items()} | expected[-1]
        return call_reference(stack, graph, masks, all_layers=all_layers, **given)

    # A norm undoes the scale of the filter, and BatchNorm the bias.
    cancelled = ("coeffs", "bias") if may_cancel and stack.feature_norm else ()
    with only_fused() if fused else contextlib.nullcontext() as calls:
        assert_matches_reference(ours, exact, inputs, device, dtype, may_cancel, cancelled)
    if fused:
        runs = calls.count("backward")
        assert 1 <= runs <= (math.ceil(math.sqrt(2 * stack.num_layers)) if stack.checkpoint else 1)
        assert calls.count("forward") == runs * (1 + stack.checkpoint)
    # A statistic is rounded once, and takes only a tenth of the layers' errors.
    tolerance = 2 * torch.finfo(dtype).eps if dtype in HALVES else TOLERANCE[dtype]
    for name, statistic in moved.items():
        assert_near(statistic, expected[0][name], tolerance, name)
