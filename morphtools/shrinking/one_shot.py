"""The cut that `prune(data=...)` makes: the start of some runs, and what a short one must beat."""

import dataclasses
import math
import warnings

import numpy as np
import tensorflow as tf

from morphtools.cutting import factored
from morphtools.cutting.cut import Cut
from morphtools.data import examples
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Nest
from morphtools.pruning.evidence import Evidence
from morphtools.pruning.pruner import Pruner
from morphtools.shrinking.study import Study
from morphtools.surgery import gate_edits
from morphtools.trainer.workers import Workers

# Small examples are cheap, so there are more of them.
_LEAST_EXAMPLES, _MOST_EXAMPLES, _VALUES = 512, 4096, 2**18


def _example_count(x: Nest) -> int:
    """Returns on how many examples like these to rank and refit."""
    sizes = (math.prod(s or 1 for s in each.shape[1:]) for each in tf.nest.flatten(x))
    return int(np.clip(_VALUES // sum(sizes), _LEAST_EXAMPLES, _MOST_EXAMPLES))


def cut(study: Study, verbose: bool, sets_aside: bool = False) -> Cut:
    """Cuts and refits the copy that the study has analysed. `prune` sets some examples aside."""
    workers = Workers(study.model.distribute_strategy)
    assert study.batch is not None
    most = _example_count(study.batch[0])
    count = study.feed.steps_per_epoch * study.feed.replicas
    # In their own order they give the very cut that `prune` does.
    arrays = None if study.own_step else study.feed.plain_inputs(most)
    given = ((x,) for x, _, _ in study.seen(most, count)) if arrays is None else (arrays,)
    data = examples.read(study.copying.model, given, is_preprocessed=True)
    if sets_aside and arrays is not None:
        data = Evidence(study.copying.model, (arrays,), None).parts().fitted or data
    # Training makes up for a small model's channels, and workers could not agree on the ranks.
    if (factors := study.settings.target.factor) is None:
        factors = factored.is_costly(study.analysis, data.count)
    factors = factors and not workers.are_several and not gate_edits.has_gates(study.analysis.graph)
    pruner = Pruner.of(study.analysis, data, study.settings.score, factors, verbose)
    done = pruner.cut(
        dataclasses.replace(study.settings.target, factor=factors), None, workers.agree
    )
    workers.share(libraries.weights_of(done.result.model))
    return done


def note(study: Study, done: Cut) -> None:
    """Makes the ramp, which checkpoints and the report read, tell of this cut."""
    # A checkpoint has a rank for each channel that seemed prunable, which a retry may have pinned.
    scores = done.choice.analysis.scores()
    scores = np.minimum(scores, scores[np.isfinite(scores)].max())
    study.ramp.ranks = study.analysis.scores(scores)
    study.ramp.count_splits(done)
    study.ramp.jump(0, done.choice.keep)


def as_prune(study: Study) -> Cut:
    """Gives the copy the weights of the given model again, and cuts it as `prune` would."""
    for given, copy in study.copying.twins:
        copy.assign(given.numpy())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about a model that may be dropped.
        done = cut(study, verbose=False, sets_aside=True)
    for weight in done.result.model.trainable_weights:  # They hold after any step of training.
        if (constraint := getattr(weight, "constraint", None)) is not None:
            weight.assign(constraint(tf.constant(weight.numpy())))
    return done
