"""Time as measured on a runtime, in nanoseconds.

As in HALP (Shen et al., arXiv 2210.06659), ops are timed at several widths, and widths are chosen
against that table, in the steps of the kernels. The sum over ops is then calibrated by timing whole
models: the original at once, and each cut that is confirmed.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from morphtools.channels.channel_map import full_size
from morphtools.costs import piece_times, pieces
from morphtools.costs.bilinear import BilinearCost, Charge
from morphtools.costs.cost import DenseForm
from morphtools.costs.network import Network
from morphtools.graph.flat import Node
from morphtools.keras_compat.protocols import Model
from morphtools.options import Options
from morphtools.runtimes import table
from morphtools.runtimes.bench import Bench, TimedRun

NANOSECONDS = 1e9


class Timing(NamedTuple):
    """What a cut did to the time.

    Attributes:
        runtime: What it was measured on.
        before: The seconds of the model that was given, for one batch.
        after: Those of the result: `before` times their ratio, when the two take turns.
        spread: Half the distance between the quartiles of that ratio, over the turns.
    """

    runtime: str
    before: float
    after: float
    spread: float


def measure(network: Network, options: Options, run: TimedRun | None = None) -> "MeasuredTime":
    """Times a model and its ops, and returns the cost."""
    return MeasuredTime(network, options, bench_for(network, options, run))


def bench_for(network: Network, options: Options, run: TimedRun | None = None) -> Bench:
    """Returns a bench for a model."""
    ops = [(n.type, n.outputs[0].shape) for n in network.graph.nodes if n.is_activation]
    key = table.digest([str(ops), network.channels.sizes.tolist()])
    return Bench(network.graph, options, key, run)


class MeasuredTime:
    """A `Cost` that learns: after `confirm`, it gives the measured time for those counts."""

    has_steps = True

    def __init__(self, network: Network, options: Options, bench: Bench) -> None:
        self.bench = bench
        self._seconds, self._sizes = bench.whole().value, network.channels.sizes
        self.full = self._seconds * NANOSECONDS
        parts = pieces.divide(network)
        steps = piece_times.steps_of(parts, network, bench)
        fitted = piece_times.coefficients(parts, steps, network, bench, options.inference_batch)
        self._steps = np.array(steps).reshape(-1, 2)
        self.nodes: Sequence[Node] = [piece.head for piece in parts]

        def smooth(rows: np.ndarray) -> BilinearCost:
            charges = [
                Charge(p.head, p.x, p.y, (tuple(row),)) for p, row in zip(parts, rows, strict=True)
            ]
            return BilinearCost(charges, len(self._sizes))

        self._smooth = smooth(fitted)
        self._whole = float(self._by_table(self._sizes).sum()) or 1.0
        # For slopes and for training: the same ops with no steps, adding up to the whole.
        y = np.array([full_size(piece.y) for piece in parts])
        stretched = fitted * self.full / self._whole
        stretched[:, ::2] *= (piece_times.padded(y, self._steps) / y)[:, None]
        self._slopes = smooth(stretched)
        # Shares of the whole by the table, each with the share that was measured.
        self._anchors = {1.0: 1.0}
        # An earlier call's last cut saves this one a try.
        if len(hint := bench.hint()) == 2 and 0 < min(hint) <= max(hint) < 1:
            self._anchors = {hint[0]: hint[1], 1.0: 1.0}

    def __call__(self, counts: np.ndarray) -> float:
        return self.full * self._calibrated(self._by_table(counts).sum() / self._whole)

    def each(self, counts: np.ndarray) -> np.ndarray:
        times = self._by_table(counts)
        return times * (self(counts) / (times.sum() or 1))

    def gradient(self, counts: np.ndarray) -> np.ndarray:
        return self._slopes.gradient(counts)

    def good_counts(self, sizes: np.ndarray, family: np.ndarray) -> np.ndarray:
        """Returns the multiples of the kernels' steps, and finer counts where there are few."""
        size = int(sizes[family][0])
        repeats = np.rint(self._smooth.widths.y @ np.append(family, False)).astype(int)
        pairs = zip(
            self._steps[repeats > 0, 0].tolist(), repeats[repeats > 0].tolist(), strict=True
        )
        step = max((each // math.gcd(each, times) for each, times in pairs), default=1)
        # Part of a step saves nothing in the layer itself, but does in those that read it.
        while step > 1 and size <= 2 * step:
            step //= 2
        halves = step >> np.arange(step.bit_length())
        return np.unique([size, *range(step, size, step), *halves])[::-1]

    def dense_form(self, order: Sequence[int], fixed: np.ndarray) -> DenseForm:
        return self._slopes.dense_form(order, fixed)

    def confirm(self, counts: np.ndarray, build: Callable[[], Model]) -> Timing:
        """Times the cut to these counts against the original, unless that has been done."""
        if (counts == self._sizes).all():
            return Timing(self.bench.description, self._seconds, self._seconds, 0.0)
        found = self.timing(counts.tolist(), build)
        share = found.after / found.before
        expected = float(self._by_table(counts).sum() / self._whole)
        if expected < 1:
            # Noise may put two timings in the wrong order. The newer one then counts.
            agreeing = {
                x: y for x, y in self._anchors.items() if (x - expected) * (y - share) > 0 or x == 1
            }
            self._anchors = dict(sorted((agreeing | {expected: share}).items()))
            self.bench.leave_hint([expected, share])
        return found

    def timing(self, key: Sequence[int | str], build: Callable[[], Model]) -> Timing:
        """Times any changed model against the original, once for each key, and learns nothing."""
        share, spread = self.bench.share(key, build)
        return Timing(self.bench.description, self._seconds, self._seconds * share, spread)

    def _by_table(self, counts: np.ndarray) -> np.ndarray:
        x, y = self._smooth.widths(counts)
        return self._smooth.sides(x, piece_times.padded(y, self._steps))[0]

    def _calibrated(self, expected: float) -> float:
        """Interpolates between the cuts that were timed, and goes on straight below the lowest."""
        lowest, measured = next(iter(self._anchors.items()))
        if lowest <= expected <= 1:
            return float(np.interp(expected, [*self._anchors], [*self._anchors.values()]))
        if expected > 1 or lowest == 1:
            return float(expected)
        slope = np.clip((1 - measured) / (1 - lowest), 0.1 * measured / lowest, measured / lowest)
        return float(measured - slope * (lowest - expected))
