"""Renumbers the nodes inside a deep stack, so that neighbours share cache and thread."""

from collections.abc import Callable

from torch import Tensor

from ..graph.matrix import Matrix, Renumbered
from ..runtime import native
from ..runtime.modes import is_compiling, needs_grad
from ..runtime.plan import Settings, Tensors
from .hop import hop

# Fewer hops, or fewer bytes over all of them, do not repay the two permutations.
_FEWEST_HOPS = 16
_FEWEST_BYTES = 1 << 22
# Costs, in the time that it takes to gather one number.
_PRODUCT, _ELEMENTWISE = 1 / 8, 8
_SEARCH_PER_ENTRY, _SEARCH_PER_NODE = 400, 2000
# With more nodes than this, the search misses the cache and takes three times as long.
_CACHED_NODES = 1 << 16
# Renumber only if the call costs this many searches, so that the search adds little to its time.
_MARGIN = 12


def numbering_for(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> Renumbered | None:
    """The numbering to run a fused stack in, or None for the caller's own.

    Gradients and BatchNorm's statistics round differently in another numbering, so for them the
    choice depends on this call alone. Other outputs have the same bits in any numbering, so there
    the cost of earlier calls counts too.
    """
    feat, coeffs = tensors.feat, tensors.coeffs
    if matrix is None or not matrix.pattern.trusted or native.runs_cuda(feat.device):
        return None
    if settings.all_layers or (tensors.field is not None and len(tensors.field) > 1):
        return None  # a permutation for each layer would cost what it gains
    pattern, (nodes, width) = matrix.pattern, feat.shape
    order = 1 if coeffs is None else coeffs.shape[-1 - settings.channel_filter] - 1
    hops = settings.layers * order
    if hops < _FEWEST_HOPS or hops * nodes * width * feat.element_size() < _FEWEST_BYTES:
        return None
    gathers = hops * (pattern.entries + nodes * _ELEMENTWISE) * width
    products = settings.layers * nodes * width * width * _PRODUCT
    cost = gathers + products
    if needs_grad(matrix.value, *tensors):
        cost = 2 * gathers + 3 * products
    elif settings.feature_norm != "batch":
        if pattern.has_sought_numbering or is_compiling():
            return pattern.numbering
        cost = pattern.inference_cost = pattern.inference_cost + cost
    search = pattern.entries * _SEARCH_PER_ENTRY + nodes * _SEARCH_PER_NODE
    search *= 3 if nodes > _CACHED_NODES else 1
    return pattern.renumbered() if cost >= _MARGIN * search else None


def in_numbering(
    numbering: Renumbered, matrix: Matrix, tensors: Tensors
) -> tuple[Matrix, Tensors, Callable[[Tensor], Tensor]]:
    """The same call in that numbering, and the function that takes its output back."""
    permutation = numbering.permutations[matrix.value.dtype]
    tensors = tensors._replace(feat=hop(permutation, tensors.feat))
    if tensors.field is not None:
        tensors = tensors._replace(field=hop(permutation, tensors.field.squeeze(0)).unsqueeze(0))
    if tensors.seeds is not None:
        tensors = tensors._replace(row_ids=numbering.row_ids)
    matrix = matrix.form("renumbered", numbering.entries)
    return matrix, tensors, lambda out: hop(permutation.transposed(), out)
