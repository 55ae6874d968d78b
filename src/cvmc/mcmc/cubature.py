"""The exact control functional: interpolate the values, and integrate the interpolant."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, column_norms
from cvmc.core.errors import InputError
from cvmc.mcmc.kernels import SteinKernel

# Added to the diagonal, relative to itself, in turn until the matrix can be factorised.
_NUGGETS = (0.0, 1e-12, 1e-10, 1e-7, 1e-4)
_REDUNDANT = 1e-11


@dataclass(frozen=True)
class Cubature:
    """Weights that sum to one, and each row's residual from the interpolant without its block."""

    weights: Array
    residuals: Array
    nugget: float


def cubature(
    kernel: SteinKernel, polynomials: Array, targets: Array, edges: Array, least_nugget: float = 0.0
) -> Cubature:
    """Generalised least squares on a constant and `polynomials`, with the kernel as covariance.

    With K = UᵀU, V = U⁻¹ and Q an orthonormal basis of Vᵀ·(polynomials, 1), the matrix
    M = V(I − QQᵀ)Vᵀ gives the kernel's coefficients α = M·f, and block b's residuals M_bb⁻¹·α_b.
    All the large products use SciPy's BLAS, whose threads would compete with NumPy's.
    """
    from scipy.linalg import blas, lapack, svd

    upper, nugget = _factorise(kernel, least_nugget)
    inverse, k = lapack.dtrtri(upper, overwrite_c=True)[0], polynomials.shape[1]
    white = np.column_stack([polynomials, np.ones(len(targets)), targets])
    white = blas.dtrmm(1.0, inverse, white, trans_a=True)
    basis = white[:, :k] / np.maximum(column_norms(white[:, :k]), TINY)
    if k:
        basis, sizes, _ = svd(basis, full_matrices=False)
        basis = basis[:, sizes > _REDUNDANT * sizes[0]]
    constant = white[:, k] - basis @ (white[:, k] @ basis)
    basis = np.column_stack([basis, constant / np.linalg.norm(constant)])
    left = white[:, k + 1 :] - basis @ (basis.T @ white[:, k + 1 :])
    back = blas.dtrmm(1.0, inverse, np.column_stack([basis, left]))
    explained, alphas = np.hsplit(back, [basis.shape[1]])
    residuals = np.empty(targets.shape)
    for start, stop in pairwise(edges):
        own = blas.dsyrk(1.0, inverse[start:stop, start:])
        own.flat[:: len(own) + 1] *= 1 + 64 * EPS
        own -= blas.dsyrk(1.0, explained[start:stop])
        residuals[start:stop] = np.linalg.solve(own + np.triu(own, 1).T, alphas[start:stop])
    return Cubature(explained[:, -1] / np.linalg.norm(constant), residuals, nugget)


def _factorise(kernel: SteinKernel, least_nugget: float) -> tuple[Array, float]:
    from scipy.linalg.lapack import dpotrf

    for nugget in (size for size in _NUGGETS if size >= least_nugget):
        matrix = kernel.upper_triangle()
        matrix[np.diag_indices(len(matrix))] *= 1 + nugget
        upper, failure = dpotrf(matrix, overwrite_a=True)
        if not failure and np.isfinite(upper.diagonal()).all():
            return upper, nugget
    raise InputError(
        "The kernel matrix cannot be factorised: the length scale is far from the scale of the "
        "draws. Leave length_scale out to have it tuned, or use method='auto'."
    )
