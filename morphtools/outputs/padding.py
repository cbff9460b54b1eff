"""Finds which positions of a sequence are padding, by looking at values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from morphtools.data.examples import Minibatch
from morphtools.frontend.keras_adapter import KerasGraph

# Takes a batch of inputs, and returns the outputs.
Run = Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]

_BATCHES = 4


def masks(graph: KerasGraph, batches: Sequence[Minibatch], run: Run) -> list[tf.Tensor]:
    """Returns tensors of a trace, as (example, position), that are false at padding.

    Padding is a run at one end of a sequence. The model tests an input for it, as with
    `mask_zero`, or an input of zeros and ones marks it. In that case the other inputs hold one
    filler there, or else the model attends to the real positions and not to these.
    """
    inputs = [value.tensor for value in graph.ends[0]]
    if batches[0].pool.is_whole:
        return []
    if all((each.shape.rank or 0) != 2 for each in inputs) and not any(map(bool, _tests(inputs))):
        return []
    seen = [
        [np.asarray(a)[: b.size] if a.ndim else a for a in b.tensors()] for b in batches[:_BATCHES]
    ]
    found = []
    with inputs[0].graph.as_default():
        for at, filler, tested in _tests(inputs):
            differ = ((x[at] != filler).reshape(*x[at].shape[:2], -1).any(2) for x in seen)
            if all(map(_is_one_run, differ)):
                found.append(tf.reduce_any(tested, list(range(2, tested.shape.rank))))
    for at, tensor in enumerate(inputs):
        if tensor.shape.rank != 2 or tensor.dtype == tf.string or len(inputs) == 1:
            continue
        for real in (1, 0) if all(np.isin(x[at], (0, 1)).all() for x in seen) else ():
            padded = [x for x in seen if (x[at] != real).any()]
            if not all(_is_one_run(x[at] == real) for x in seen):
                continue
            if all(_is_filled(x, at, real) for x in padded) or (
                real and _is_ignored(padded[0], at, graph.batch_size, run)
            ):
                with tensor.graph.as_default():
                    found.append(tf.equal(tf.cast(tensor, tf.float32), real))
    return found


def _tests(inputs: Sequence[tf.Tensor]) -> Iterator[tuple[int, np.ndarray, tf.Tensor]]:
    """Yields each input that is compared with a constant, that constant, and the result."""
    for op in inputs[0].graph.get_operations():
        source = op.inputs[0] if op.type == "NotEqual" else None
        while source is not None and source.op.type in ("Cast", "Identity"):
            source = source.op.inputs[0]
        for at in (at for at, each in enumerate(inputs) if each is source):
            filler = tf.get_static_value(op.inputs[1])
            if np.size(filler) == 1 and filler is not None and op.outputs[0].shape.rank >= 2:
                yield at, filler, op.outputs[0]


def _is_one_run(real: np.ndarray) -> bool:
    return bool(real.any(1).mean() > 0.9 and (np.diff(real, axis=1).sum(1) <= 1).all())


def _beside(inputs: Sequence[np.ndarray], at: int) -> list[int]:
    """Returns the other inputs that have the same positions."""
    return [i for i, a in enumerate(inputs) if i != at and a.shape[:2] == inputs[at].shape]


def _is_filled(inputs: Sequence[np.ndarray], at: int, real: int) -> bool:
    is_padding = inputs[at] != real
    pairs = [(inputs[i][is_padding], inputs[i][~is_padding]) for i in _beside(inputs, at)]
    is_constant = all((padding == padding[0]).all() for padding, _ in pairs)
    return is_constant and any((rest != padding[0]).any() for padding, rest in pairs)


def _is_ignored(inputs: Sequence[np.ndarray], at: int, batch_size: int, run: Run) -> bool:
    real = inputs[at] != 0
    rows = np.resize(np.arange(len(real)), batch_size)

    def outputs(changed: np.ndarray) -> list[np.ndarray]:
        given = list(inputs)
        for index in _beside(inputs, at):
            given[index] = inputs[index].copy()
            given[index][changed] = np.roll(inputs[index][real], 1, 0)[
                np.arange(changed.sum()) % real.sum()
            ]
        found = run([tf.convert_to_tensor(a[rows] if a.ndim else a) for a in given])
        return [np.asarray(y, np.float32)[: len(real)] for y in found if y.shape.rank]

    def moves(changed: np.ndarray, looked_at: np.ndarray) -> bool:
        for old, new in zip(before, outputs(changed), strict=True):
            part = looked_at if old.shape[:2] == real.shape else slice(None)
            if np.abs(new[part] - old[part]).max() > 1e-4 * np.abs(old[part]).max():
                return True
        return False

    with contextlib.suppress(tf.errors.OpError):  # The measuring says why the model does not run.
        before = outputs(np.zeros_like(real))
        return not moves(~real, real) and moves(real, ~real)
    return False
