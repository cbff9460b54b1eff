"""Times one model, its cuts and its ops on the chosen runtime, and remembers the times."""

import contextlib
import dataclasses
import functools
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from morphtools._util.progress_bar import ProgressBar
from morphtools.errors import MorphtoolsError, look_up
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FlatGraph
from morphtools.keras_compat.protocols import Model
from morphtools.options import Options
from morphtools.runtimes import probes, program, stopwatch, table
from morphtools.runtimes.litert import LiteRt
from morphtools.runtimes.program import Program, Runtime, Unsupported
from morphtools.runtimes.stopwatch import Call, Reading
from morphtools.runtimes.tf_function import TfFunction

RUNTIMES: dict[str, Callable[[Options], Runtime]] = {"litert": LiteRt, "tensorflow": TfFunction}

# Makes the programs of one op at several widths, which are timed together.
Maker = Callable[[], Sequence[Program]]

_PROGRAMS_AT_ONCE = 24
_SECONDS_BETWEEN_LINES = 10


@dataclasses.dataclass(frozen=True)
class TimedRun:
    """What a run that can be resumed hands to its bench.

    Attributes:
        original: The model to compare with. The one that is analysed may have had gates put in.
        timings: Every timing that the run has used. It grows, and goes into the checkpoints.
    """

    original: Model
    timings: dict[str, list[float]]


