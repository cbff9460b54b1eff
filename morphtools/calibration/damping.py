"""What to add to the diagonal of a second moment, so that a few large inputs do no harm."""

import numpy as np

# A row of a kernel, or the spread of an input, that is this many times the median stands out.
_OUTLIER = 10
_COLUMNS = 64


def row_sizes(kernel: np.ndarray) -> np.ndarray:
    """Returns how far each row's square exceeds what is usual, or else 1."""
    sizes = np.abs(kernel[:, :: -(-kernel.shape[1] // _COLUMNS)])
    if not sizes.any():
        return np.ones(len(kernel))
    columns = np.median(sizes, 0)
    rows = np.median(sizes / np.where(columns > 0, columns, np.inf), 1)
    usual = np.median(rows[rows > 0]) if rows.any() else 1
    return np.maximum(np.square(rows / (_OUTLIER * usual), dtype=float), 1)


def units(variances: np.ndarray, sizes: np.ndarray | float = 1.0) -> np.ndarray:
    """Returns the mean variance for each input.

    Those that only differ in scale, being large or having large weights, get their own.
    """
    scaled = variances * sizes
    if not (scaled > 0).any():
        return np.zeros(len(scaled))
    # Inputs that are almost never active would pull the median down.
    usual = np.median(scaled[scaled >= np.median(scaled[scaled > 0])])
    most = _OUTLIER**2 * usual
    return scaled[scaled <= most].mean() * np.maximum(scaled / most, 1) / sizes
