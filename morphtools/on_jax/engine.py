"""`shrink`'s engine: the steps run on the user's devices, and the child chooses and cuts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax

from morphtools.cutting.cut import Choice, Cut
from morphtools.data.datasets import unpacked
from morphtools.data.feed import Feed
from morphtools.data.fitting import Fitting
from morphtools.errors import MorphtoolsError
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Nest
from morphtools.on_jax import counterparts, engine_tasks, guidance, loops, results, streams, tasks
from morphtools.on_jax.engine_tasks import Begun
from morphtools.on_jax.results import JaxResult, Kept
from morphtools.on_jax.twin import Twin
from morphtools.report.result import Result
from morphtools.shrinking import model_copies
from morphtools.shrinking.engine import Engine, Kinds
from morphtools.shrinking.settings import Settings
from morphtools.shrinking.state import Timings
from morphtools.teaching.imitation import Lesson

# What a study reads of a feed, besides its methods.
_OF_THE_FEED = ("element", "batch", "first", "replicas", "steps_per_epoch")
# What training settles of a result.
_TRAINED = (
    "output_shift",
    "held_out",
    "metrics_before",
    "metrics_after",
    "history",
    "evaluated_on",
)


class RemoteRamp:
    """A `Ramp` whose rounds are run by the child. All that a step needs of it is here.

    Attributes:
        strength: The variable, if the regularizer is used. So is `term` then.
    """

    def __init__(self, kept: Kept, copy: Model, begun: Begun, in_step: Sequence[Any]) -> None:
        self.kept, self._copy, self.term = kept, copy, begun.term
        self.fader, self.meter, self.strength = in_step
        self._standing, self._due = begun.standing, 0.0
        self.timings: Timings = dict(begun.standing.timings)

    def ask(self, task: Callable[..., Any], *args: object, with_weights: bool = False) -> Any:
        """Has the child do a task on its engine, and takes over where that leaves the ramp."""
        steered = engine_tasks.steered(self.fader, self.meter, self.strength)
        values = [each.numpy() for each in steered]
        model = self._copy if with_weights else None
        found, self._standing = self.kept.call(model, task, values, *args)
        for variable, value in zip(steered, self._standing.values, strict=True):
            variable.assign(value)
        self.timings.update(self._standing.timings)
        return found

    def schedule(self, step: int) -> float:
        if step >= self._due:
            self._due = step + self.ask(engine_tasks.call, "ramp.schedule", step, with_weights=True)
        return self._due - step

    def jump(self, step: int) -> None:
        self.ask(engine_tasks.call, "ramp.jump", step, with_weights=True)

    def set_state(self, state: dict[str, Any]) -> None:
        self.ask(engine_tasks.call, "ramp.set_state", state)

    def state(self) -> dict[str, Any]:
        # Without asking, since the signal that a run saves itself for may have ended the child.
        return self._standing.state

    def logs(self) -> dict[str, float]:
        return self._standing.logs

    def targets(self) -> dict[str, float]:
        return self._standing.targets

    def status(self) -> str:
        return self._standing.status


@dataclasses.dataclass(frozen=True)
class JaxEngine(Engine):
    """The study is in the child, which reads the feed through `lent`."""

    ramp: RemoteRamp
    lent: streams.Lent

    KINDS = Kinds(loops.JaxLoop, guidance.JaxGuidance, loops.JaxImitation)

    @staticmethod
    def check(model: Model) -> None:
        Twin(model)
        if jax.process_count() > 1:
            raise MorphtoolsError(
                "Under the JAX backend shrink runs on the devices of one host. On several, train "
                "with an attached morphtools.Regularizer, and then call morphtools.prune."
            )

    @staticmethod
    def must_imitate(model: Model, element: Nest) -> bool:
        if libraries.is_compiled(model) and loops.has_own_step(model):
            return False  # It gets its batches as it would from `fit`.
        x, y, _ = unpacked(element)
        return y is None and model_copies.must_imitate(model, (loops.on_devices(x),))

    @classmethod
    def of(
        cls,
        model: Model,
        feed: Feed,
        settings: Settings,
        imitates: bool,
        timings: Timings,
        verbose: bool,
    ) -> "JaxEngine":
        twin, kept = Twin(model, settings.options.get("input_shape")), Kept()
        lent, has_step = streams.Lent(feed, _OF_THE_FEED), loops.has_own_step(model)
        settings = dataclasses.replace(settings, optimizer=None, fitting=Fitting())
        arguments = lent, settings, imitates, has_step and not imitates, timings, verbose
        begun: Begun = twin.call(engine_tasks.begin, kept.key, *arguments)
        copying = results.applied(begun.copy, model)
        models = [copying.model]
        if libraries.is_compiled(model):
            model_copies.compile_to_evaluate(copying, model)
        if begun.teaches:
            models.append(model_copies.to_evaluate(model))
            libraries.of(model).build_training_state(models[1], feed.batch)
        *in_step, teacher = counterparts.unpacked(begun.in_step, models)
        ramp = RemoteRamp(kept, copying.model, begun, in_step)
        return cls(feed, copying, ramp, teacher, ramp.timings, begun.findings, lent)

    def identity(self) -> dict[str, Any]:
        return self.ramp.ask(engine_tasks.call, "identity")

    def gate_logits(self) -> list[list[float]]:
        return self.ramp.ask(engine_tasks.call, "gate_logits")

    def first_cut(self, verbose: bool) -> Cut:
        return self._cut("first_cut", verbose)

    def cut_as_prune(self) -> Cut:
        return self._cut("cut_as_prune")

    def repeated_cut(self, splits: Sequence[Any]) -> Cut:
        return self._cut("repeated_cut", splits)

    def faded_cut(self, logits: Sequence[Sequence[float]] | None) -> Cut:
        return self._cut("faded_cut", logits, with_weights=True)

    def lesson(self, done: Cut) -> Lesson:
        return self._with_cut("lesson", done)

    def note(self, done: Cut) -> None:
        self._with_cut("note", done)

    def splits(self, done: Cut) -> Sequence[Any]:
        return self._with_cut("splits", done)

    def appraised(self, result: Result, has_chosen: bool) -> Result:
        kept, changes = _kept(result), {name: getattr(result, name) for name in _TRAINED}
        found = kept.call(
            result.model, engine_tasks.appraised, self.ramp.kept.key, changes, has_chosen
        )
        return JaxResult.of(result.model, found, kept)

    def write_report(self, folder: str, result: Result) -> None:
        _kept(result).call(None, engine_tasks.write_report, self.ramp.kept.key, folder)

    def _cut(self, *how: Any, with_weights: bool = False) -> Cut:
        kept = Kept()
        found: tuple[tasks.Made, tasks.Summary]
        found = self.ramp.ask(engine_tasks.cut, kept.key, *how, with_weights=with_weights)
        done = results.applied(found[0], self.copying.model)
        # The choice stays with the analysis.
        return Cut(cast(Choice, None), done, JaxResult.of(done.model, found[1], kept))

    def _with_cut(self, name: str, done: Cut) -> Any:
        found = self.ramp.ask(engine_tasks.with_cut, _kept(done.result).key, name)
        return counterparts.unpacked(found, [self.copying.model, done.surgery.model])


def _kept(result: Result) -> Kept:
    return cast(JaxResult, result).kept
