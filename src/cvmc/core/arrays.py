"""Array types, and the few operations that must survive any scale."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

EPS = float(np.finfo(np.float64).eps)
TINY = float(np.finfo(np.float64).tiny)


def column_norms(matrix: Array) -> Array:
    """Euclidean norm of each column, for entries whose squares would overflow or underflow."""
    largest = np.abs(matrix).max(axis=0, initial=TINY)
    scaled = matrix / largest
    norms: Array = largest * np.sqrt((scaled * scaled).sum(axis=0))
    return norms


def power_of_two_below(magnitude: Array) -> Array:
    """Powers of two within a factor of two of `magnitude`; scaling by them is exact."""
    powers: Array = np.ldexp(1.0, np.clip(np.frexp(magnitude)[1] - 1, -1022, 1022))
    return powers


def diagonal(products: Array) -> Array:
    """The squares among `products`, which holds either every pair or the squares alone."""
    return products if products.ndim == 1 else products.diagonal()


def pair_products(left: Array, right: Array, *, like: Array) -> Array:
    """`left.T @ right`, or only its diagonal when `like` holds only a diagonal."""
    products: Array = np.einsum("ij,ij->j", left, right) if like.ndim == 1 else left.T @ right
    return products


def covariance_factor(covariance: Array) -> Array:
    """A matrix F with `F.T @ F == covariance`, accurate for each entry's own scale."""
    scale = np.sqrt(np.maximum(covariance.diagonal(), TINY))
    eigenvalues, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    factor: Array = (axes * np.sqrt(np.maximum(eigenvalues, 0.0))).T * scale
    return factor * (covariance.diagonal() > 0)
