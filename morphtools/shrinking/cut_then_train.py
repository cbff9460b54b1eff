"""Starts a run with the cut that `prune(data=...)` makes, and trains what is left."""

from morphtools.calibration.data_ranking import DataRanking
from morphtools.cutting import factored
from morphtools.cutting.cut import Choice, Cut
from morphtools.data.feed import VALIDATION
from morphtools.keras_compat import libraries
from morphtools.shrinking import one_shot
from morphtools.shrinking.guidance import Guidance
from morphtools.shrinking.imitation import Features, Imitation
from morphtools.shrinking.job import Job
from morphtools.shrinking.teacher import Teacher
from morphtools.surgery import surgery
from morphtools.trainer.loop import Loop


def cut_then_train(job: Job) -> tuple[Cut, Loop]:
    """A `Method`."""
    setup, state, feed, copy = job.setup, job.state, job.setup.feed, job.setup.copying.model
    if state.cut is None:
        if setup.imitates:
            job.progress.say("train has no labels, so the given model teaches.")
        one_shot.note(setup, done := one_shot.cut(setup, job.progress.is_verbose))
    else:
        choice = Choice(setup.analysis, setup.ramp.keep, setup.ramp.limits)
        setup.ramp.count_splits(done := factored.bare(choice, state.cut.get("splits", ())))
        done = done if setup.settings.score else done.with_result(score=DataRanking.name)
    small = done.result.model
    if not libraries.is_compiled(small):
        done = done.with_result(model=surgery.copy(small).model)
        with small.distribute_strategy.scope():
            libraries.of(small).LIBRARY.Model.compile(small, optimizer="sgd")

    def make_loop(teacher: Teacher | None = None) -> Loop:
        if not setup.imitates:
            return Loop(small, feed.element, Guidance(small, teacher=teacher))
        features = Features.of(setup.analysis, setup.ramp.keep, done.surgery)
        return Imitation.of(small, feed.element, copy, features, feed.first[VALIDATION])

    job.compile(small, job.twins(done), make_loop)
    loop = make_loop(setup.teacher)
    job.checkpoints.track(loop.variables())
    if state.cut is None:
        if not isinstance(loop, Imitation):
            job.measure_before(Loop(copy, feed.element))
        else:
            if loop.has_labels:
                job.measure_before(
                    Imitation(copy, feed.element, copy, None, feed.first[VALIDATION])
                )
            loop.evaluate(feed.validation)  # The cut itself is the one to beat.
        state.cut = {
            "shift": done.result.output_shift,
            "logits": [],
            "splits": factored.stored(done),
        }
        job.checkpoints.save()
    return done, loop
