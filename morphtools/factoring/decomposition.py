"""The low-rank approximations of a matrix W that harm the loss least.

With H the covariance of its inputs and G the second moment of the gradients at its outputs, they
come from the singular values of sqrt(H) W sqrt(G). Those are found on W's narrower side.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

# The weights of priors against H and against G, which comes from fewer rows.
DAMPING, _GRADIENT_DAMPING = 0.01, 0.3
_JITTER = 1e-9


class Moment(NamedTuple):
    """H or G, or the same on W's other side: W'HW, or WGW'."""

    values: np.ndarray
    is_carried: bool = False


class Lookups(NamedTuple):
    """The other use of a tied head's table.

    Attributes:
        rows: The second moment of the rows that are looked up.
        gradients: That of the gradients at those, for each row of the head's.
    """

    rows: np.ndarray
    gradients: np.ndarray


class Decomposition:
    """Of one matrix. At most one of the moments is carried.

    Args:
        lookups: Their rows spread about as WGW' does, so their gradients can join the inputs.

    Attributes:
        harms: What dropping each direction costs for each row, twice over, the largest first.
    """

    def __init__(
        self, matrix: np.ndarray, inputs: Moment, gradients: Moment, lookups: Lookups | None = None
    ) -> None:
        self._matrix = matrix
        is_narrow = len(matrix) < matrix.shape[1] and not inputs.is_carried
        self._is_of_inputs = gradients.is_carried or is_narrow
        if self._is_of_inputs:
            spread, curvature = (
                _damped(inputs.values),
                _carried(gradients, matrix.T, _GRADIENT_DAMPING),
            )
        else:
            spread, curvature = (
                _carried(inputs, matrix),
                _damped(gradients.values, _GRADIENT_DAMPING),
            )
        self._root = _root(curvature)
        if lookups is not None and self._is_of_inputs:
            ratios = scipy.linalg.cho_solve((self._root, True), lookups.rows).diagonal()
            spread += ratios.mean() * lookups.gradients
        harms, vectors = scipy.linalg.eigh(self._root.T @ spread @ self._root, driver="evd")
        self.harms, self._vectors = np.maximum(harms[::-1], 0), vectors[:, ::-1]

    def first(self, rank: int) -> np.ndarray:
        """Returns the first factor, whose outputs are uncorrelated."""
        left = (self._root @ self._vectors[:, :rank] / self._sizes(rank)).astype(np.float32)
        return left if self._is_of_inputs else self._matrix @ left

    def second(self, rank: int) -> np.ndarray:
        """Returns the second factor."""
        wanted = self._vectors[:, :rank] * self._sizes(rank)
        right = scipy.linalg.solve_triangular(self._root, wanted, "T", lower=True).T
        return right.astype(np.float32) @ self._matrix if self._is_of_inputs else right.astype("f4")

    def _sizes(self, rank: int) -> np.ndarray:
        """Shares each singular value evenly, which suits both training and quantizing."""
        return np.maximum(self.harms[:rank] / (self.harms[0] or 1), _JITTER) ** 0.25


def _damped(moment: np.ndarray, share: float = DAMPING) -> np.ndarray:
    """Each unit is damped by its own size, so that its scale does not matter."""
    diagonal, damped = moment.diagonal(), moment.astype(np.float64)
    usual = np.median(diagonal[diagonal > 0]) if (diagonal > 0).any() else 1
    damped[np.diag_indices_from(moment)] += np.where(
        diagonal > 0, share * diagonal, DAMPING * usual
    )
    return damped


def _carried(moment: Moment, matrix: np.ndarray, share: float = DAMPING) -> np.ndarray:
    """Returns W'HW, damped so that it has no larger rank than W."""
    if not moment.is_carried:
        return (matrix.T @ (_damped(moment.values, share).astype(np.float32) @ matrix)).astype(
            np.float64
        )
    prior = (matrix.T @ matrix).astype(np.float64)
    has_size = prior.diagonal() > 0
    ratios = moment.values.diagonal()[has_size] / prior.diagonal()[has_size]
    return moment.values + share * (np.median(ratios) if ratios.size else 0) * prior


def _root(moment: np.ndarray) -> np.ndarray:
    """Returns the Cholesky factor. Rounding leaves a moment of low rank short of definite."""
    diagonal = moment.diagonal() + _JITTER * (moment.trace() / len(moment) or 1)
    for jitter in (1e-5, 1e-3, 0.1):
        root, failed = scipy.linalg.lapack.dpotrf(moment + np.diag(jitter * diagonal), lower=1)
        if not failed:
            return root
    return np.diag(np.sqrt(diagonal))
