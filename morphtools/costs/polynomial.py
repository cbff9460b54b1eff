"""A cost as a polynomial of degree two in the number of channels that each group keeps."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from morphtools.channels.channel_map import Axis
from morphtools.costs.products import Product, Width

# A coefficient, and the two widths that it multiplies.
Term = tuple[float, Width, Width]


class Polynomial:
    """cost(n) = n @ quadratic @ n + linear @ n + constant, with a symmetric `quadratic`."""

    def __init__(self, terms: Sequence[Term], groups: int) -> None:
        # With a constant 1 as one more "group", every term is a product of two linear forms.
        left = multiplicities([term[1] for term in terms], groups)
        right = multiplicities([term[2] for term in terms], groups)
        form = left.T @ right.multiply(np.array([term[0] for term in terms]).reshape(-1, 1))
        form = sparse.csr_array((form + form.T) / 2)
        self.quadratic = form[:groups, :groups]
        self.linear = 2 * form[[groups], :groups].toarray().ravel()
        self.constant = float(form[groups, groups])

    def __call__(self, counts: np.ndarray) -> float:
        return float(counts @ (self.quadratic @ counts + self.linear) + self.constant)

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        """Returns, to first order, what one more channel costs in each group."""
        return 2 * (self.quadratic @ counts) + self.linear


def multiplicities(widths: Sequence[Width], groups: int) -> sparse.csr_array:
    """Returns the matrix that turns the counts by group, followed by a 1, into these widths."""
    entries = [
        (row, group, repeat)
        for row, width in enumerate(widths)
        for group, repeat in (width.runs if isinstance(width, Axis) else [(groups, width)])
    ]
    rows, columns, values = np.array(entries, np.int64).reshape(-1, 3).T
    return sparse.csr_array((values.astype(float), (rows, columns)), (len(widths), groups + 1))


def flops(products: Sequence[Product]) -> list[Term]:
    """Twice the multiply-accumulates of convolutions and matrix products, for one example."""
    return [(2 * each.repeats, each.inputs, each.outputs) for each in products]


# Each cost's unit, as messages name it, and its terms.
COSTS: dict[str, tuple[str, Callable[[Sequence[Product]], list[Term]]]] = {
    "flops": ("FLOPs", flops),
}
