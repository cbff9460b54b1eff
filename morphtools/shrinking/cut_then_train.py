"""Starts a run with the cut that `prune(data=...)` makes, and trains what is left."""

from morphtools._util import devices
from morphtools.cutting.cut import Cut
from morphtools.keras_compat import libraries
from morphtools.shrinking.job import Job
from morphtools.surgery import surgery
from morphtools.teaching.imitation import Imitation, Lesson
from morphtools.trainer.loop import Loop


def cut_then_train(job: Job) -> tuple[Cut, Loop]:
    """A `Method`."""
    setup, state, engine = job.setup, job.state, job.setup.engine
    if state.cut is None:
        if setup.imitates:
            job.progress.say("train has no labels, so the given model teaches.")
        done = engine.first_cut(job.progress.is_verbose)
    else:
        done = engine.repeated_cut(state.cut.get("splits", ()))
    copy, small = engine.copying.model, done.result.model
    if not libraries.is_compiled(small):
        done = done.with_result(model=surgery.copy(small).model)
        with devices.strategy_of(small).scope():
            libraries.of(small).LIBRARY.Model.compile(small, optimizer="sgd")
    lesson = engine.lesson(done) if setup.imitates else None

    def make_loop(teaches: bool = False) -> Loop:
        if lesson is not None:
            return engine.imitation(small, lesson)
        return engine.loop(small, engine.guidance(small, teaches=teaches))

    job.compile(small, job.twins(done), make_loop)
    loop = make_loop(teaches=True)
    job.checkpoints.track(loop.variables())
    if state.cut is None:
        if not isinstance(loop, Imitation):
            job.measure_before(engine.loop(copy))
        else:
            if loop.has_labels:
                job.measure_before(engine.imitation(copy, Lesson(copy)))
            loop.evaluate(setup.feed.validation)  # The cut itself is the one to beat.
        state.cut = {"shift": done.result.output_shift, "logits": [], "splits": engine.splits(done)}
        job.checkpoints.save()
    return done, loop
