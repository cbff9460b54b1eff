"""Runs a trace eagerly, op by op, in stages that can stop and go on.

A `tf.function` for each stage would copy and optimize the graph each time, which is quadratic in
a model's depth.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import tensorflow as tf

from morphtools._util import devices, tf_internals
from morphtools.graph.flat import FlatGraph

# The values of some tensors of the trace, by the id of each.
State = dict[int, tf.Tensor]
Kernel = Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]


class _Step(NamedTuple):
    op: tf.Operation
    inputs: list[int]
    outputs: list[int]


class Interpreter:
    """Runs the graph that a model was traced into. Ops may be added to it between calls.

    What depends on the weights alone is worked out once. Call `forget` when they have changed.
    """

    def __init__(self, graph: FlatGraph) -> None:
        self.inputs = [value.tensor for value in graph.ends[0]]
        self.graph = self.inputs[0].graph
        self._kernels: dict[tf.Operation, Kernel] = {}
        self._captured: State = {}
        self._constants: State = {}

    def start(self, inputs: Sequence[tf.Tensor]) -> State:
        """Returns the state before the first stage."""
        return dict(zip(map(id, self.inputs), inputs, strict=True))

    def function(self, fetches: Sequence[tf.Tensor]) -> Callable[[Sequence[tf.Tensor]], list]:
        """Returns a function from the model's inputs to some tensors."""
        run = self.stages([fetches])[0].bind()
        return lambda inputs: run(self.start(inputs))

    def stages(
        self, fetches: Sequence[Sequence[tf.Tensor]], given: Iterable[tf.Tensor] | None = None
    ) -> list["Stage"]:
        """Returns a stage for each list of tensors. An op runs once, in the first that needs it.

        Args:
            given: What the caller puts into the state, by default the model's inputs.
        """
        self._captured = {id(inner): outer for outer, inner in self.graph.captures}
        varying = set(map(id, self.inputs if given is None else given))
        done: set[tf.Operation] = set()
        parts = [self._schedule(each, varying, done) for each in fetches]
        last_uses: dict[int, tuple[int, int]] = {}
        for stage, (steps, _) in enumerate(parts):
            for at, step in enumerate(steps):
                last_uses.update(dict.fromkeys((*step.inputs, *step.outputs), (stage, at)))
            last_uses.update(dict.fromkeys(map(id, fetches[stage]), (stage, len(steps))))
        dead: list[dict[int, list[int]]] = [collections.defaultdict(list) for _ in parts]
        for key in varying & last_uses.keys():
            dead[last_uses[key][0]][last_uses[key][1]].append(key)
        return [
            Stage(self, *part, list(map(id, wanted)), frees)
            for part, wanted, frees in zip(parts, fetches, dead, strict=True)
        ]

    @devices.memory_errors()
    def constants(self, steps: Sequence[_Step], replaced: State) -> Mapping[int, tf.Tensor]:
        """Runs the ops that do not depend on the inputs, with some of their outputs replaced."""
        changed = dict(replaced)
        known = collections.ChainMap(changed, self._constants, self._captured)
        for op, inputs, outputs in steps:
            is_changed = not changed.keys().isdisjoint(inputs)
            if is_changed or not outputs or outputs[0] not in known:
                values = zip(outputs, self.execute(op, [known[key] for key in inputs]), strict=True)
                (changed if is_changed else self._constants).update(values)
        return known

    def forget(self) -> None:
        """Lets go of what was worked out from the weights."""
        self._constants = {}

    def execute(self, op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Runs one op. XLA has kernels that a CPU otherwise lacks, as for channels first."""
        if op not in self._kernels:
            self._kernels[op] = tf_internals.eager_kernel(op)
        try:
            return self._kernels[op](inputs)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            compiled = tf_internals.function_kernel(op, jit_compile=True)
            try:
                found = compiled(inputs)
            except (tf.errors.OpError, ValueError):
                raise error from None
            self._kernels[op] = compiled
            return found

    def _schedule(
        self, fetches: Sequence[tf.Tensor], varying: set[int], done: set[tf.Operation]
    ) -> tuple[list[_Step], list[_Step]]:
        """Returns the steps for each batch, and the constant ones. Adds the former to the sets."""
        steps, constants, seen = list[_Step](), list[_Step](), set[tf.Operation]()
        pending = [(op, False) for op in self._makers(fetches[::-1], varying)]
        while pending:
            op, is_ready = pending.pop()
            if is_ready:
                step = _Step(op, list(map(id, op.inputs)), list(map(id, op.outputs)))
                if varying.isdisjoint(step.inputs) and done.isdisjoint(op.control_inputs):
                    constants.append(step)
                else:
                    steps.append(step)
                    varying.update(step.outputs)
                    done.add(op)
            elif op not in seen and op not in done:
                seen.add(op)
                needs = [*op.control_inputs, *self._makers(op.inputs, varying)]
                pending += [(op, True), *((each, False) for each in reversed(needs))]
        return steps, constants

    def _makers(self, tensors: Iterable[tf.Tensor], varying: Set[int]) -> list[tf.Operation]:
        return [t.op for t in tensors if id(t) not in varying and id(t) not in self._captured]


class Stage:
    """Some ops of a trace.

    Attributes:
        constants: The ids of the tensors that `bind` works out.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        steps: Sequence[_Step],
        constants: Sequence[_Step],
        fetches: Sequence[int],
        frees: Mapping[int, Sequence[int]],
    ) -> None:
        self._interpreter, self._steps, self._constants = interpreter, steps, constants
        self._fetches, self._frees = fetches, frees
        self.constants = {key for step in constants for key in step.outputs}

    def bind(self, replaced: State | None = None) -> Callable[[State], list[tf.Tensor]]:
        """Works the constants out, and returns the function that runs the stage.

        That returns the fetches, and leaves in its argument only what later stages need.
        """
        known = self._interpreter.constants(self._constants, replaced or {})
        used = {key for step in self._steps for key in step.inputs}.union(self._fetches)
        fixed, execute = (
            {key: known[key] for key in used if key in known},
            self._interpreter.execute,
        )

        @devices.memory_errors()
        def run(state: State) -> list[tf.Tensor]:
            for at, (op, inputs, outputs) in enumerate(self._steps):
                values = [fixed[key] if key in fixed else state[key] for key in inputs]
                state.update(zip(outputs, execute(op, values), strict=True))
                for key in self._frees.get(at, ()):
                    del state[key]
            found = [fixed[key] if key in fixed else state[key] for key in self._fetches]
            for key in self._frees.get(len(self._steps), ()):
                del state[key]
            return found

        return run
