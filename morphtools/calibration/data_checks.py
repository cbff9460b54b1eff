"""Tells when examples cannot stand for those that a model will meet."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.special
import tensorflow as tf

from morphtools.calibration import traced as tracing
from morphtools.calibration.linear_maps import LinearMap
from morphtools.calibration.measurement import Measurement
from morphtools.calibration.traced import Traced
from morphtools.data.examples import Minibatch
from morphtools.graph.flat import FUSED_NORM_OPS, PRODUCT_OPS, Node
from morphtools.outputs.kinds import Kind

FEWEST_EXAMPLES = 30
# A trained first layer gives values of about 1. These are far from that.
_FAINT, _LOUD = 0.03, 30
# No trained model leads by so many nats on its own inputs.
_SATURATED = 100
_SURE = 0.8


def too_few(distinct: int, given: int) -> Iterator[str]:
    """Yields the warning, if there is one."""
    if distinct < FEWEST_EXAMPLES:
        repeats = f" that differ, of {given:,}" if distinct < given else ""
        yield (
            f"data has too few examples: {distinct}{repeats}. The result is fitted to them alone, "
            "and may fail on any other. Pass a few hundred different ones."
        )


def problems(given: Traced, measured: Measurement, batches: Sequence[Minibatch]) -> Iterator[str]:
    """Yields at most one warning, of the scale of the inputs or of a lack of variety."""
    firsts = _first_layers(given)
    ends = [tracing.end_of(use, chain) for use, chain in firsts]
    compared = [each.compared for each in given.outputs]
    run = given.interpreter.function([*compared, *ends])
    chosen = batches[
        : int(np.searchsorted(np.cumsum([b.size for b in batches]), FEWEST_EXAMPLES)) + 1
    ]
    inputs = [np.asarray(t)[: chosen[0].size] for t in chosen[0].tensors() if t.shape.rank]
    reals = [each.astype("f4") for each in inputs if tf.as_dtype(each.dtype).is_floating]
    if not reals or chosen[0].size < 2:
        return
    values = run(chosen[0].tensors())
    low, high = min(each.min() for each in reals), max(each.max() for each in reals)
    advice = (
        f"Its values run from {low:.3g} to {high:.3g}. Scale it as the model's training data was."
    )
    for (use, chain), end in zip(firsts, values[len(compared) :], strict=True):
        rows = np.asarray(end, np.float32)[: chosen[0].size]
        spread = float(np.sqrt(rows.var(0).mean()))
        is_normed = any(node.type in (*FUSED_NORM_OPS, "Mul") for node in chain)
        is_faint = 0 < spread < _FAINT and (is_normed or high - low < 10 * _FAINT)
        if is_faint or (is_normed and spread > _LOUD):
            yield (
                f"data seems too {'small' if is_faint else 'large'} in scale for the model: the "
                f"outputs of {use.node.layer!r} vary by {spread:.2g}, where about 1 is usual. "
                f"{advice}"
            )
            return
    if len(compared) != 1 or measured.kinds[0] is Kind.NUMBERS or compared[0].shape.rank != 2:
        return
    rest = (run(batch.tensors())[0][: batch.size] for batch in chosen[1:])
    scores = np.concatenate([values[0][: chosen[0].size], *rest], dtype="f4", casting="unsafe")
    scores = np.log(scores + 1e-30) if measured.kinds[0] is Kind.PROBABILITIES else scores
    is_binary = measured.kinds[0] is Kind.BINARY_LOGITS
    leads = np.abs(scores) if is_binary else np.diff(np.sort(scores)[:, -2:])
    if np.median(leads) > _SATURATED:
        yield f"data seems too large in scale for the model, whose answers are saturated. {advice}"
    elif not is_binary and scores.shape[1] > 2 and len(scores) >= FEWEST_EXAMPLES:
        best = scores.argmax(1)
        if (best == best[0]).all() and np.median(scipy.special.softmax(scores, 1).max(1)) > _SURE:
            yield (
                f"data seems to be of one class only: the model takes {len(best)} random examples "
                f"all for class {best[0]}. The result may lose the others. Pass examples of all."
            )


def _first_layers(given: Traced) -> list[tuple[LinearMap, list[Node]]]:
    """Returns the products that read inputs of real numbers, with no product or table between."""
    raw = {value.node for value in given.graph.ends[0] if value.tensor.dtype.is_floating}
    for node in given.graph.nodes:
        made = [value.node for value in node.inputs if value.node.is_activation]
        if made and raw.issuperset(made) and node.type not in PRODUCT_OPS and not node.table:
            raw.add(node)
    uses = [use for each in given.maps.values() for use in each]
    levels = given.levels(dict.fromkeys(use.output.op for use in uses))
    return [(use, given.chain(use, levels)) for use in uses if use.source in raw]
