"""Times one model, its cuts and its ops on the chosen runtime, and remembers the times."""

import functools
import math
import numbers
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from morphtools.errors import MorphtoolsError, abridge, look_up, sentence
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import FlatGraph, all_nodes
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


class Bench:
    """Measures on the runtime of `options`.

    Times of ops go to the machine's cache. Those of whole models are taken anew for each bench,
    unless it goes on with a run that has recorded them.

    Args:
        key: What tells this model from others, whatever its weights.

    Attributes:
        runtime: None for a user's function, which can time only whole models.
    """

    def __init__(self, graph: FlatGraph, options: Options, key: str) -> None:
        self._graph, self._options = graph, options
        self._own_times: list[float] = []
        self.runtime: Runtime | None = None
        if callable(options.runtime):
            self.description = f"the runtime {getattr(options.runtime, '__name__', 'given')}"
            self._cache = table.Table(None)
        else:
            self.runtime = look_up("runtime", options.runtime, RUNTIMES)(options)
            self.description = self.runtime.description
            self._cache = table.cached(self.description, self.runtime.versions)
            if options.inference_batch > 1:
                self.description += f", batch {options.inference_batch}"
        self._key = key
        run = options.timed_run
        self._model = run.original if run else getattr(graph, "model", None)
        self._record = run.timings if run else {}

    def say(self, text: str) -> None:
        """Shows a line of progress."""
        if self._options.verbose:
            print(text, file=sys.stderr, flush=True)

    def whole(self) -> Reading:
        """Returns the model's seconds."""

        def measure() -> Reading:
            self.say(f"Timing {self._graph.name!r} on {self.description}.")
            if self.runtime is not None:
                return stopwatch.seconds(self._original, self.runtime.clock)
            self._own_times.append(self._ask(self._model))
            return Reading(self._own_times[0], 0)

        return self._recorded([], measure)

    def share(self, counts: Sequence[int], build: Callable[[], Model]) -> Reading:
        """Returns the time of the cut to these counts, as a share of the model's."""

        def measure() -> Reading:
            if self.runtime is not None:
                call = self._prepared(build())
                return stopwatch.ratio(call, self._original, self.runtime.clock)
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
        """Times ops beside a yardstick, so that they compare with those of a quieter day."""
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
        return self._prepared(self._model)

    def _prepared(self, model: Model | None) -> Call:
        assert self.runtime is not None
        graph = self._graph
        try:
            return self.runtime.prepare(
                program.of_model(graph, self._options.inference_batch, model)
            )
        except Unsupported as error:
            layers = {node.op.type: node.layer for node in reversed([*all_nodes(graph.nodes)])}
            ops = [f"{op} in {layers[op]!r}" if op in layers else op for op in error.ops]
            raise MorphtoolsError(
                f"Model {graph.name!r} does not run on {self.description}"
                f"{f', because of {abridge(ops)}' if ops else ''}: {sentence(error)} Replace what "
                "it cannot take, choose another runtime, or pass as runtime a function of your own "
                "from a model to its seconds."
            ) from error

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

    def _recorded(self, counts: list[int], measure: Callable[[], Reading]) -> Reading:
        name = table.digest([self.description, self._key, counts])
        if name not in self._record:
            self._record[name] = list(measure())
        return Reading(*self._record[name])
