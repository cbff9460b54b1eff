"""Measures how faithful the result of a run is to the given model, as `prune` does."""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np

from morphtools._util import tf_errors
from morphtools.data import datasets, examples
from morphtools.data.feed import VALIDATION, Feed
from morphtools.data.python_batches import bytes_of
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat.protocols import Nest
from morphtools.outputs.fidelity import Judge
from morphtools.report.result import Result
from morphtools.shrinking.study import Study

_FEW, _MANY, _BYTES = 256, 4096, 2**23
FITTED = (
    "These figures are of examples that were trained on, and so flatter the model. Pass other "
    "examples as validation_data."
)
CHOSEN_ON = (
    "The examples of these figures had a say in which weights were kept, and so flatter the model "
    "a little."
)


def _drawn(feed: Feed, total: int) -> Iterator[Nest]:
    """Yields inputs from all over the validation data, which has `total` examples."""
    first, rng = feed.first[VALIDATION][0], np.random.default_rng(0)
    most = np.clip(_BYTES * datasets.size_of(first) // bytes_of(first), _FEW, _MANY)
    for x, _, _ in map(datasets.unpacked, feed.validation_batches()):
        if total <= most:
            yield (x,)
        elif (rows := rng.random(datasets.size_of(x)) < most / total).any():
            yield (keras.tree.map_structure(lambda a, rows=rows: np.asarray(a)[rows], x),)


def appraised(study: Study, result: Result, has_chosen: bool) -> Result:
    """Adds the fidelity, on the validation data or else on some of the training data.

    Args:
        has_chosen: Whether the validation data chose among several models.
    """
    feed = study.feed
    is_held_out = VALIDATION in feed.stock_arguments()
    if is_held_out:
        total = max((getattr(e, "examples", 0) for e in result.metrics_after.values()), default=0)
        inputs = _drawn(feed, total)
    elif study.batch is not None:
        inputs = ((x,) for x, _, _ in study.seen(_FEW, feed.steps_per_epoch))
    else:  # Only the user's step knows what to call the model with.
        return result
    try:
        with tf_errors.data_errors():
            judged = examples.read(study.model, inputs, is_preprocessed=True).distinct()
        judge = Judge(study.given, judged)
        fidelity = judge.measure(result.model)
    except MorphtoolsError as error:  # The training is not lost for a figure's sake.
        return dataclasses.replace(result, caveat=f"The fidelity was not measured: {error}")
    is_fitted = not is_held_out or result.evaluated_on == "training"
    # With labels a run may leave a poor model behind on purpose.
    ruin = fidelity.ruin() if study.imitates else ""
    return dataclasses.replace(
        result,
        fidelity=fidelity,
        judge=judge,
        caveat=FITTED if is_fitted else CHOSEN_ON * has_chosen,
        warnings=[f"{ruin} Raise the budget, or train for longer."] if ruin else (),
    )
