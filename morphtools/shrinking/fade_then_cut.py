"""Trains while the chosen channels fade to zero, and then cuts them, which changes nothing."""

import warnings

from morphtools.cutting.cut import Cut
from morphtools.shrinking import model_copies
from morphtools.shrinking.job import Job
from morphtools.surgery import optimizer_state
from morphtools.trainer.loop import Loop


def fade_then_cut(job: Job) -> tuple[Cut, Loop]:
    """A `Method`."""
    setup, state, engine = job.setup, job.state, job.setup.engine
    copy, due = engine.copying.model, setup.findings.steps_before_cut
    job.compile(copy, engine.copying.twins, lambda: engine.loop(copy))
    wide = None
    if state.cut is None:
        wide = engine.loop(copy, engine.guidance(copy, fades=True))
        job.checkpoints.track(wide.variables())
        if not state.step:
            # New gates change the outputs, so then the given model is measured on another copy.
            is_same = not setup.findings.has_gates
            job.measure_before(
                wide if is_same else engine.loop(model_copies.to_evaluate(setup.model))
            )
        job.run.train(wide, until=due, schedule=engine.ramp.schedule)
        wide.average_replicas()
        if state.step < due:
            engine.ramp.jump(state.step)
            warnings.warn(
                f"A callback stopped the run after {state.step} steps, and the cut was due after "
                f"{due}. The model has been cut to its budget at once, and has not recovered from "
                "that. Train it further, or ask for fewer epochs.",
                stacklevel=5,
            )

    done = engine.faded_cut(None if state.cut is None else state.cut["logits"])
    optimizer_state.carry_optimizer(copy, done.surgery)
    loop = engine.loop(done.result.model, engine.guidance(done.result.model))
    for old, new in zip(wide.optimizers if wide else (), loop.optimizers, strict=False):
        if old is not copy.optimizer:
            optimizer_state.carry_state(copy, done.surgery, old, new)
    job.checkpoints.track(loop.variables())
    if state.cut is None:
        state.cut = {"shift": done.result.output_shift, "logits": engine.gate_logits()}
        job.checkpoints.save()
    return done, loop
