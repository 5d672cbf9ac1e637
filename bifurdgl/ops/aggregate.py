"""`poly_aggregate`, and the checks that every public layer makes of its graph and features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import bases
from ..activations import Activation
from ..checks import check_choice, check_number, check_tensor
from ..graph import Adjacency, Graph, Matrix, adjacency_of
from ..graph.reader import leads_with_destinations
from ..runtime import native
from ..runtime.modes import autocast_dtype, constant
from ..runtime.plan import Settings, Tensors
from .hop import hop
from .normalize import NORMS, normalized
from .route import dense, run_layers

# Learned coefficients are a tensor; fixed ones may be a tuple.
Coeffs = Tensor | tuple[float, ...]
# The sources' features, or theirs and the destinations'.
Features = Tensor | tuple[Tensor, Tensor]

SUBGRAPH_ADVICE = (
    "sample subgraphs instead, with dgl.dataloading.ShaDowKHopSampler, SAINTSampler or "
    "ClusterGCNSampler"
)


def poly_aggregate(
    graph: Graph,
    feat: Features,
    coeffs: Tensor | Sequence[float],
    activation: Activation = None,
    *,
    norm: str = "both",
    edge_weight: Tensor | None = None,
    bias: Tensor | None = None,
    basis: bases.Basis = "monomial",
    channel_filter: bool = False,
) -> Tensor:
    """φ(Σₖ coeffs[k] · pₖ(A) · feat + bias), where pₖ(A) = Aᵏ in the monomial basis.

    Args:
        graph: A is its matrix as DGL's GraphConv normalises it, with no edges added.
        feat: (N,), (N, F) or (N, ..., F). On a block, it may be a pair (sources, destinations).
        coeffs: (order + 1,), or with `channel_filter` a tensor (order + 1, F), which gives each
            column of feat a filter of its own.
        activation: "sin", "tanh", "fisher_tanh", "relu", None, or any callable, which runs unfused.
        norm: "both", "right", "left" or "none".
        edge_weight: (E,), in edge-id order. The degrees are then sums of absolute weights.
        bias: (F,).

    Example:
        >>> poly_aggregate(graph, feat, [0.9, 0.1], "sin")  # sin(0.9 X + 0.1 A X)
    """
    sources = feat[0] if isinstance(feat, tuple) and feat else feat
    check_tensor("feat", sources)
    assert isinstance(sources, Tensor)
    width = sources.shape[-1] if sources.dim() > 1 else 1
    polynomial = checked_coeffs(coeffs, sources.device, width if channel_filter else None)
    by_channel = bool(channel_filter) and sources.dim() > 1
    thetas = None
    if not (isinstance(polynomial, tuple) and polynomial == (0, 1) and basis in native.BASES):
        thetas = as_tensor(polynomial, sources)
        thetas = thetas.flatten() if channel_filter and not by_channel else thetas
        thetas, basis = bases.native_form(thetas, basis, by_channel)
    settings = Settings(1, basis, activation, channel_filter=by_channel)
    matrix, sources, _, thetas = operands(graph, feat, None, thetas, norm, edge_weight, settings)
    if bias is not None:
        check_tensor("bias", bias, (width,), device=sources.device)
        bias = bias.squeeze(0) if sources.dim() == 1 else bias
    return run_layers(matrix, Tensors(sources, None, thetas, bias), settings)


def as_tensor(coeffs: Coeffs, feat: Tensor) -> Tensor:
    if isinstance(coeffs, tuple):
        return constant(coeffs, native.real_dtype(feat.dtype), feat.device)
    return coeffs


def checked_coeffs(
    coeffs: Tensor | Sequence[float], device: torch.device, channels: int | None = None
) -> Coeffs:
    checked: Coeffs
    if channels is not None and not isinstance(coeffs, Tensor):
        raise TypeError(
            f"coeffs must be a tensor (order + 1, {channels}) with channel_filter, got {coeffs!r}"
        )
    if isinstance(coeffs, Tensor):
        if not (coeffs.is_floating_point() or coeffs.is_complex()):
            coeffs = coeffs.double()
        check_tensor("coeffs", coeffs, (None,) if channels is None else (None, channels))
        checked = coeffs.to(device)
    elif isinstance(coeffs, str) or not hasattr(coeffs, "__len__"):
        raise TypeError(f"coeffs must be a tensor or a sequence of numbers, got {coeffs!r}")
    elif any(isinstance(theta, Tensor) for theta in coeffs):
        # Converting these to numbers would silently cut off their gradients.
        parts = [torch.as_tensor(theta, dtype=torch.float64, device=device) for theta in coeffs]
        for part in parts:
            check_tensor("each of coeffs", part, ())
        checked = torch.stack(parts)
    else:
        checked = tuple([check_number("each of coeffs", theta) for theta in coeffs])
    if not len(checked):
        raise ValueError("coeffs must have at least one coefficient, got none")
    return checked


def graph_for(
    graph: Graph, feat: Tensor, weight: Tensor | None = None, terms: int = 1
) -> Adjacency:
    """The graph's Adjacency. Checks that `feat` fits it, and `weight` (..., terms · in, out)."""
    check_tensor("feat", feat, device=None if weight is None else weight.device)
    if not (feat.is_cpu or feat.is_cuda):
        raise ValueError(f"feat must be on a cpu or cuda device, got {feat.device}")
    if feat.dim() == 0:
        raise ValueError("feat must have one row for each node, got a scalar")
    if weight is not None:
        if feat.dim() < 2 or feat.shape[-1] * terms != weight.shape[-2]:
            width = weight.shape[-2] // terms
            raise ValueError(f"feat must have shape (N, ..., {width}), got {tuple(feat.shape)}")
        if weight.dtype != feat.dtype and weight.dtype not in (
            native.real_dtype(feat.dtype),
            autocast_dtype(feat),
        ):
            raise TypeError(f"feat must have the layer's dtype {weight.dtype}, got {feat.dtype}")
    adjacency = adjacency_of(graph, feat.shape[0])
    if feat.shape[0] != adjacency.num_src:
        raise ValueError(
            f"feat must have {adjacency.num_src} rows, one for each source node of graph, "
            f"got {feat.shape[0]}"
        )
    return adjacency


