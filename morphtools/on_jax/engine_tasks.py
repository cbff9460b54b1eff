"""The child's part of `shrink`: TensorFlow's engine, whose copy follows the parent's training."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from morphtools.data.feed import Feed
from morphtools.keras_compat.protocols import Model
from morphtools.on_jax import counterparts, program, tasks
from morphtools.on_jax.server import KEPT
from morphtools.on_jax.tasks import Home, Made, Summary
from morphtools.shrinking import study
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.state import Timings
from morphtools.shrinking.step_trials import OwnStep
from morphtools.shrinking.tf_engine import TfEngine
from morphtools.surgery import obstacles
from morphtools.trainer.own_step import Rehearsal


class Standing(NamedTuple):
    """All of a ramp that the parent shows or saves. `values` are those of `steered`."""

    logs: dict[str, float]
    targets: dict[str, float]
    status: str
    state: dict[str, Any]
    timings: Timings
    values: list[np.ndarray]


class Begun(NamedTuple):
    """What the parent needs for its steps.

    Attributes:
        in_step: The fader, the meter, the strength's variable and the teacher, for `counterparts`.
    """

    copy: Made
    findings: study.Findings
    teaches: bool
    in_step: bytes
    term: program.Program | None
    standing: Standing


def steered(fader: Any, meter: Any, strength: Any) -> list[Any]:
    """Returns the variables that both a step and a round work with."""
    return [each for each in (fader.steps_left, meter and meter.mean, strength) if each is not None]


def begin(
    home: Home,
    key: int,
    feed: Feed,
    settings: Settings,
    imitates: bool,
    has_step: bool,
    timings: Timings,
    verbose: bool,
) -> Begun:
    """Studies the twin, and keeps its engine under `key`."""
    obstacles.check(model := home.model)
    own = _step_of_jax(model) if has_step else None
    found = study.carry_out(model, feed, settings, imitates, own, timings, verbose)
    copy, strength, teacher = found.copying.model, found.ramp.strength, found.teacher
    KEPT[key] = Home(copy, engine := TfEngine.on(found))
    models = [copy, teacher.model] if teacher else [copy]
    return Begun(
        Made([found.copying.plan], copy.get_weights()),
        engine.findings,
        teacher is not None,
        counterparts.packed((*_in_step(engine), teacher), models),
        program.record(strength.term, copy.weights) if strength else None,
        _standing(engine),
    )


def call(home: Home, values: Sequence[np.ndarray], name: str, *args: Any) -> tuple[Any, Standing]:
    """Calls a method of the engine or of its ramp. `values` are those of `steered`."""
    engine = home.owner
    for variable, value in zip(steered(*_in_step(engine)), values, strict=True):
        variable.assign(value)
    found = operator.attrgetter(name)(engine)(*args)
    return found, _standing(engine)


def cut(home: Home, values: Sequence[np.ndarray], key: int, *how: Any) -> tuple[Any, Standing]:
    """Does that for a method that makes a cut, which is kept under `key`."""
    done, standing = call(home, values, *how)
    KEPT[key] = Home(small := done.result.model, done.result, done)
    return (Made([done.surgery.plan], small.get_weights()), tasks.summary(done.result)), standing


def with_cut(home: Home, values: Sequence[np.ndarray], key: int, name: str) -> tuple[Any, Standing]:
    """Does that for a method that takes the cut of this key."""
    done = KEPT[key].cut
    found, standing = call(home, values, name, done)
    return counterparts.packed(found, [home.model, done.surgery.model]), standing


def appraised(home: Home, key: int, changes: Mapping[str, Any], has_chosen: bool) -> Summary:
    """Has the engine of this key measure a cut that has been trained."""
    home.owner = KEPT[key].owner.appraised(dataclasses.replace(home.owner, **changes), has_chosen)
    home.cut = None  # It holds the analysis.
    return tasks.summary(home.owner)


def write_report(home: Home, key: int, folder: str) -> None:
    """Has the engine of this key write the report of a result."""
    KEPT[key].owner.write_report(folder, home.owner)


def _step_of_jax(model: Model) -> OwnStep:
    """It cannot run here. The parent checks that it gives all gradients to the optimizer."""
    trained = {place for place, each in enumerate(model.weights) if each.trainable}
    return OwnStep(model, Rehearsal(optimizers=[model.optimizer], trained=trained))


def _in_step(engine: TfEngine) -> tuple[Any, Any, Any]:
    ramp = engine.study.ramp
    return ramp.fader, ramp.meter, ramp.strength and ramp.strength.variable


def _standing(engine: TfEngine) -> Standing:
    ramp, values = engine.ramp, [each.numpy() for each in steered(*_in_step(engine))]
    return Standing(
        ramp.logs(), ramp.targets(), ramp.status(), ramp.state(), engine.timings, values
    )
