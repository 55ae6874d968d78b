"""The one solver for normal equations, and the one decision of rank."""

import numpy as np

from cvmc.core.arrays import Array

# This many columns are enough for a matrix product to run at full speed.
_PANEL = 96


def solve_normal(normal: Array, right: Array, *, tolerance: float | None = None) -> Array:
    """Solve ``normal @ x = right`` for a symmetric, positive semi-definite matrix in any units.

    With a `tolerance`, a column is passed over, and its entry of x is zero, when the earlier
    columns leave no more than that share of its square. Without one, the rank must be full.
    """
    if tolerance is not None:
        kept, whitener = eliminate(normal, tolerance * normal.diagonal())
        solution = np.zeros(right.shape)
        solution[kept] = whitener @ (whitener.T @ right[kept])
        return solution
    # Equilibrating keeps pivoting from being misled by the columns' units.
    scale = np.sqrt(normal.diagonal())
    by_row = scale if right.ndim == 1 else scale[:, None]
    solved: Array = np.linalg.solve(normal / scale / scale[:, None], right / by_row) / by_row
    return solved


def eliminate(products: Array, least_pivot: Array) -> tuple[Array, Array]:
    """Cholesky's factorisation in column order, passing over columns that add too little.

    Returns the columns kept, each of which has more than `least_pivot` of its square left after
    regression on the earlier ones, and an upper triangular W for which
    ``W.T @ products[kept][:, kept] @ W`` is the identity.
    """
    live = (products.diagonal() > least_pivot).nonzero()[0]
    matrix = products if len(live) == len(products) else products[np.ix_(live, live)]
    if len(live) == 1:
        return live, matrix**-0.5
    try:
        lower = np.linalg.cholesky(matrix)
        if np.count_nonzero(lower.diagonal() ** 2 > least_pivot[live]) == len(live):
            return live, invert_upper(lower.T)
    except np.linalg.LinAlgError:
        pass  # some column is dependent: find out which
    upper = np.zeros_like(matrix)
    kept: list[int] = []
    for j in range(len(live)):
        row = matrix[j, j:] - upper[: len(kept), j] @ upper[: len(kept), j:]
        if row[0] > least_pivot[live[j]]:
            upper[len(kept), j:] = row / np.sqrt(row[0])
            kept.append(j)
    return live[kept], invert_upper(upper[: len(kept), kept])


def invert_upper(upper: Array) -> Array:
    """The inverse of an upper triangular matrix, by halves.

    NumPy has only the general inverse, at six times the work, and SciPy's triangular one runs on
    a second BLAS whose threads compete with the first's.
    """
    half = len(upper) // 2
    if half < 24:
        return np.linalg.inv(upper)
    inverse = np.zeros(upper.shape)
    first = inverse[:half, :half] = invert_upper(upper[:half, :half])
    last = inverse[half:, half:] = invert_upper(upper[half:, half:])
    inverse[:half, half:] = -first @ upper[:half, half:] @ last
    return inverse


def times_upper(matrix: Array, upper: Array) -> Array:
    """``matrix @ upper`` for an upper triangular matrix, by panels that skip most of its zeros."""
    product = np.empty((len(matrix), len(upper)))
    for start in range(0, len(upper), _PANEL):
        stop = start + _PANEL
        np.matmul(matrix[:, :stop], upper[:stop, start:stop], out=product[:, start:stop])
    return product
