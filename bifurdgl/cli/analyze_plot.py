"""The picture of `bifurdgl analyze --plot`."""

from __future__ import annotations

import argparse
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from scipy.sparse.csgraph import connected_components

from .. import datasets, theory
from ..init import critical_
from ..nn import PolyStack
from ..spectrum.filter import random_like
from ..train.files import atomic_path

_MAX_GATHERS = 2_000_000  # edges × order, as the sweep takes thousands of steps
_MAX_ACTIVATIONS = 2**28  # nodes × hidden × layers, which the depth profile holds
_MUS = np.concatenate([np.linspace(-0.05, -0.01, 5), np.linspace(0.005, 0.1, 20)])
_MARKERS = {"fixed point": "o", "period 2": "s", "neither": "x"}


def check_format(path: Path) -> None:
    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot: expected a name that ends in one of {formats}, got {path}")


def check_size(dataset: datasets.Dataset, arguments: argparse.Namespace) -> None:
    gathers = dataset.num_edges * (len(arguments.coeffs) - 1)
    activations = dataset.num_nodes * arguments.hidden * arguments.layers
    for name, size, limit in (
        ("edges x filter order", gathers, _MAX_GATHERS),
        ("nodes x --hidden x --layers", activations, _MAX_ACTIVATIONS),
    ):
        if size > limit:
            raise ValueError(f"--plot: expected {name} to be at most {limit:,}, got {size:,}")


def draw(
    dataset: datasets.Dataset,
    dynamics: theory.Dynamics,
    onset: theory.Threshold,
    arguments: argparse.Namespace,
) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(f"{dataset.name}, {arguments.activation}", parse_math=False)
    diagram, response, profile = figure.subplots(1, 3)
    _draw_diagram(diagram, _component_of_mode(dataset, dynamics), dataset.num_nodes)
    _draw_response(response, dynamics, onset)
    _draw_profile(profile, dynamics, arguments)
    with atomic_path(arguments.plot) as scratch:
        figure.savefig(scratch, format=arguments.plot.suffix[1:].lower(), dpi=100)


def _component_of_mode(dataset: datasets.Dataset, dynamics: theory.Dynamics) -> theory.Dynamics:
    """Components do not interact, and the amplitude law is for one at a time."""
    count, labels = connected_components(dataset.adjacency, directed=False)
    if count == 1:
        return dynamics
    shares = np.bincount(labels, dynamics.mode.vector.abs().square().cpu().numpy())
    nodes, spectrum = np.flatnonzero(labels == shares.argmax()), dynamics.spectrum
    return theory.Dynamics(
        dataset.adjacency[nodes][:, nodes],
        dynamics.filter.coeffs,
        dynamics.activation,
        norm=spectrum.norm,
        basis=dynamics.filter.basis,
        tol=spectrum.tol,
        device=spectrum.device,
    )


def _draw_diagram(axis: Any, dynamics: theory.Dynamics, all_nodes: int) -> None:
    critical, start = theory.threshold(dynamics).coupling, None
    couplings = critical * (1 + _MUS)
    try:
        branch = theory.Branch(dynamics)
    except (theory.AssumptionError, theory.ConvergenceError) as error:
        note = textwrap.fill(f"No prediction: {error}", 48)
        axis.text(0.02, 0.98, note, transform=axis.transAxes, va="top", fontsize=8)
    else:
        fine = np.linspace(couplings[0], couplings[-1], 600)
        axis.plot(fine, [abs(branch.amplitude(w)) for w in fine], "k", label="predicted")
        start = branch.amplitude(branch.coupling(0.001)) * branch.vector
    orbits = theory.iterate(dynamics, couplings.tolist(), start, max_steps=10_000, tol=1e-7)
    lengths, outcomes = orbits.state.norm(dim=0).cpu().numpy(), np.array(orbits.outcomes)
    for outcome, marker in _MARKERS.items():
        if (chosen := outcomes == outcome).any():
            name = "not settled" if outcome == "neither" else outcome
            axis.plot(couplings[chosen], lengths[chosen], marker, ms=4, label=f"measured: {name}")
    if (chosen := outcomes == "diverged").any():
        top = np.full(chosen.sum(), 0.8)
        axis.plot(
            couplings[chosen], top, "^", transform=axis.get_xaxis_transform(), label="diverged"
        )
    axis.axvline(critical, color="grey", linestyle=":")
    part = f", component of {dynamics.nodes:,} nodes" if dynamics.nodes < all_nodes else ""
    axis.set(xlabel="coupling w", ylabel="amplitude ‖x‖", title=f"Bifurcation{part}")
    axis.legend(loc="lower right")


def _draw_response(axis: Any, dynamics: theory.Dynamics, onset: theory.Threshold) -> None:
    spectrum, mode = dynamics.spectrum, onset.mode
    reach = 1.0
    if spectrum.is_symmetric:
        low, high = spectrum.ends()
        reach = max(reach, -low, high)
        axis.axvspan(low, high, color="0.92", label="A's spectrum")
    points = np.linspace(-reach, reach, 400)
    axis.plot(points, dynamics.filter.series(points), label="P(λ)")
    for sign, label in ((1, "±ρ(P(A))"), (-1, None)):
        axis.axhline(sign * abs(mode.value), color="red", linestyle="--", linewidth=1, label=label)
    if not isinstance(mode.value, complex):
        axis.plot(float(dynamics.frequency(mode.vector)), mode.value, "ko", label="dominant mode")
    axis.locator_params(axis="x", nbins=5)
    axis.set(xlabel="eigenvalue λ of A", title="Filter response")
    axis.legend()


def _draw_profile(axis: Any, dynamics: theory.Dynamics, arguments: argparse.Namespace) -> None:
    coeffs, basis = dynamics.filter
    shape = arguments.hidden, arguments.layers, dynamics.filter.order, arguments.activation
    with torch.random.fork_rng(devices=[]):
        stack = PolyStack(
            *shape, norm=arguments.norm, basis=basis, coeffs=coeffs, learn_filter=False
        )
    graph, generator = dynamics.spectrum.adjacency, torch.Generator().manual_seed(0)
    critical_(stack.to(dynamics.device), graph, generator=generator)
    feat = random_like((dynamics.nodes, arguments.hidden), dynamics.device, seed=4).float()
    profile = theory.depth_profile(stack, graph, feat)
    profile.plot(axis=axis)
    axis.set_title(f"Random features at δ = 0.05: {profile.verdict}")
