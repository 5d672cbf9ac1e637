"""The whole of a spectrum in a few hundred points, and how a signal is spread over it."""

from collections import deque

import numpy as np
from torch import Tensor

from ..ops.hop import hop
from .filter import IDENTITY, random_like
from .mode import Spectrum

_DENSE_NODES = 400
_SYMMETRIC_STEPS = 256
_DIRECTED_STEPS = 64  # each keeps a vector


def _projection(spectrum: Spectrum, start: Tensor, steps: int) -> np.ndarray:
    """A on the Krylov space of `start`, by Arnoldi. Two vectors are enough for a symmetric A."""
    projected = np.zeros((steps + 1, steps))
    basis = deque([start.flatten() / start.norm()], 2 if spectrum.is_symmetric else None)
    for step in range(steps):
        image = hop(spectrum.matrix, basis[-1].view(spectrum.nodes, -1)).flatten()
        for row, vector in enumerate(basis, step + 1 - len(basis)):
            projected[row, step] = overlap = float(vector.dot(image))
            image.sub_(vector, alpha=overlap)
        projected[step + 1, step] = length = float(image.norm())
        if length <= 1e-10 * np.abs(projected[:, step]).max():
            break
        basis.append(image.div_(length))
    return projected[: step + 1, : step + 1]


def energy_shares(spectrum: Spectrum, signal: Tensor, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Points of a symmetric A's spectrum, and the share of ‖signal‖² that lies about each.

    `signal` is (N,) or (N, columns). This is Gauss's quadrature, so it is exact for any
    filter of an order below `steps`.
    """
    points, vectors = np.linalg.eigh(_projection(spectrum, signal, steps))
    return points, vectors[0] ** 2


def eigenvalues(spectrum: Spectrum) -> np.ndarray:
    """A's distinct eigenvalues, with one of each conjugate pair.

    Past 400 nodes they are Ritz values. Those of a symmetric A trace out its spectrum, gaps
    included, and those of a directed graph only outline it.
    """
    if spectrum.is_symmetric and spectrum.norm in ("left", "right"):
        spectrum = Spectrum(spectrum.adjacency, "both", spectrum.edge_weight, spectrum.device)
    is_small = spectrum.nodes <= _DENSE_NODES
    start = random_like((spectrum.nodes,), spectrum.device)
    if not spectrum.is_symmetric:
        if is_small:
            points = np.linalg.eigvals(spectrum.in_scipy.toarray())
        else:
            points = np.linalg.eigvals(_projection(spectrum, start, _DIRECTED_STEPS))
        # A non-normal matrix can put estimates far outside its spectrum.
        top = spectrum.value(IDENTITY)
        points = np.append(points[np.abs(points) <= abs(top) * (1 + spectrum.tol)], top)
        points = points.real + 1j * np.abs(points.imag)
    elif is_small:
        points = np.linalg.eigvalsh(spectrum.in_scipy.toarray())
    else:
        points, shares = energy_shares(spectrum, start, _SYMMETRIC_STEPS)
        # An eigenvalue holds about 1/N of a random signal, and a point in a gap next to nothing.
        points = points[shares > 1e-6 / spectrum.nodes]
        points = np.append(points, 1.0) if spectrum.tops_at_one else points
    size = np.abs(points).max() or 1.0
    return np.unique((points / size).round(12)) * size