class Bench:
    """Measures on the runtime of `options`.

    Times of ops go to the machine's cache. Those of whole models are taken anew for each bench,
    unless it goes on with a run that has recorded them.

    Args:
        key: What tells this model from others, whatever its weights.

    Attributes:
        runtime: None where only whole models can be timed, as by a user's function.
    """

    def __init__(
        self, graph: FlatGraph, options: Options, key: str, run: TimedRun | None = None
    ) -> None:
        self._graph, self._options = graph, options
        self.say = ProgressBar(options.verbose).say
        self._own_times: list[float] = []
        self.runtime: Runtime | None = None
        self.description: str
        self._clock: stopwatch.Clock | None = None
        self._files = options.runtime if isinstance(options.runtime, program.Files) else None
        if self._files is not None:
            self.description, self._clock, self.runtime = self._files.describe()
        elif callable(options.runtime):
            self.description = f"the runtime {getattr(options.runtime, '__name__', 'given')}"
        else:
            self.runtime = look_up("runtime", options.runtime, RUNTIMES)(options)
            self.description, self._clock = self.runtime.description, self.runtime.clock
        self._cache = table.Table(None)
        if self.runtime is not None:
            self._cache = table.cached(self.description, self.runtime.versions)
            if options.inference_batch > 1:
                self.description += f", batch {options.inference_batch}"
        self._key = key
        self._model = run.original if run else getattr(graph, "model", None)
        self._record = run.timings if run else {}

    @property
    def times_files(self) -> bool:
        """Whether whole models are timed as the files that ship."""
        return self._files is not None

    def whole(self) -> Reading:
        """Returns the model's seconds."""

        def measure() -> Reading:
            self.say(f"Timing {self._graph.name!r} on {self.description}.")
            if self._clock is not None:
                return stopwatch.seconds(self._original, self._clock)
            self._own_times.append(self._ask(self._model))
            return Reading(self._own_times[0], 0)

        return self._recorded([], measure)

    def share(self, counts: Sequence[int | str], build: Callable[[], Model]) -> Reading:
        """Returns the time of the cut to these counts, as a share of the model's."""

        def measure() -> Reading:
            if self._clock is not None:
                return stopwatch.ratio(self._prepared(build()), self._original, self._clock)
            taken = self._ask(build())
            # The original runs once before the first cut, and once after it.
            while len(self._own_times) < 2:
                self._own_times.append(self._ask(self._model))
            first, second = self._own_times
            share = 2 * taken / (first + second)
            return Reading(share, share * abs(first - second) / (first + second))

        return self._recorded(list(counts), measure)

    def hint(self) -> list[float]:
        """Returns what `leave_hint` was last given for this model on this machine, if anything."""
        name = table.digest([self.description, self._key, "hint"])
        return self._record.setdefault(name, self._cache.entries.get(name, []))

    def leave_hint(self, numbers: list[float]) -> None:
        """Keeps some numbers for the next bench of this model."""
        self._cache.add({table.digest([self.description, self._key, "hint"]): numbers})

    def ops(self, makers: Mapping[str, Maker], what: str) -> dict[str, list[float]]:
        """Returns the seconds of each maker's programs, and leaves out those that do not run."""
        names = {key: table.digest([self.description, key]) for key in makers}
        # A record that has been begun stays as it is, whatever the cache has learned since.
        known = self._cache.entries | self._record
        missing = [key for key in makers if names[key] not in known]
        waiting: dict[str, list[Call]] = {}
        next_line = 0.0
        for done, key in enumerate(missing):
            if time.monotonic() >= next_line:
                self.say(f"Timing {what}: {done} of {len(missing)} done.")
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            waiting[names[key]] = self._calls(makers[key])
            if key == missing[-1] or sum(map(len, waiting.values())) >= _PROGRAMS_AT_ONCE:
                known |= self._time_together(waiting)
                waiting = {}
        self._record |= {name: known[name] for name in names.values()}
        return {key: known[name] for key, name in names.items() if any(known[name])}

    def _calls(self, maker: Maker) -> list[Call]:
        assert self.runtime is not None
        try:
            return [self.runtime.prepare(each) for each in maker()]
        except (Unsupported, ValueError, TypeError, tf.errors.OpError):
            return []  # The whole model runs, so this op only does not run apart from it.

    def _time_together(self, waiting: Mapping[str, list[Call]]) -> dict[str, list[float]]:
        """Times ops beside a fixed reference op, which cancels the machine's changing load."""
        assert self.runtime is not None
        calls = [*self._yardsticks, *(call for each in waiting.values() for call in each)]
        empty, yardstick, *times = stopwatch.side_by_side(calls, self.runtime.clock).tolist()
        usual = self._cache.entries.get("yardstick", [yardstick])[0] or yardstick
        # Inside a model, an op does not pay for a call from Python.
        scaled = iter(max(each - empty, each / 20) * usual / yardstick for each in times)
        found = {name: [next(scaled) for _ in each] or [0.0] for name, each in waiting.items()}
        timed = {name: found[name] for name, each in waiting.items() if each}
        self._cache.add(timed | {"yardstick": [usual]})
        return found

    @functools.cached_property
    def _yardsticks(self) -> list[Call]:
        assert self.runtime is not None
        return [self.runtime.prepare(each) for each in (probes.empty(), probes.yardstick())]

    @functools.cached_property
    def _original(self) -> Call:
        return self._prepared(None if self._files else self._model)

    def _prepared(self, model: Model | None) -> Call:
        if self._files is not None:
            return self._files.prepare_model(model)
        assert self.runtime is not None
        way_out = (
            "Replace what it cannot take, choose another runtime, or pass as runtime a function "
            "of your own from a model to its seconds."
        )
        with program.explained(self._graph, self.description, contextlib.nullcontext(), way_out):
            batch = self._options.inference_batch
            return self.runtime.prepare(program.of_model(self._graph, batch, model))

    def _ask(self, model: Model | None) -> float:
        if not isinstance(self._graph, KerasGraph):
            raise MorphtoolsError(
                f"A function as runtime is given Keras models, and {self._graph.name!r} is none. "
                'Choose runtime="litert" or "tensorflow".'
            )
        assert callable(self._options.runtime)
        taken = self._options.runtime(model)
        is_number = isinstance(taken, numbers.Real) and not isinstance(taken, bool)
        if not is_number or not 0 < float(taken) < math.inf:
            raise MorphtoolsError(
                f"runtime must return a model's seconds, as a number above 0, found {taken!r}."
            )
        return float(taken)

    def _recorded(self, counts: list[int | str], measure: Callable[[], Reading]) -> Reading:
        name = table.digest([self.description, self._key, counts])
        if name not in self._record:
            self._record[name] = list(measure())
        return Reading(*self._record[name])
