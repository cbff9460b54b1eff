"""What both methods of `shrink` share: the run, its optimizer, and the training after the cut."""

import dataclasses
import math
import warnings
from collections.abc import Callable

from morphtools.cutting.cut import Cut
from morphtools.keras_compat.protocols import Model, WeightPairs
from morphtools.report.result import Result
from morphtools.shrinking import short_run
from morphtools.shrinking.setup import Setup
from morphtools.shrinking.state import ShrinkState
from morphtools.surgery import optimizer_state
from morphtools.teaching.imitation import Imitation
from morphtools.trainer import learning_rate
from morphtools.trainer.callbacks import Callbacks
from morphtools.trainer.checkpoints import Checkpoints
from morphtools.trainer.loop import Loop
from morphtools.trainer.progress import Progress
from morphtools.trainer.run import Run

# Brings a job as far as its cut, and returns that with the steps of the smaller model.
Method = Callable[["Job"], tuple[Cut, Loop]]


class Job:
    """Carries out a setup from where `state` stands."""

    def __init__(
        self, setup: Setup, progress: Progress, state: ShrinkState, checkpoints: Checkpoints
    ) -> None:
        self.setup, self.progress, self.state, self.checkpoints = (
            setup,
            progress,
            state,
            checkpoints,
        )
        settings, per_epoch = setup.settings, setup.feed.steps_per_epoch
        # An epoch before the cut is over the budget, so it cannot be the best one.
        wide_steps = 0 if state.choices["refits"] else setup.findings.steps_before_cut
        lengths = settings.epochs, per_epoch, wide_steps // per_epoch
        self._callbacks = callbacks = Callbacks(settings.fitting.callbacks, setup.model, *lengths)
        self.run = Run(
            setup.feed, checkpoints, callbacks, progress, setup.engine.ramp, settings.steps_per_call
        )

    def result(self, method: Method) -> Result:
        """Trains to the end."""
        setup, state, validation = self.setup, self.state, self.setup.feed.validation
        with self._callbacks:
            done, loop = method(self)
            self.run.train(loop, until=setup.steps)
            self.run.finish(loop)
        found = None
        if isinstance(loop, Imitation):
            loop.restore_best(validation)
        elif found := short_run.better_cut(setup, loop, state.metrics_before.get("loss")):
            (done, loop), state.cut = found, {"shift": found[0].result.output_shift}
            setup.engine.note(done)
            self.progress.say(short_run.LOST)
        before, after = state.metrics_before, {} if validation is None else loop.figures(validation)
        if isinstance(loop, Imitation) and not loop.has_labels:
            before, after = {"distance": 0.0}, {"distance": after["loss"]}
        if odd := [name for name, value in after.items() if not math.isfinite(value)]:
            warnings.warn(
                f"The {', '.join(odd)} of the result is not finite, and so says nothing about it. "
                "Check the metric, and the validation data for NaN.",
                stacklevel=4,
            )
        if done.result.model is loop.model:
            # The run's schedule has decayed to zero, and would make further training do nothing.
            optimizer_state.compile_afresh(loop.model, setup.model, self.twins(done))
        else:
            done.result.model.set_weights(loop.model.get_weights())
        assert state.cut is not None
        result = dataclasses.replace(
            done.result,
            output_shift=state.cut["shift"],
            held_out=0,
            metrics_before=before,
            metrics_after=after,
            history=state.history,
            evaluated_on=setup.evaluated_on,
        )
        restores = any(getattr(e, "restore_best_weights", 0) for e in setup.feed.fitting.callbacks)
        result = setup.engine.appraised(result, setup.imitates or restores or bool(found))
        for message in result.warnings:
            warnings.warn(message, stacklevel=4)
        return result

    def twins(self, done: Cut) -> WeightPairs:
        """Pairs the given model's weights with those of the smaller one."""
        finals = {id(middle): final for middle, final in done.surgery.twins}
        return [(a, finals[id(b)]) for a, b in self.setup.engine.copying.twins if id(b) in finals]

    def compile(self, model: Model, twins: WeightPairs, make_loop: Callable[[], Loop]) -> None:
        """Gives a copy the run's optimizer, whose rate a new run may first have to probe for."""
        setup, choices = self.setup, self.state.choices
        if setup.needs_probe and not self.checkpoints.is_resuming:
            trial = learning_rate.adam(setup.model, 0.0, None, inherits=False)
            optimizer_state.compile_afresh(model, setup.model, twins, trial)
            batches = setup.feed.training.preview()
            judged = setup.feed.validation if setup.imitates else batches
            scale = setup.findings.loss_scale
            choices["rate"] = rate = learning_rate.probe(make_loop(), batches, judged, scale)
            if rate is not None:
                self.progress.say(f"A probe chose the learning rate {rate:.2g}.")
        optimizer_state.compile_afresh(model, setup.model, twins, setup.optimizer(choices))

    def measure_before(self, loop: Loop) -> None:
        """Notes the metrics of a model that computes what the given one does."""
        if self.setup.feed.validation is not None:
            self.state.metrics_before = dict(loop.figures(self.setup.feed.validation))
