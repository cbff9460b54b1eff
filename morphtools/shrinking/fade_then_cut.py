"""Trains while the chosen channels fade to zero, and then cuts them, which changes nothing."""

import warnings

import numpy as np

from morphtools.cutting import cut
from morphtools.cutting.cut import Choice, Cut
from morphtools.shrinking import model_copies
from morphtools.shrinking.guidance import Guidance
from morphtools.shrinking.job import Job
from morphtools.surgery import optimizer_state
from morphtools.trainer.loop import Loop


def fade_then_cut(job: Job) -> tuple[Cut, Loop]:
    """A `Method`."""
    setup, state, element = job.setup, job.state, job.setup.feed.element
    copy, ramp = setup.copying.model, setup.ramp
    gates = [each.variable for each in setup.analysis.graph.weights if each.role == "gate"]
    job.compile(copy, setup.copying.twins, lambda: Loop(copy, element))
    wide = None
    if state.cut is None:
        wide = Loop(copy, element, Guidance(copy, ramp, setup.teacher))
        job.checkpoints.track(wide.variables())
        if not state.step:
            # New gates change the outputs, so then the given model is measured on another copy.
            job.measure_before(
                Loop(model_copies.to_evaluate(setup.model), element) if gates else wide
            )
        job.run.train(wide, until=setup.steps_before_cut, schedule=ramp.schedule)
        wide.average_replicas()
        if state.step < setup.steps_before_cut:
            ramp.jump(state.step)
            warnings.warn(
                f"A callback stopped the run after {state.step} steps, and the cut was due after "
                f"{setup.steps_before_cut}. The model has been cut to its budget at once, and has "
                "not recovered from that. Train it further, or ask for fewer epochs.",
                stacklevel=5,
            )
    else:
        # The cut is repeated for its layers, some of whose configs take over a gate's scale.
        for gate, logits in zip(gates, state.cut["logits"], strict=True):
            gate.assign(np.float32(logits))

    choice = Choice(setup.analysis, ramp.keep, ramp.limits)
    done = cut.plain(choice, inputs=setup.batch and setup.batch[0])
    optimizer_state.carry_optimizer(copy, done.surgery)
    loop = Loop(done.result.model, element, Guidance(done.result.model, teacher=setup.teacher))
    for old, new in zip(wide.optimizers if wide else (), loop.optimizers, strict=False):
        if old is not copy.optimizer:
            optimizer_state.carry_state(copy, done.surgery, old, new)
    job.checkpoints.track(loop.variables())
    if state.cut is None:
        logits = [each.numpy().tolist() for each in gates]
        state.cut = {"shift": done.result.output_shift, "logits": logits}
        job.checkpoints.save()
    return done, loop
