"""Runs a trace in stages, each of which starts at some of its products.

What a stage leaves is kept for all examples, so that a refit from front to back runs each op only
a few times, however deep the model is.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from morphtools.graph.runner import Runner

# The values of the tensors that later stages need, by the id of each tensor.
State = dict[int, tf.Tensor]
_CONSTANT = -1


def levels(runner: Runner, marks: Mapping[tf.Operation, int | None]) -> dict[tf.Operation, int]:
    """Returns the stage of each op: 0 near the inputs, and -1 if it does not depend on them.

    Args:
        marks: The ops that start a stage, each with its number, or None for the earliest possible.
    """
    found = {tensor.op: 0 for tensor in runner.inputs}
    for op in runner.graph.get_operations():
        if op not in found:
            level = max((found.get(each, _CONSTANT) for each in _needs(op)), default=_CONSTANT)
            found[op] = (marks[op] or max(level, 0) + 1) if op in marks else level
    return found


def _needs(op: tf.Operation) -> Iterable[tf.Operation]:
    return (*(tensor.op for tensor in op.inputs), *op.control_inputs)


class Stages:
    """The functions that run one trace.

    Args:
        marks: As for `levels`.
        wanted: For each stage after the first, the tensors to look at. None is of a later stage.
    """

    def __init__(
        self,
        runner: Runner,
        marks: Mapping[tf.Operation, int | None],
        wanted: Mapping[int, Sequence[tf.Tensor]],
    ) -> None:
        self._runner, self._level_of, self._wanted = runner, levels(runner, marks), wanted
        self._needed: dict[int, list[tf.Tensor]] = collections.defaultdict(list)
        for stage in range(max(wanted, default=0), 0, -1):
            later = [*wanted.get(stage, ()), *self._needed[stage + 1]]
            self._needed[stage] = self._sources(later, stage)
        self._needed[0] = runner.inputs
        self._functions: dict[tuple[int, bool, bool], Callable[..., Any]] = {}

    def start(self, inputs: Sequence[tf.Tensor]) -> State:
        """Runs a batch up to the first marked products."""
        state = dict(zip(map(id, self._runner.inputs), inputs, strict=True))
        self.run(0, state, looks=False, advances=True)
        return state

    def run(self, stage: int, state: State, looks: bool, advances: bool) -> State:
        """Returns a stage's wanted tensors if it `looks`, and moves `state` on if it `advances`."""
        looked = self._wanted.get(stage, ()) if looks else ()
        following = self._needed[stage + 1] if advances else ()
        fresh = {id(each): each for each in (*looked, *following) if id(each) not in state}
        feeds, key = self._needed[stage], (stage, looks, advances)
        known = dict(state)
        if fresh:
            if key not in self._functions:
                self._functions[key] = self._runner.function(list(fresh.values()), feeds)
            values = self._functions[key](*(state[id(each)] for each in feeds))
            known.update(zip(fresh, values, strict=True))
        if advances:
            state.clear()
            state.update((id(each), known[id(each)]) for each in following)
        return {id(each): known[id(each)] for each in looked}

    def _sources(self, tensors: Sequence[tf.Tensor], stage: int) -> list[tf.Tensor]:
        """Returns the tensors of earlier stages that these are computed from."""
        found: dict[int, tf.Tensor] = {}
        seen: set[tf.Operation] = set()
        pending: list[Any] = list(tensors)
        while pending:
            each = pending.pop()
            op = each if isinstance(each, tf.Operation) else each.op
            # A function cannot be fed two outputs of one op, so such an op is run again.
            can_be_fed = each is not op and sum(bool(t.consumers()) for t in op.outputs) < 2
            if can_be_fed and _CONSTANT < self._level_of[op] < stage:
                found[id(each)] = each
            elif op not in seen and self._level_of[op] > _CONSTANT:
                seen.add(op)
                pending += [*op.inputs, *op.control_inputs]
        return list(found.values())
