"""Times each distinct piece at a few widths, and fits a bilinear function to the times."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from morphtools.channels.channel_map import full_size
from morphtools.costs.network import Network
from morphtools.costs.piece_programs import Sized
from morphtools.costs.pieces import Piece, families_of
from morphtools.costs.products import Width
from morphtools.runtimes import probes, table
from morphtools.runtimes.bench import Bench
from morphtools.runtimes.probes import Step
from morphtools.runtimes.program import Program

NO_STEP = Step(1, 1)

# The shares of x and y at which a piece is timed.
_WHOLE = [(1.0, 1.0)]
_FEW = [*_WHOLE, (0.3, 0.3)]
_MANY = [*_FEW, (1.0, 0.3), (0.3, 1.0), (0.65, 0.65)]
# Pieces with less than this share of the work get few.
_LIGHT = 0.002


def padded(widths: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns the output channels that kernels compute. `steps` has a `Step` in each row."""
    size, least = steps.T
    return np.where(widths <= least, least * (widths > 0), np.ceil(widths / size) * size)


def steps_of(pieces: Sequence[Piece], network: Network, bench: Bench) -> list[Step]:
    """Returns the step of each piece's `y`."""
    kinds = [p.kind if families_of(network.channels, p.y) else None for p in pieces]
    makers = {kind: functools.partial(_probes, kind) for kind in probes.KINDS if kind in kinds}
    times = bench.ops(makers, "the kernels' steps") if bench.runtime else {}
    found = {k: probes.step_of(times[k]) if k in times else probes.USUAL_STEP for k in makers}
    return [found[kind] if kind else NO_STEP for kind in kinds]


def coefficients(
    pieces: Sequence[Piece],
    steps: Sequence[Step] | None,
    network: Network,
    bench: Bench,
    batch: int,
) -> np.ndarray:
    """Returns each piece's time as the coefficients of x * y, x, y and 1, in any one unit.

    Without `steps` they hold for the full widths only. What cannot be timed is guessed.
    """
    guesses = np.array([(*piece.work(), 0) for piece in pieces]).reshape(-1, 4)
    full = np.array([(full_size(p.x), full_size(p.y)) for p in pieces]).reshape(-1, 2)
    work = (guesses * terms(*full.T)).sum(1)
    if bench.runtime is None:
        return guesses
    variants, keys = [], []
    for index, piece in enumerate(pieces):
        shares = _WHOLE if steps is None else _MANY if work[index] > _LIGHT * work.sum() else _FEW
        variants.append(_variants(piece, shares, network, batch / network.graph.batch_size))
        keys.append(table.digest([each.signature() for each in variants[-1]]))
    makers = {k: functools.partial(_programs, v) for k, v in zip(keys, variants, strict=True)}
    times = bench.ops(makers, "distinct ops")

    is_timed = np.array([key in times for key in keys], bool)
    fitted, spent = guesses.copy(), 0.0
    for index in np.flatnonzero(is_timed).tolist():
        x, y = np.array([(each.x, each.y) for each in variants[index]], float).T
        y = padded(y, np.array(NO_STEP if steps is None else steps[index]))
        seconds = pieces[index].runs * np.array(times[keys[index]])
        fitted[index], spent = _fit(x, y, seconds), spent + seconds[0]
    if is_timed.any():
        fitted[~is_timed] *= spent / (work[is_timed].sum() or 1)
    return fitted


def _variants(
    piece: Piece, shares: Sequence[tuple[float, float]], network: Network, batch_scale: float
) -> list[Sized]:
    def wanted(width: Width, share: float) -> float:
        """Stays on the widths that a cut will have, because odd ones are slower."""
        size = full_size(width)
        block = next((each for each in (32, 16, 8) if size >= 2 * each), 1)
        return size if share == 1 else max(1, round(size * share / block)) * block

    found: dict[tuple[int, int], Sized] = {}
    for of_x, of_y in shares:
        widths = {piece.x: wanted(piece.x, of_x), piece.y: wanted(piece.y, of_y)}
        sized = Sized(piece, network.channels, widths, batch_scale)
        found.setdefault((sized.x, sized.y), sized)
    return list(found.values())


def _fit(x: np.ndarray, y: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Fits the terms that the points can settle, none negative, for the least relative error."""
    every, used = terms(x, y), [0]
    for term in (3, 2, 1):
        columns = every[:, [*used, term]]
        if np.linalg.matrix_rank(columns / columns[0]) > len(used):
            used.append(term)
    scales, found = every[0, used] / seconds[0], np.zeros(4)
    found[used] = optimize.nnls(every[:, used] / scales / seconds[:, None], np.ones(len(x)))[0]
    found[used] /= scales
    return found


def terms(x: np.ndarray | int, y: np.ndarray | int) -> np.ndarray:
    """Returns what the coefficients multiply, along a last axis."""
    return np.stack([x * y, x, y, np.ones_like(x)], -1)


def _probes(kind: str) -> list[Program]:
    return [probes.probe(kind, width) for width in probes.WIDTHS]


def _programs(variants: Sequence[Sized]) -> list[Program]:
    return [each.program() for each in variants]
