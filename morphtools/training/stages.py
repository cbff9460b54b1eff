"""The stages of a run: choosing, the cut, and training the smaller model."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from morphtools.calibration.data_ranking import DataRanking
from morphtools.keras_compat import libraries
from morphtools.pruning.cut import cut
from morphtools.pruning.result import Result
from morphtools.surgery import optimizer_state
from morphtools.surgery.surgery import Surgery
from morphtools.training import batch_norm_refresh, learning_rate, model_copies, own_step
from morphtools.training.callbacks import Callbacks
from morphtools.training.checkpoints import Checkpoints, RunState
from morphtools.training.client_batches import distributed
from morphtools.training.feed import VALIDATION
from morphtools.training.first_cut import FirstCut
from morphtools.training.imitation import Features, Imitation
from morphtools.training.loop import Loop
from morphtools.training.plan import Plan
from morphtools.training.progress import Progress
from morphtools.training.run import Run
from morphtools.training.teacher import Teacher

_STATISTICS_BATCHES = 50


class Stages:
    """Carries out a plan from where `state` stands."""

    def __init__(
        self, plan: Plan, progress: Progress, state: RunState, checkpoints: Checkpoints
    ) -> None:
        self._plan, self._progress, self._state = plan, progress, state
        self._checkpoints, self._feed = checkpoints, plan.feed
        self._strategy = plan.model.distribute_strategy
        state.choices = state.choices or plan.choices()
        per_epoch = plan.feed.training.steps_per_epoch
        first_small_epoch = 0 if state.choices["refits"] else plan.steps_before_cut // per_epoch
        lengths = plan.settings.epochs, per_epoch, first_small_epoch
        self._callbacks = Callbacks(plan.settings.fitting.callbacks, plan.model, *lengths)
        self._run = Run(plan, progress, state, checkpoints, self._callbacks)

    def result(self) -> Result:
        """Trains to the end."""
        plan, state, validation = self._plan, self._state, self._feed.validation
        with self._callbacks:
            make_cut = self._cut_and_refit if state.choices["refits"] else self._fade_and_cut
            result, surgery, loop = make_cut()
            self._run.train(loop, until=plan.steps)
            loop.finish()
            if not plan.imitates:
                self._refresh(loop)
            loop.average_replicas()
            self._callbacks.all.on_train_end(dict(state.history[-1]))
        if isinstance(loop, Imitation):
            loop.restore_best(validation)
        metrics_after = {} if validation is None else loop.evaluate(validation)
        if isinstance(loop, Imitation) and not loop.has_labels:
            state.metrics_before, metrics_after = (
                {"distance": 0.0},
                {"distance": metrics_after["loss"]},
            )
        if result.model is loop.model:
            # The run's schedule has decayed to zero, and would make further training do nothing.
            optimizer_state.compile_afresh(result.model, plan.model, self._twins(surgery))
        else:
            result.model.set_weights(loop.model.get_weights())
        assert state.cut is not None
        return dataclasses.replace(
            result,
            output_shift=state.cut["shift"],
            metrics_before=state.metrics_before,
            metrics_after=metrics_after,
            history=state.history,
        )

    def _cut_and_refit(self) -> tuple[Result, Surgery, Loop]:
        plan, state, feed = self._plan, self._state, self._feed
        copy, first, by_data = plan.copying.model, None, plan.settings.score is None
        if state.cut is None:
            if plan.imitates:
                self._progress.say("train has no labels, so the given model teaches.")
            verbose = self._progress.is_verbose
            first = FirstCut(plan.analysis, plan.settings.target, plan.examples(), by_data, verbose)
            plan.ramp.ranks = first.scores
            plan.ramp.jump(0, first.keep)
        result, surgery = cut(plan.analysis, plan.ramp.keep, plan.limits, compares=False)
        small = result.model
        result = dataclasses.replace(result, score=DataRanking.name) if by_data else result
        shift = first.refit(surgery) if first else None
        del first
        if not optimizer_state.is_compiled(small):
            result = dataclasses.replace(result, model=own_step.whole_copy(small))
            with self._strategy.scope():
                libraries.of(small).LIBRARY.Model.compile(small, optimizer="sgd")

        def make_loop(teacher: Teacher | None = None) -> Loop:
            if not plan.imitates:
                return Loop(small, feed.element, teacher=teacher)
            features = Features.of(plan.analysis, plan.ramp.keep, surgery)
            return Imitation(small, feed.element, copy, features, feed.first[VALIDATION])

        self._compile(small, self._twins(surgery), make_loop)
        loop = make_loop(plan.teacher)
        self._checkpoints.track(loop.variables())
        if state.cut is None:
            if not isinstance(loop, Imitation):
                self._measure_before(Loop(copy, feed.element))
            else:
                if loop.has_labels:
                    self._measure_before(
                        Imitation(copy, feed.element, copy, None, feed.first[VALIDATION])
                    )
                loop.evaluate(feed.validation)  # The cut itself is the one to beat.
            state.cut = {"shift": shift, "logits": []}
            self._checkpoints.save()
        return result, surgery, loop

    def _fade_and_cut(self) -> tuple[Result, Surgery, Loop]:
        plan, state, element = self._plan, self._state, self._feed.element
        copy, twins = plan.copying.model, plan.copying.twins
        gates = [each.variable for each in plan.analysis.graph.weights if each.role == "gate"]
        self._compile(copy, twins, lambda: Loop(copy, element))
        wide = None
        if state.cut is None:
            wide = Loop(copy, element, plan.ramp, plan.teacher)
            self._checkpoints.track(wide.variables())
            if not state.step:
                # New gates change the outputs, so then the given model is measured on another copy.
                self._measure_before(
                    model_copies.plain_loop(plan.given, element) if gates else wide
                )
            self._run.train(wide, until=plan.steps_before_cut)
            wide.average_replicas()
            if state.step < plan.steps_before_cut:
                self._stop_short()
        else:
            # The cut is repeated for its layers, some of whose configs take over a gate's scale.
            for gate, logits in zip(gates, state.cut["logits"], strict=True):
                gate.assign(np.float32(logits))

        inputs = plan.batch and plan.batch[0]
        result, surgery = cut(plan.analysis, plan.ramp.keep, plan.limits, inputs=inputs)
        optimizer_state.carry_optimizer(copy, surgery)
        loop = Loop(result.model, element, teacher=plan.teacher)
        for old, new in zip(wide.optimizers if wide else (), loop.optimizers, strict=False):
            if old is not copy.optimizer:
                optimizer_state.carry_state(copy, surgery, old, new)
        self._checkpoints.track(loop.variables())
        if state.cut is None:
            logits = [each.numpy().tolist() for each in gates]
            state.cut = {"shift": result.output_shift, "logits": logits}
            self._checkpoints.save()
        return result, surgery, loop

    def _stop_short(self) -> None:
        plan, step = self._plan, self._state.step
        plan.ramp.jump(step)
        warnings.warn(
            f"A callback stopped the run after {step} steps, and the cut was due after "
            f"{plan.steps_before_cut}. The model has been cut to its budget at once, and has not "
            "recovered from that. Train it further, or ask for fewer epochs.",
            stacklevel=6,
        )

    def _twins(self, surgery: Surgery) -> optimizer_state.Twins:
        """Pairs the given model's weights with those of the smaller one."""
        finals = {id(middle): final for middle, final in surgery.twins}
        return [
            (old, finals[id(new)]) for old, new in self._plan.copying.twins if id(new) in finals
        ]

    def _compile(
        self, model: Any, twins: optimizer_state.Twins, make_loop: Callable[[], Loop]
    ) -> None:
        """Gives a copy the run's optimizer, whose rate a new run may first have to probe for."""
        plan, state = self._plan, self._state
        if plan.needs_probe and not self._checkpoints.is_resuming:
            trial = learning_rate.adam(plan.model, 0.0, None, inherits=False)
            optimizer_state.compile_afresh(model, plan.model, twins, trial)
            batches = self._feed.training.preview()
            judged = self._feed.validation if plan.imitates else batches
            rate = learning_rate.probe(
                make_loop(), batches, judged, plan.losses.scale if plan.losses else 0.0
            )
            state.choices["rate"] = rate
            if rate is not None:
                self._progress.say(f"A probe chose the learning rate {rate:.2g}.")
        optimizer_state.compile_afresh(model, plan.model, twins, plan.optimizer(state.choices))

    def _measure_before(self, loop: Loop) -> None:
        if self._feed.validation is not None:
            self._state.metrics_before = loop.evaluate(self._feed.validation)

    def _refresh(self, loop: Loop) -> None:
        training = self._feed.training
        # Python's batches may be used up, or count what is read as an epoch.
        is_endless = training.sample is None
        batches = self._run.batches if is_endless else distributed(self._strategy, training.sample)
        batch_norm_refresh.refresh(
            loop, batches, min(_STATISTICS_BATCHES, training.steps_per_epoch)
        )
