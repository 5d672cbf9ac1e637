"""The one place that chooses between the fused route and the general loop."""

import math

import torch
import torch.utils.checkpoint
from torch import Tensor

from ..activations import Activation, as_function, fused_name
from ..graph import Matrix
from ..runtime import native
from ..runtime.modes import (
    OLD_COMPILER,
    autocast_dtype,
    is_compiling,
    needs_grad,
    needs_single_hops,
)
from ..runtime.plan import Outputs, Settings, Tensors, is_general
from . import fused
from .dropout import draw_seeds
from .general import general_loop, plain_layer, split_layers
from .hop import as_matrix
from .numbering import in_numbering, numbering_for


def run_layers(
    matrix: Matrix | None, tensors: Tensors, settings: Settings, moments: list[Tensor] | None = None
) -> Tensor:
    """The layers that `Tensors` describes, for `feat` (cols, ..., in).

    Without a matrix, P(A) is I. The caller has checked that feat fits the matrix and the weight.
    BatchNorm's moments are appended to `moments`.
    """
    if OLD_COMPILER and is_compiling():
        return torch.compiler.disable(run_layers)(matrix, tensors, settings, moments)
    if tensors.weight is not None and (feat := for_product(tensors.feat)) is not tensors.feat:
        tensors = tensors._replace(feat=feat)
    if tensors.field is not None:
        tensors = tensors._replace(field=tensors.field.to(tensors.feat.dtype))
    if tensors.own is not None and tensors.own.dtype != tensors.feat.dtype:
        tensors = tensors._replace(own=tensors.own.to(tensors.feat.dtype))
    if (name := fused_name(settings.activation)) and name is not settings.activation:
        settings = settings._replace(activation=name)
    if settings.dropout:
        tensors = tensors._replace(seeds=draw_seeds(settings.layers, tensors.feat.device))
    if settings.checkpoint and (needs_single_hops() or not torch.is_grad_enabled()):
        settings = settings._replace(checkpoint=False)
    fuses = name is not None and _fuses(matrix, tensors, settings)
    numbering = numbering_for(matrix, tensors, settings) if fuses and settings.layers > 1 else None
    if numbering is not None and matrix is not None:
        matrix, tensors, restore = in_numbering(numbering, matrix, tensors)
    if settings.checkpoint:
        out, measured = _checkpointed(matrix, tensors, settings, fuses)
    elif fuses:
        out, measured = fused.call(matrix, tensors, settings)()[:2]
    else:
        out, measured = general_loop(matrix, tensors, settings, _in_parts)
    if moments is not None and measured is not None:
        moments.append(measured)
    return out if numbering is None else restore(out)


def _checkpointed(
    matrix: Matrix | None, tensors: Tensors, settings: Settings, fuses: bool
) -> Outputs:
    # Keeping the input of every √(layers / 2)-th layer needs the least memory.
    length = math.ceil(math.sqrt(settings.layers / 2))
    feat, outs, moments = tensors.feat, [], []
    for index, part in enumerate(split_layers(tensors, settings, length)):
        part = part._replace(feat=feat)
        few = settings._replace(layers=min(length, settings.layers - index * length))
        if fuses:
            feat, measured = fused.call(matrix, part, few)()[:2]
        else:
            feat, measured = torch.utils.checkpoint.checkpoint(
                general_loop, matrix, part, few, _in_parts, use_reentrant=False
            )
        if settings.feature_norm == "batch":
            moments.append(measured)
        if settings.all_layers:
            outs.append(feat)
            feat = feat[-1]
    return torch.cat(outs) if outs else feat, torch.cat(moments) if moments else None


