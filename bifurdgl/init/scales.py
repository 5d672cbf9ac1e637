"""How large a layer's weights must be, and what to do where no size makes it critical."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..spectrum import ConvergenceError, Filter
from ..spectrum.filter import IDENTITY
from ..theory.activation import AssumptionError
from ..theory.gain import Modes, Tangent
from .layers import Layer

_TOL = 1e-6


class Scales(NamedTuple):
    """For each weight matrix, `radius` is ρ(P(A)), and `gain` scales a random W of radius 1."""

    alpha: float
    radius: np.ndarray
    gain: np.ndarray
    note: str = ""
    norm_weight: float | None = None


def scales_for(
    layer: Layer,
    tangent: Tangent,
    modes: Modes,
    known_radii: dict[Filter, float],
    scheme: str,
    target: float,
) -> Scales:
    """The factors that give `tangent` a gain of `target`, or else that keep its signal steady."""
    slopes, keep = tangent.slopes, abs(tangent.keep)
    # An identity keeps the features' signs, so they never meet the flat side of a kink.
    alpha = slopes.steepest if scheme == "identity" else slopes.mean
    radius = _radii(tangent, modes, known_radii)
    if layer.kind == "GCN2Conv":
        note = "feat_0 keeps its signal alive, so it stays below the threshold, with W of gain 1"
        return Scales(alpha, radius, np.ones(1), note)
    if not tangent.step:
        return Scales(alpha, radius, 1 / radius, "step is 0, so its weights have no effect")
    if getattr(layer.module, "feature_norm", None):
        return _normalised(tangent, scheme, Scales(alpha, radius, 1 / radius))
    neutral = Scales(alpha, radius, 1 / (abs(alpha * tangent.step) * radius))
    if keep >= 1:
        share, words = _residual_share(tangent, scheme)
        note = f"with keep={tangent.keep:g} no scale of W is critical, so each layer adds {words}"
        note += f"; keep alone multiplies the signal by {keep:g} in every layer" * (keep > 1)
        return neutral._replace(gain=share * neutral.gain, note=note)
    note = ""
    if target <= keep:
        target = (keep + 1) / 2
        note = f"no scale of W gives less gain than keep={tangent.keep:g}, so it has {target:.4g}"

    critical = tangent.scaled(torch.from_numpy(neutral.gain).view(-1, 1, 1))
    if _follows_formula(layer, tangent, modes, known_radii, scheme):
        return neutral._replace(
            gain=target * neutral.gain, note=_shortfall(critical, modes, known_radii)
        )
    return neutral._replace(gain=_factor(critical, modes, target) * neutral.gain, note=note)


def _radii(tangent: Tangent, modes: Modes, known: dict[Filter, float]) -> np.ndarray:
    """For each matrix, the geometric mean of ρ(P(A)) over the layers that use it."""
    if filters := tangent.filters:
        radii = np.array([known[each] for each in filters])
    else:  # a random W mixes the columns, so it is their mean power that counts
        powers = np.abs(tangent.responses(modes.points)) ** 2
        radii = np.sqrt(powers.mean(2).max(1))
    if not radii.all():
        raise AssumptionError(
            "P(A) is zero on this graph, or has only zero eigenvalues, for coeffs "
            f"{tuple(tangent.coeffs[radii.argmin(), :, 0].tolist())}; "
            "add self-loops or a constant term"
        )
    by_layer = np.resize(radii, tangent.period).reshape(-1, len(tangent.weight))
    return np.exp(np.log(by_layer).mean(0))


def _residual_share(tangent: Tangent, scheme: str) -> tuple[float, str]:
    """How much of the signal each layer may add, so that all of them grow it by e at most."""
    has_own_weights = scheme != "identity" and len(tangent.weight) == tangent.layers
    if has_own_weights and tangent.slopes.is_odd:  # then the additions have independent signs
        return tangent.layers**-0.5, f"1/√{tangent.layers} of the signal"
    return 1 / tangent.layers, f"1/{tangent.layers} of the signal"


def _normalised(tangent: Tangent, scheme: str, scales: Scales) -> Scales:
    note = "feature_norm cancels any scale of W, so P(A) X W just keeps the size of X"
    if abs(tangent.keep) < 1:
        return scales._replace(note=note)
    share, words = _residual_share(tangent, scheme)
    note += f", and norm_weight makes each layer add {words}"
    size = share / abs(scales.alpha * tangent.step)
    return scales._replace(note=note, norm_weight=size)


def _follows_formula(
    layer: Layer, tangent: Tangent, modes: Modes, known: dict[Filter, float], scheme: str
) -> bool:
    """Whether α · ρ(W) · ρ(P(A)) gives each layer's scale, whatever weights were drawn."""
    sets, rows, cols = tangent.weight.shape
    if rows != cols or (tangent.layers == 1 and not tangent.keep and tangent.slopes.is_kinked):
        return True
    if tangent.keep or not tangent.filters:
        return False
    if scheme == "ginibre":
        return True
    if tangent.slopes.is_kinked:
        is_random_anew = sets == tangent.layers
        return (is_random_anew or scheme == "identity") and _is_low_pass(tangent, modes, known)
    has_period = getattr(layer.module, "period", None) is not None or sets < tangent.layers
    return len(tangent.coeffs) == 1 or not has_period