def operands(
    graph: Graph,
    feat: Features,
    weight: Tensor | None,
    coeffs: Tensor | None,
    norm: str,
    edge_weight: Tensor | None,
    settings: Settings,
) -> tuple[Matrix | None, Tensor, Tensor | None, Tensor | None]:
    """Checks and returns the matrix, features, weight and coefficients for `run_layers`.

    If the destinations have features of their own, this applies P(A) itself, and the matrix and
    coefficients that it returns are None.
    """
    if isinstance(feat, tuple) and len(feat) != 2:
        raise ValueError(f"feat must be a tensor or a pair of them, got {len(feat)} items")
    sources, own = feat if isinstance(feat, tuple) else (feat, None)
    adjacency = graph_for(graph, sources, weight)
    check_choice("norm", norm, NORMS)
    matrix = normalized(adjacency, norm, sources.dtype, sources.device, edge_weight)
    if coeffs is None or (adjacency.kind == "graph" and (own is None or own is sources)):
        return matrix, sources, weight, coeffs
    layers, terms = settings.layers, coeffs.shape[-1 - settings.channel_filter]
    if settings.keep:
        raise ValueError(
            "keep must be 0 if graph is a block or bipartite, or feat is a pair, "
            f"got {settings.keep}; {SUBGRAPH_ADVICE}"
        )
    if layers > 1 or terms > 2:
        raise ValueError(
            "graph is a block or bipartite, or feat is a pair, which allows one layer of one hop, "
            f"got {layers} of {terms - 1}; {SUBGRAPH_ADVICE}"
        )
    if own is None:
        if not leads_with_destinations(graph, adjacency):
            raise ValueError(
                "feat must be a pair (sources, destinations) for a graph whose destinations are "
                "not its first sources, got one tensor; only coeffs=(0, 1) needs no pair"
            )
        own = sources[: matrix.rows]
    shape = matrix.rows, *sources.shape[1:]
    check_tensor("the destinations' feat", own, shape, (sources.dtype,), sources.device)
    if settings.channel_filter and weight is not None:  # the filter then acts on X W
        sources, own = (dense(x, weight.view(weight.shape[-2:])) for x in (sources, own))
        weight = None
    first, *rest = coeffs.reshape((terms, -1) if settings.channel_filter else terms).unbind()
    mixed = first * own
    if rest:
        mixed = torch.addcmul(mixed, hop(matrix, sources), rest[0])
    return None, mixed.to(sources.dtype), weight, None
