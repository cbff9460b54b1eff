"""Compares a short run with no training at all."""

import math

from morphtools.cutting.cut import Cut
from morphtools.data import client_batches
from morphtools.errors import MorphtoolsError
from morphtools.shrinking import model_copies
from morphtools.shrinking.setup import Setup
from morphtools.trainer.loop import Loop

_MOST_STEPS, _JUDGED_BATCHES = 2000, 32
# A smaller difference between two losses may be chance, and settles nothing.
_CLEAR = 0.03
LOST = (
    "So short a run did worse than no training, so the result is the cut that prune makes. More "
    "epochs or more data may beat it."
)


def better_cut(setup: Setup, trained: Loop, given_loss: float | None) -> tuple[Cut, Loop] | None:
    """Returns the cut with no training, if a short run has ended clearly worse than that.

    Args:
        given_loss: That of the given model on the validation data, if it is known.
    """
    feed, workers, engine, findings = setup.feed, setup.workers, setup.engine, setup.findings
    is_open = setup.settings.method in (None, "refit") and findings.method == "saliency"
    is_open = is_open and findings.can_refit and findings.is_known_trained
    if not workers.agree([is_open and setup.steps <= _MOST_STEPS])[0]:
        return None
    judged = feed.validation
    # Weights on classes or examples say what to aim at, and validation data may lack them.
    if judged is None or feed.batch[2] is not None:
        judged, given_loss = feed.training.preview(), None
        with client_batches.beside(judged):
            judged = judged.take(min(_JUDGED_BATCHES, feed.steps_per_epoch))

    def is_beaten_by(loss: float) -> bool:
        return bool(workers.agree([own > loss + _CLEAR * abs(loss)])[0])

    def loss_of(loop: Loop) -> float:
        return loop.evaluate(judged).get("loss", math.nan)

    own = loss_of(trained)
    if given_loss is None:
        given_loss = loss_of(engine.loop(model_copies.to_evaluate(setup.model)))
    if not is_beaten_by(given_loss):  # A cut only imitates the given model.
        return None
    try:
        done = engine.cut_as_prune()
    except MorphtoolsError:
        return None
    model_copies.compile_to_evaluate(done.surgery, setup.model)
    loop = engine.loop(done.result.model)
    return (done, loop) if is_beaten_by(loss_of(loop)) else None
