"""The linear response of the zero state to a push."""

import inspect

import numpy as np
import torch
from torch import Tensor

from ..spectrum import ConvergenceError
from .dynamics import Dynamics

_MAX_STEPS = 100_000


def resolvent(
    dynamics: Dynamics, gain: float, vectors: Tensor, without: Tensor | None = None
) -> Tensor:
    """(I − gain · P(A))⁻¹ vectors. The columns are scaled to unit length and solved together.

    The mode `without` is left out of the answer, which then exists at that mode's threshold too.
    SciPy does the sparse products too, because its threads and torch's would slow each other.
    """
    from scipy.sparse import linalg

    vectors = dynamics.checked("vectors", vectors)
    mode = torch.zeros_like(dynamics.spectrum.degrees) if without is None else without
    vectors, left_out = vectors - torch.tensordot(mode, mode @ vectors, dims=0), mode.cpu().numpy()
    lengths, matrix = vectors.norm(dim=0).clamp(min=1e-300), dynamics.spectrum.in_scipy

    def shifted(flat: np.ndarray) -> np.ndarray:
        columns = flat.reshape(len(left_out), -1)
        image = gain * dynamics.filter.times(matrix.dot, columns)
        return flat - (image - np.outer(left_out, left_out @ image)).ravel()

    operator = linalg.LinearOperator((vectors.numel(),) * 2, shifted, dtype=float)
    # SciPy renamed this argument in 1.12.
    relative = "rtol" if "rtol" in inspect.signature(linalg.cg).parameters else "tol"
    wanted = (vectors / lengths).cpu().numpy().ravel()
    solution, failed = linalg.cg(operator, wanted, atol=0, maxiter=_MAX_STEPS, **{relative: 1e-12})
    if failed:
        raise ConvergenceError(f"conjugate gradients did not converge in {_MAX_STEPS:,} steps")
    return torch.from_numpy(solution).view(vectors.shape).to(vectors) * lengths
