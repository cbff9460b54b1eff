"""A model's measured time, and each layer's part in it."""

import collections
from typing import NamedTuple

import numpy as np

from morphtools.channels.channel_map import full_size
from morphtools.costs import measured_time, piece_times, pieces
from morphtools.costs.network import Network
from morphtools.options import Options


class Times(NamedTuple):
    """Seconds for one batch. `by_layer` adds up to `seconds`, or is empty where it is unknown."""

    runtime: str
    seconds: float
    spread: float
    by_layer: dict[str, float]


def measure(network: Network, options: Options) -> Times:
    """Times the whole model, and shares that out by the times of its pieces."""
    bench = measured_time.bench_for(network, options)
    whole, by_layer = bench.whole(), collections.defaultdict[str, float](float)
    if bench.runtime is not None:
        parts = pieces.divide(network)
        fitted = piece_times.coefficients(parts, None, network, bench, options.inference_batch)
        times = [
            np.dot(row, piece_times.terms(full_size(piece.x), full_size(piece.y)))
            for piece, row in zip(parts, fitted, strict=True)
        ]
        for piece, time in zip(parts, times, strict=True):
            by_layer[piece.head.layer] += float(whole.value * time / (sum(times) or 1))
    return Times(bench.description, whole.value, whole.spread, dict(by_layer))
