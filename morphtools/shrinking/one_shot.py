"""The cut that `prune(data=...)` makes: the start of some runs, and what a short one must beat."""

import dataclasses
import math
import warnings

import numpy as np
import tensorflow as tf

from morphtools.cutting import factored
from morphtools.cutting.cut import Cut
from morphtools.data import client_batches, examples
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Nest
from morphtools.pruning.evidence import Evidence
from morphtools.pruning.pruner import Pruner
from morphtools.shrinking import model_copies
from morphtools.shrinking.setup import Setup
from morphtools.surgery import gate_edits
from morphtools.trainer.loop import Loop
from morphtools.trainer.workers import Workers

# Small examples are cheap, so there are more of them.
_LEAST_EXAMPLES, _MOST_EXAMPLES, _VALUES = 512, 4096, 2**18
_SHORT_RUN, _JUDGED_BATCHES = 2000, 32
# A smaller difference between two losses may be chance, and settles nothing.
_CLEAR = 0.03
WON = (
    "So short a run did worse than no training, so the result is the cut that prune makes. More "
    "epochs or more data may beat it."
)


def example_count(x: Nest) -> int:
    """Returns on how many examples like these to rank and refit."""
    sizes = (math.prod(s or 1 for s in each.shape[1:]) for each in tf.nest.flatten(x))
    return int(np.clip(_VALUES // sum(sizes), _LEAST_EXAMPLES, _MOST_EXAMPLES))


def is_clearly_worse(loss: float, other: float) -> bool:
    """Compares two losses."""
    return loss > other + _CLEAR * abs(other)


def cut(setup: Setup, verbose: bool, as_prune: bool = False) -> Cut:
    """Cuts and refits the copy that the setup has analysed. `prune` sets some examples aside."""
    workers = Workers(setup.model.distribute_strategy)
    assert setup.batch is not None
    most = example_count(setup.batch[0])
    count = setup.feed.training.steps_per_epoch * workers.strategy.num_replicas_in_sync
    # In their own order they give the very cut that `prune` does.
    arrays = None if setup.own_step else setup.feed.plain_inputs(most)
    given = ((x,) for x, _, _ in setup.seen(most, count)) if arrays is None else (arrays,)
    data = examples.read(setup.copying.model, given, is_preprocessed=True)
    if as_prune and arrays is not None:
        data = Evidence(setup.copying.model, (arrays,), None).parts().fitted or data
    # Training makes up for a small model's channels, and workers could not agree on the ranks.
    if (factors := setup.settings.target.factor) is None:
        factors = factored.is_costly(setup.analysis, data.count)
    factors = factors and not workers.are_several and not gate_edits.has_gates(setup.analysis.graph)
    pruner = Pruner.of(setup.analysis, data, setup.settings.score, factors, verbose)
    done = pruner.cut(
        dataclasses.replace(setup.settings.target, factor=factors), None, workers.agree
    )
    workers.share(libraries.weights_of(done.result.model))
    return done


def note(setup: Setup, done: Cut) -> None:
    """Makes the ramp, which checkpoints and the report read, tell of this cut."""
    # A checkpoint has a rank for each channel that seemed prunable, which a retry may have pinned.
    scores = done.choice.analysis.scores()
    scores = np.minimum(scores, scores[np.isfinite(scores)].max())
    setup.ramp.ranks = setup.analysis.scores(scores)
    setup.ramp.count_splits(done)
    setup.ramp.jump(0, done.choice.keep)


def if_better(setup: Setup, trained: Loop, given_loss: float | None) -> tuple[Cut, Loop] | None:
    """Returns the cut with no training, if a short run has ended clearly worse than that.

    Args:
        given_loss: That of the given model on the validation data, if it is known.
    """
    feed, workers = setup.feed, Workers(setup.model.distribute_strategy)
    is_open = setup.settings.method in (None, "refit") and setup.method == "saliency"
    is_open = is_open and not setup.why_no_refit
    if not workers.agree([is_open and setup.steps <= _SHORT_RUN and setup.is_known_trained])[0]:
        return None
    judged = feed.validation
    # Weights on classes or examples say what to aim at, and validation data may lack them.
    if judged is None or feed.batch[2] is not None:
        judged, given_loss = feed.training.preview(), None
        with client_batches.beside(judged):
            judged = judged.take(min(_JUDGED_BATCHES, feed.training.steps_per_epoch))

    def is_beaten_by(loss: float) -> bool:
        return bool(workers.agree([is_clearly_worse(own, loss)])[0])

    def loss_of(loop: Loop) -> float:
        return loop.evaluate(judged).get("loss", math.nan)

    own = loss_of(trained)
    if given_loss is None:
        given_loss = loss_of(Loop(model_copies.to_evaluate(setup.model), feed.element))
    if not is_beaten_by(given_loss):  # A cut only imitates the given model.
        return None
    for given, copy in setup.copying.twins:
        copy.assign(given.numpy())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about a model that may be dropped.
            done = cut(setup, verbose=False, as_prune=True)
    except MorphtoolsError:
        return None
    for weight in done.result.model.trainable_weights:  # They hold after any step of training.
        if (constraint := getattr(weight, "constraint", None)) is not None:
            weight.assign(constraint(tf.constant(weight.numpy())))
    model_copies.compile_to_evaluate(done.surgery, setup.model)
    loop = Loop(done.result.model, feed.element)
    return (done, loop) if is_beaten_by(loss_of(loop)) else None
