"""`bifurdgl analyze`: where a graph bifurcates, into which pattern, and what its labels need."""

from __future__ import annotations

import argparse
import json
from typing import Any

from .. import activations, datasets, theory
from ..checks import check_int
from ..ops.normalize import NORMS
from . import analyze_labels
from .device import parse_device
from .outputs import check_outputs, output_path

# Lanczos takes steps in proportion to 1/√tol, so very large graphs get a looser default.
_LARGE_EDGES = 5_000_000

_MEANINGS = {
    "steady": "a fixed pattern grows",
    "flip": "the pattern changes sign at every layer",
    "steady and flip": "a fixed pattern and one that changes sign at every layer grow together",
    "rotation": "a complex pair of modes turns as it grows",
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("analyze", help="find a graph's threshold", description=__doc__)
    add = parser.add_argument
    add("graph", help=datasets.SOURCE_HELP)
    add("--coeffs", type=float, nargs="+", default=[0.0, 1.0], help="of P(A) (default: 0 1)")
    add("--basis", default="monomial", help="of the coefficients (default: monomial)")
    add("--activation", choices=activations.NAMES, default="sin", help="default: sin")
    add("--norm", choices=NORMS, default="both", help="default: both")
    add("--hidden", type=int, default=64, help="width, for the variance and the plot (default: 64)")
    add("--layers", type=int, default=64, help="of the plotted depth profile (default: 64)")
    add("--tol", type=float, help="of the eigenvalue (default: 1e-4; 1e-3 past 5 million edges)")
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add(
        "--plot",
        type=output_path,
        metavar="FILE",
        help="draw the diagram, response and depth profile",
    )
    add("--json", action="store_true", help="print one JSON object")
    datasets.add_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    for name in ("hidden", "layers"):
        check_int(f"--{name}", getattr(arguments, name), 1)
    device = parse_device(arguments.device)
    check_outputs(arguments, "plot")
    if arguments.plot:
        from . import analyze_plot  # matplotlib is slow to import

        analyze_plot.check_format(arguments.plot)
    dataset = datasets.load_from_arguments(arguments.graph, arguments)
    if arguments.plot:
        analyze_plot.check_size(dataset, arguments)
    tol = arguments.tol
    if tol is None:
        tol = 1e-3 if dataset.num_edges > _LARGE_EDGES else 1e-4
    options = {"norm": arguments.norm, "basis": arguments.basis, "tol": tol, "device": device}
    dynamics = theory.Dynamics(dataset.adjacency, arguments.coeffs, arguments.activation, **options)
    onset = theory.threshold(dynamics)
    summary = _summarize(dataset, dynamics, onset, arguments)
    if dataset.labels is not None or dataset.targets is not None:
        summary |= analyze_labels.summarize(dataset, device) or {}
    print(json.dumps(summary) if arguments.json else _describe(summary), flush=True)
    if arguments.plot:
        analyze_plot.draw(dataset, dynamics, onset, arguments)
    return 0


def _summarize(
    dataset: datasets.Dataset,
    dynamics: theory.Dynamics,
    onset: theory.Threshold,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    from scipy.sparse.csgraph import connected_components

    mode, is_symmetric = onset.mode, dynamics.spectrum.is_symmetric
    sizes = mode.vector.abs()
    # With every edge reversed too, strong components are the weak ones, and need no transpose.
    connection = "strong" if is_symmetric else "weak"
    return {
        "dataset": dataset.name,
        "read": dataset.statement,
        "nodes": dataset.num_nodes,
        "edges": dataset.num_edges,
        "directed": not is_symmetric,
        "components": int(connected_components(dataset.adjacency, connection=connection)[0]),
        "eigenvalue": mode.value.real,
        "eigenvalue_imag": mode.value.imag,
        "tol": dynamics.spectrum.tol,
        "residual": mode.residual,
        "mode_frequency": None
        if mode.vector.is_complex()
        else float(dynamics.frequency(mode.vector)),
        "mode_spread": 1 / float(sizes.pow(4).sum()),
        "activation": arguments.activation,
        "alpha": dynamics.expansion.alpha,
        "activation_kind": dynamics.expansion.kind,
        "instability": onset.instability,
        "critical_coupling": onset.coupling,
        "hidden": arguments.hidden,
        "critical_variance": onset.variance(arguments.hidden),
    }


def _describe(summary: dict[str, Any]) -> str:
    value = complex(summary["eigenvalue"], summary["eigenvalue_imag"])
    eigenvalue = f"{value if value.imag else value.real:.6g}"
    instability, kind = summary["instability"], summary["activation_kind"]
    meaning = _MEANINGS[instability]
    if kind == "not smooth":
        meaning = f"in the linear part only; {summary['activation']} has a kink and never saturates"
    elif instability == "steady":
        meaning += f", by a {kind} bifurcation"
    shape = f"spread over about {summary['mode_spread']:,.0f} nodes"
    if summary["mode_frequency"] is not None:
        shape += f", where A's eigenvalue is {summary['mode_frequency']:.4g}"
    lines = {
        "components": f"{summary['components']:,}",
        "eigenvalue of P(A)": f"{eigenvalue} (tolerance {summary['tol']:g})",
        "dominant mode": shape,
        "critical coupling": f"{summary['critical_coupling']:.6g}",
        "critical variance": f"{summary['critical_variance']:.6g} at width {summary['hidden']}",
        "instability": f"{instability}: {meaning}",
    }
    if "suggested_recipe" in summary:
        lines |= analyze_labels.describe(summary)
    return "\n".join([summary["read"], *(f"{name:20}{text}" for name, text in lines.items())])
