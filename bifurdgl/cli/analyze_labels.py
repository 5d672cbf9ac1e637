"""What the labels say about a graph: homophily, their spectrum, and a filter and recipe to try."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from scipy import sparse

from ..datasets import Dataset
from ..spectrum import Spectrum
from ..spectrum.sample import energy_shares

# The stretches of the normalised matrix's spectrum, and a filter that peaks in each.
BANDS = {"smooth": (0.5, 1.0), "middle": (0.0, 0.5), "rough": (-1.0, 0.0)}
_FILTERS = {
    "smooth": ("low-pass", [0.5, 0.5]),
    "middle": ("band-pass", [0.9, 0.5, -1.0]),
    "rough": ("high-pass", [0.5, -0.5]),
    None: ("flat", [1.0, 0.0]),
}
_LEAST_EXCESS = (
    0.05  # of the labels' energy in a band, over that of random ones; more if they are few
)
_HOMOPHILOUS = 0.3  # adjusted homophily
_LONG_PATH = 40  # hops
_MANY_FEATURES = 100
_MAX_COLUMNS = 16
_STEPS = 48


def summarize(dataset: Dataset, device: torch.device) -> dict[str, Any] | None:
    """None unless two nodes that are joined have labels, and the labels differ."""
    signal, is_known = _label_signal(dataset)
    graph = abs(dataset.adjacency).maximum(abs(dataset.adjacency).T).tocsr()
    edges = sparse.triu(graph, 1, "coo")
    is_counted = is_known[edges.row] & is_known[edges.col] & (edges.data != 0)
    ends = edges.row[is_counted], edges.col[is_counted]
    adjusted = _assortativity(signal, ends)
    if adjusted is None:
        return None
    spectrum, degrees = Spectrum(graph, device=device), np.asarray(graph.sum(1)).ravel()
    noise = np.random.default_rng(0).standard_normal((len(signal), _MAX_COLUMNS))
    energy, chance = (_by_band(spectrum, each, degrees * is_known) for each in (signal, noise))
    band: str | None = max(BANDS, key=lambda name: energy[name] - chance[name])
    if band and energy[band] - chance[band] < max(_LEAST_EXCESS, 1.5 / is_known.sum() ** 0.5):
        band = None
    labels, hops = dataset.labels, _long_path(graph)
    features = 0 if dataset.features is None else dataset.features.shape[1]
    recipe, reason = _recipe(adjusted, hops, features)
    return {
        "homophily": None if labels is None else float((labels[ends[0]] == labels[ends[1]]).mean()),
        "adjusted_homophily": adjusted,
        "label_energy": energy,
        "random_label_energy": chance,
        "long_path": hops,
        "suggested_filter": _FILTERS[band][0],
        "suggested_coeffs": _FILTERS[band][1],
        "suggested_recipe": recipe,
        "recipe_reason": reason,
    }


def describe(summary: dict[str, Any]) -> dict[str, str]:
    homophily = f"{summary['adjusted_homophily']:.2f}"
    if summary["homophily"] is None:
        homophily += ", the correlation between neighbours' targets"
    else:
        homophily = (
            f"{summary['homophily']:.0%} of the edges join nodes of one class; "
            f"{homophily} on a scale where chance is 0"
        )
    energy, chance = (
        ", ".join(f"{share:.0%} {band}" for band, share in summary[key].items())
        for key in ("label_energy", "random_label_energy")
    )
    kind = summary["suggested_filter"]
    advice = f"{kind}, such as --coeffs {' '.join(f'{c:g}' for c in summary['suggested_coeffs'])}"
    if kind == "flat":
        advice = "none, as no part of the spectrum stands out; let the model learn its filters"
    return {
        "homophily": homophily,
        "labels' energy": energy,
        "if they were random": chance,
        "suggested filter": advice,
        "suggested recipe": f"{summary['suggested_recipe']}, as {summary['recipe_reason']}",
    }


def _label_signal(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The labels as columns of numbers, and which nodes have them."""
    if dataset.labels is not None:
        is_known = dataset.labels >= 0
        codes = _columns(int(dataset.labels.max(initial=0)) + 1)
        return codes[dataset.labels] * is_known[:, None], is_known
    if dataset.targets is None:
        return np.zeros((dataset.num_nodes, 1)), np.zeros(dataset.num_nodes, bool)
    targets = np.ma.masked_invalid(dataset.targets.astype(np.float64))
    standard = ((targets - targets.mean(0)) / targets.std(0)).filled(0.0)
    return standard @ _columns(standard.shape[1]), np.isfinite(dataset.targets).any(1)


def _columns(count: int) -> np.ndarray:
    """A column for each of `count` labels, or for very many, a random projection of those."""
    if count <= _MAX_COLUMNS:
        return np.eye(count)
    return np.random.default_rng(0).choice([-1.0, 1.0], (count, _MAX_COLUMNS))


def _assortativity(signal: np.ndarray, ends: tuple[np.ndarray, np.ndarray]) -> float | None:
    """The correlation between an edge's two ends, which for classes is the adjusted homophily."""
    joins = sparse.csr_matrix((np.ones(len(ends[0])), ends), (len(signal),) * 2)
    degrees = np.bincount(np.concatenate(ends), minlength=len(signal))
    if not degrees.any():
        return None
    centred = signal - np.average(signal, 0, degrees)
    variance = degrees @ np.square(centred).sum(1)
    if variance <= 1e-12 * degrees.sum():
        return None
    return float(2 * (centred * (joins @ centred)).sum() / variance)


def _by_band(spectrum: Spectrum, signal: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Scaled by √degree, a label that all nodes share is the smoothest mode, which is taken out."""
    scaled = (signal - np.average(signal, 0, weights)) * np.sqrt(weights)[:, None]
    if not scaled.any():
        return dict.fromkeys(BANDS, 0.0)
    points, shares = energy_shares(spectrum, torch.from_numpy(scaled).to(spectrum.device), _STEPS)
    # Rounding must not decide the band of an eigenvalue that lies on a border.
    points = points.round(9).clip(-1, 1 - 1e-9)
    return {
        band: float(shares[(low <= points) & (points < high)].sum())
        for band, (low, high) in BANDS.items()
    }


def _long_path(graph: sparse.csr_matrix) -> int:
    """Nearly the largest component's diameter: the farthest node from a farthest node."""
    from scipy.sparse import csgraph  # slow to import

    components = csgraph.connected_components(graph, connection="strong")[1]
    node, hops = int((components == np.bincount(components).argmax()).argmax()), 0
    for _ in range(2):
        order, parents = csgraph.breadth_first_order(graph, node)
        node = step = int(order[-1])
    while (step := parents[step]) >= 0:
        hops += 1
    return hops


def _recipe(adjusted: float, hops: int, features: int) -> tuple[str, str]:
    """A rule of thumb. Only training can tell for sure."""
    is_long, is_rich = hops >= _LONG_PATH, features >= _MANY_FEATURES
    if adjusted >= _HOMOPHILOUS:
        if is_long and not is_rich:
            return "normalised", f"labels change slowly over a graph {hops:,} hops across"
        return "diffusion", "neighbours mostly agree, so smoothing helps"
    if is_rich:
        return "shallow", f"neighbours often differ, and each node has {features:,} features"
    if is_long:
        return "relaxation", f"neighbours often differ, and the graph is {hops:,} hops across"
    return "normalised", "neighbours often differ, and few features tell the nodes apart"
