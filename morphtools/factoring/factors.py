"""Works out the weights of a factored layer, by itself or as a step of the refit."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from morphtools.calibration import damping, regression
from morphtools.factoring.candidates import Split
from morphtools.factoring.decomposition import DAMPING, Decomposition, Moment
from morphtools.factoring.layout import Layout
from morphtools.factoring.statistics import Part, Statistics

# With few rows for each input, the damping rises to this share of their ratio.
_SCARCITY = 0.1


class Factors(NamedTuple):
    """The kernels of a `Pair`, each as (input, output)."""

    first: np.ndarray
    second: np.ndarray
    head: np.ndarray | None = None


def of(statistics: Statistics, found: Decomposition, rank: int, kernel: np.ndarray) -> Factors:
    """Returns those of a decomposition, by channels or as a table."""
    first, second = _balanced(found.first(rank), found.second(rank))
    if not statistics.candidate.is_tied:
        return Factors(first, second)
    # The head settles the narrow table. The way from it to the embeddings is least squares.
    moment = statistics.row_moment(np.hstack([second.T, kernel.T]))
    back = np.linalg.lstsq(moment[:rank, :rank], moment[:rank, rank:], rcond=1e-10)[0]
    return Factors(second.T, back.astype(np.float32), first)


class Thinning:
    """Holds one kernel of a cut model to its rank, as a `calibration.refit.Thinning`.

    The first factor comes from the kernel as it has been refitted, under the inputs that it now
    gets. The second is then the least-squares one for those.
    """

    def __init__(self, statistics: Statistics, split: Split, part: Part) -> None:
        self._statistics, self._split, self._part = statistics, split, part
        self._layout = statistics.candidate.layout(split.form)
        self._first: np.ndarray | None = None
        self._alone: Factors | None = None

    def __call__(
        self, second: np.ndarray, rows: int, kernel: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        layout, statistics = self._layout, self._statistics
        share = max(DAMPING, _SCARCITY * len(second) / rows)
        prior = share * damping.units(second.diagonal(), damping.row_sizes(kernel))
        damped = second.copy()
        damped[np.diag_indices_from(second)] += prior if prior.any() else 1
        within, between = layout.by_column(damped)
        if statistics.is_known:
            gradients = statistics.gradients(layout.trail, between, self._part)
        else:
            gradients = Moment(np.eye(layout.trail * kernel.shape[1]))
        found = Decomposition(layout.folded(kernel), Moment(within), gradients)
        first = self._first = found.first(self._split.rank)
        cross = layout.through(damped, first).T
        gram = layout.through(cross, first)
        sizes = np.sqrt(np.maximum(gram.diagonal(), np.finfo(np.float32).tiny))[:, None]
        solve = regression.ridge(gram / sizes / sizes.T, 1e-5)
        return lambda wanted: layout.joined(first, solve(cross @ wanted / sizes) / sizes)

    def alone(self, kernel: np.ndarray) -> np.ndarray:
        """Factors a kernel that no refit reaches, and returns what the cut model should hold."""
        found = self._statistics.decomposition(self._split.form, kernel, self._part)
        made = self._alone = of(self._statistics, found, self._split.rank, kernel)
        return self._layout.unfolded(made.first @ made.second)

    def factors(self, kernel: np.ndarray) -> Factors:
        """Returns those of the kernel as the refit has left it."""
        if self._first is None and self._alone is None:
            self.alone(kernel)
        if self._first is None:
            assert self._alone is not None
            made = self._alone
        else:
            first, wanted = self._first.astype(np.float64), self._layout.folded(kernel)
            made = Factors(*_balanced(first, np.linalg.lstsq(first, wanted, rcond=1e-12)[0]))
        return made._replace(second=Layout(1, self._layout.trail).unfolded(made.second))


def _balanced(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = [np.linalg.norm(each.astype(np.float64)) for each in (first, second)]
    ratio = np.sqrt(sizes[1] / sizes[0]) if min(sizes) > 0 else 1
    return (first * ratio).astype(np.float32), (second / ratio).astype(np.float32)