def _is_low_pass(tangent: Tangent, modes: Modes, known: dict[Filter, float]) -> bool:
    """Whether every filter peaks at the smoothest mode, whose shape a kink leaves as it is."""
    top, tol = known[IDENTITY], 10 * modes.spectrum.tol
    filters = tangent.filters
    return filters is not None and all(f.at(top) >= known[f] * (1 - tol) for f in filters)


def _shortfall(critical: Tangent, modes: Modes, known: dict[Filter, float]) -> str:
    """Why layers that are each critical by the formula may lose the signal together."""
    filters = critical.filters
    if critical.slopes.is_kinked and not _is_low_pass(critical, modes, known):
        return (
            "a kink passes less of a rough mode than this counts on, so the signal may fade; "
            "use a smooth activation, or a PolyStack with orthogonal weights"
        )
    if filters is None or len(filters) == 1:
        return ""
    radii = np.array([known[each] for each in filters])
    responses = np.abs(critical.responses(modes.points)[..., 0]) / radii[:, None]
    together = float(np.exp(np.log(responses.clip(1e-300)).mean(0)).max())
    if together > 0.99:
        return ""
    return f"its filters peak at different modes, so each layer passes on {together:.3g} of that"


def _factor(tangent: Tangent, modes: Modes, target: float) -> float:
    """The factor for the weights at which the gain is `target`."""
    if not tangent.keep:
        if not (gain := tangent.gain(modes)):
            raise AssumptionError("its layers together let no signal through")
        return target / gain
    if tangent.slopes.is_kinked:
        return _root(lambda factor: tangent.scaled(factor).gain(modes), target, 1e-3)
    # Searching the spectrum is costly. So solve for the factor using only the modes that had the
    # largest gain in earlier searches, and then search again to check it.
    factor, leaders = 1 - abs(tangent.keep), list[complex]()
    for _ in range(len(modes.points) + 1):
        gain, leader = tangent.scaled(factor).peak(modes)
        if leaders and gain <= target * (1 + 10 * _TOL):
            break
        leaders.append(leader)
        factor = _root(lambda f: tangent.scaled(f).gains(np.array(leaders)).max(), target, _TOL)
    return factor


def _root(gain: Callable[[float], float], target: float, tol: float) -> float:
    """Where `gain`, which is below `target` at 0, reaches it."""
    from scipy.optimize import brentq

    excess = functools.cache(lambda factor: gain(factor) - target)
    low, high = 0.0, 1.0
    while excess(high) < 0:
        low, high = high, 2 * high
        if high > 2**20:
            raise ConvergenceError(f"no scale of the weights reaches a gain of {target:.4g}")
    return float(brentq(excess, low, high, xtol=1e-15, rtol=tol))