def _fuses(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> bool:
    """Whether one native call can take all of this, and is the fastest way to."""
    feat, weight, bank = tensors.feat, tensors.weight, settings.bank
    if needs_single_hops() or feat.dim() != 2:
        return False
    if not (matrix is None or bank is not None or matrix.pattern.is_square):
        return False
    if weight is None:
        return True
    widths = feat.shape[1], weight.shape[-1]
    if not native.fuses_product(feat.device, feat.dtype, *widths):
        return False
    if matrix is not None and bank is not None:
        is_fixed = bank.are_numbers and (matrix.is_constant or not needs_grad(matrix.value))
        return is_fixed and matrix.cols > 0 and not _is_for_blas(feat, *widths)
    if settings.layers > 1:
        return True
    if is_general(settings, tensors.field is not None):
        return widths[0] <= widths[1]  # backward forms X W again, which is costly for a wide X
    if matrix is None:  # on a GPU, torch's product always wins
        return not (native.runs_cuda(feat.device) or _is_for_blas(feat, *widths))
    return not aggregates_first(matrix, feat, widths[1], tensors.coeffs)


def _in_parts(matrix: Matrix | None, tensors: Tensors, settings: Settings) -> Tensor:
    """One layer of the general loop, in the largest parts that fuse."""
    feat, weight, coeffs, bias = tensors.feat, tensors.weight, tensors.coeffs, tensors.bias
    by_channel = settings.channel_filter
    linear = Settings(basis=settings.basis, channel_filter=by_channel, bank=settings.bank)
    if not isinstance(settings.activation, str):
        return as_function(settings.activation)(_in_parts(matrix, tensors, linear))
    if _fuses(matrix, tensors, settings):
        return fused.call(matrix, tensors, settings)()[0]
    if settings.bank is not None:
        terms = settings.bank.of(matrix, feat, tensors.own)
        joined = terms[0] if len(terms) == 1 else torch.cat(terms, -1)
        return _in_parts(None, Tensors(joined, weight, bias=bias), settings._replace(bank=None))
    if matrix is not None and weight is not None:
        if not by_channel and aggregates_first(matrix, feat, weight.shape[-1], coeffs):
            feat = _in_parts(matrix, Tensors(feat, coeffs=coeffs), linear)
            return _in_parts(None, Tensors(feat, weight, bias=bias), settings)
        feat = _in_parts(None, Tensors(feat, weight), Settings())
        return _in_parts(matrix, Tensors(feat, None, coeffs, bias), settings)
    if feat.dim() == 2:
        return plain_layer(matrix, tensors, settings)
    # Flatten the middle axes: into the rows for a product, and into the columns for a hop.
    if weight is not None:
        rows = feat.reshape(math.prod(feat.shape[:-1]), feat.shape[-1])
        out = _in_parts(None, Tensors(rows, weight, coeffs, bias), settings)
        return out.view(*feat.shape[:-1], weight.shape[-1])
    bias = None if bias is None else bias.expand(feat.shape[1:]).reshape(-1)
    if by_channel and coeffs is not None:
        coeffs = coeffs.repeat(1, math.prod(feat.shape[1:-1]))
    out = _in_parts(matrix, Tensors(as_matrix(feat), None, coeffs, bias), settings)
    return out.view(out.shape[0], *feat.shape[1:])


def _is_for_blas(feat: Tensor, in_width: int, width: int) -> bool:
    """Whether torch's product is faster, as it is without AVX-512 for a weight too big to cache."""
    is_large = feat.dtype.itemsize > 2 and min(in_width, width) >= 512
    return is_large and not native.instruction_set.startswith("avx512")


def aggregates_first(
    matrix: Matrix, feat: Tensor, width: int, coeffs: Tensor | None = None, ties: bool = False
) -> bool:
    """Whether (P(A) X) W is cheaper than P(A) (X W). A gathered number costs about 20 products.

    Backward repeats the hops, unless they come first and neither X nor P(A) is learned.
    """
    in_width = feat.shape[-1]
    learned = feat.requires_grad or matrix.value.requires_grad
    learned = learned or (coeffs is not None and coeffs.requires_grad)
    saving = (width if learned or not torch.is_grad_enabled() else 2 * width) - in_width
    if not matrix.pattern.is_square:
        gathers = 20 * (matrix.pattern.entries + matrix.rows) * saving
        saving = gathers + (matrix.cols - matrix.rows) * in_width * width
    return saving >= 0 if ties else saving > 0


def dense(
    feat: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = None
) -> Tensor:
    """φ(feat · weight + bias), for `feat` (..., in) and `weight` (in, out)."""
    return run_layers(None, Tensors(feat, weight, bias=bias), Settings(activation=activation))


def dropout(feat: Tensor, rate: float) -> Tensor:
    """Dropout with the kernels' masks, which are computed from one seed and never stored."""
    if not rate:
        return feat
    return run_layers(None, Tensors(as_matrix(feat)), Settings(dropout=rate)).view(feat.shape)


def for_product(feat: Tensor) -> Tensor:
    """`feat` in the dtype that autocast would multiply it in."""
    dtype = autocast_dtype(feat)
    return feat if dtype is None or feat.dtype == torch.float64 else feat.to(dtype)
