"""Refits the kernels of a cut model from front to back, toward the given model's values.

Each kernel reads what the refitted layers before it give, and is fitted to the value after its
batch norm and residual sum. So it also makes up for damage that was done earlier.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools.calibration import stages
from morphtools.calibration.data_ranking import MOST_INPUTS
from morphtools.calibration.examples import Batch, Examples
from morphtools.calibration.linear_maps import LinearMap
from morphtools.calibration.regression import Regression, Rows
from morphtools.calibration.traced import Traced
from morphtools.frontend.keras_adapter import KerasGraph
from morphtools.graph.flat import Node, all_nodes
from morphtools.keras_compat import libraries
from morphtools.surgery.offsets import Offset
from morphtools.surgery.surgery import Surgery
from morphtools.surgery.weight_slices import take

# The examples are taken in parts, whose values between two stages fit in this.
_STATE_BYTES = 3 * 2**29


@dataclasses.dataclass(eq=False)
class _Kernel:
    """One kernel of the cut model.

    Attributes:
        columns: For each of its output channels, that of the given model's kernel.
        start: The values of its variable and of its offsets', before the refit.
    """

    use: LinearMap
    offsets: Sequence[Offset]
    columns: np.ndarray

    def __post_init__(self) -> None:
        groups, inputs, outputs = self.use.shape
        self.is_too_wide = inputs > MOST_INPUTS
        shape = groups, 0 if self.is_too_wide else inputs, outputs
        self.regression = Regression(shape, bool(self.offsets))
        variables = self.use.variable, *(each.variable for each in self.offsets)
        self.start = [(variable, variable.numpy()) for variable in variables]

    def changes(self) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Yields each variable, with its value before the refit and what to add to that."""
        slope, intercept = self.regression.slope, self.regression.intercept
        steps = [np.zeros(()) if self.is_too_wide else self.use.kernel(slope)]
        steps += [each.sign * intercept.reshape(each.variable.shape) for each in self.offsets]
        for (variable, start), step in zip(self.start, steps, strict=True):
            yield variable, start, step.astype(start.dtype)


class _Site:
    """One use of a kernel in both models.

    Attributes:
        targets: What is read of the given model: the value to fit, and the product's shape.
        values: The same of the cut model, then what scales the product in that value, and what
            the product reads.
    """

    def __init__(
        self,
        kernel: _Kernel,
        uses: Sequence[LinearMap],
        chains: Sequence[list[Node]],
        is_rectified: bool,
    ) -> None:
        self.kernel, (self.old, self.new) = kernel, uses
        are_alike = len({tuple(node.type for node in chain) for chain in chains}) == 1
        is_longer = are_alike and len(chains[0]) > 1
        self._is_rectified = are_alike and is_rectified
        target, value = (
            chain[-1].op.outputs[0] if is_longer else use.output
            for use, chain in zip(uses, chains, strict=True)
        )
        with target.graph.as_default():
            self.targets = [target, tf.shape(self.old.output)]
        with value.graph.as_default():
            scale = tf.gradients(value, self.new.output)[0]
            self.values = [value, tf.shape(self.new.output), scale, self.new.data]

    def add(
        self, rows: np.ndarray, targets: stages.State, values: stages.State, is_held_out: bool
    ) -> None:
        """Gives the regression the errors of one batch, in the units of the product's output."""
        old, new = self.old, self.new
        target, old_shape = (np.asarray(targets[id(each)]) for each in self.targets)
        value, shape, scale, data = (np.asarray(values[id(each)]) for each in self.values)
        if not len(rows) or old.positions(tuple(old_shape)) != new.positions(tuple(shape)):
            return
        wanted = old.flat(target.reshape(old_shape))[rows][:, self.kernel.columns]
        found = new.flat(value.reshape(shape))[rows].astype(np.float32)
        scale = new.flat(scale)[rows[:1]].astype(np.float32)
        # A channel whose gamma is near zero cannot take up any error.
        inverse = scale / (scale**2 + 1e-4 * np.mean(scale**2) + np.finfo(np.float32).tiny)
        errors, bounds = np.subtract(wanted, found, dtype=np.float32) * inverse, None
        if self._is_rectified:
            # Where the target is not positive, any value from zero down is as good.
            downward = np.copysign(np.float32(np.inf), -scale)
            ends = [np.where(wanted > 0, errors, end) for end in (-found * inverse, downward)]
            bounds = new.grouped(np.minimum(*ends)), new.grouped(np.maximum(*ends))
        errors = new.grouped(errors)
        inputs = (
            errors[..., :0] if self.kernel.is_too_wide else new.inputs(data, tuple(shape), rows)
        )
        self.kernel.regression.add(
            Rows(np.asarray(inputs, np.float32), errors, bounds), is_held_out
        )


class Refit:
    """Refits one cut. `run` changes the cut model, and `finish` keeps or undoes that.

    Args:
        rows: For each use of a kernel in `old`, the rows to fit on in each batch.
    """

    def __init__(
        self, old: Traced, new: Traced, surgery: Surgery, rows: Mapping[LinearMap, Any]
    ) -> None:
        self._surgery, self._rows = surgery, rows
        twins = {id(libraries.unwrapped(a)): id(libraries.unwrapped(b)) for a, b in surgery.twins}
        damaged = _after_a_cut(old.graph, surgery)
        pairs = [
            (uses, others)
            for key, uses in old.maps.items()
            if len(others := new.maps.get(twins.get(key, 0), [])) == len(uses)
            if any(use.source in damaged for use in uses)
        ]
        old_marks = {use.output.op: None for uses, _ in pairs for use in uses}
        old_levels = stages.levels(old.runner, old_marks)
        twinned = [pair for uses, others in pairs for pair in zip(uses, others, strict=True)]
        new_marks = {b.output.op: old_levels[a.output.op] for a, b in twinned}
        new_levels = stages.levels(new.runner, new_marks)
        self._kernels: list[_Kernel] = []
        self._sites: dict[int, list[_Site]] = {stage: [] for stage in sorted(new_marks.values())}
        for uses, others in pairs:
            kernel = _Kernel(others[0], new.offsets(others), self._columns(uses[0], others[0]))
            self._kernels.append(kernel)
            for a, b in zip(uses, others, strict=True):
                chains = old.chain(a, old_levels), new.chain(b, new_levels)
                site = _Site(kernel, (a, b), chains, new.is_rectified(chains[1][-1]))
                self._sites[old_levels[a.output.op]].append(site)
        targets = {k: [t for site in v for t in site.targets] for k, v in self._sites.items()}
        values = {k: [t for site in v for t in site.values] for k, v in self._sites.items()}
        self._old = stages.Stages(old.runner, old_marks, targets)
        self._new = stages.Stages(new.runner, new_marks, values)

    def _columns(self, old: LinearMap, new: LinearMap) -> np.ndarray:
        groups, _, outputs = old.shape
        ids = np.arange(groups * outputs, dtype=np.int32).reshape(groups, 1, outputs)
        kept = take(old.kernel(np.broadcast_to(ids, old.shape)), self._surgery.kept(old.variable))
        return new.matrices(kept)[:, 0].ravel()

    def run(
        self, examples: Examples, batches: Sequence[Batch], step: Callable[[float], None]
    ) -> None:
        """Fits all kernels. `step` is told each share of the work that is done."""
        if not self._sites:
            return

        def start(batch: Batch) -> list[stages.State]:
            inputs = keras.tree.flatten(examples.tensors(batch))
            return [model.start(inputs) for model in (self._old, self._new)]

        pair, largest = start(batches[0]), 1
        for stage in self._sites:
            largest = max(largest, sum(_bytes(each) for state in pair for each in state.values()))
            self._old.run(stage, pair[0], looks=True, advances=True)
            self._new.run(stage, pair[1], looks=False, advances=True)
        held_out = sum(batch.is_held_out for batch in batches)
        # The penalties are chosen in the first part, which needs examples of both kinds.
        size = max(_STATE_BYTES // largest, 3 * held_out)
        for part in np.array_split(range(len(batches)), -(-len(batches) // size)):
            states = {index: start(batches[index]) for index in part}
            for stage, sites in self._sites.items():
                for index, (old, new) in states.items():
                    targets = self._old.run(stage, old, looks=True, advances=True)
                    values = self._new.run(stage, new, looks=True, advances=False)
                    for site in sites:
                        rows = self._rows[site.old][index]
                        site.add(rows, targets, values, batches[index].is_held_out)
                for kernel in dict.fromkeys(site.kernel for site in sites):
                    kernel.regression.solve()
                    for variable, before, change in kernel.changes():
                        variable.assign(before + change)
                for _, new in states.values():
                    self._new.run(stage, new, looks=False, advances=True)
                step(len(part) / len(batches) / len(self._sites))

    def finish(self, keeps: bool) -> None:
        """Undoes the refit, or records it for the optimizer's averages of the weights."""
        for kernel in self._kernels:
            for variable, before, change in kernel.changes():
                variable.assign(before)
                if keeps:
                    self._surgery.edit(variable, functools.partial(np.add, change))


def _after_a_cut(graph: KerasGraph, surgery: Surgery) -> set[Node]:
    """Returns the nodes that depend on a kernel or table that is cut."""
    found = set[Node]()
    for node in graph.nodes:
        weights = (each.weight or each.table for each in all_nodes([node]))
        is_cut = any(w and len(w.shape) > 1 and surgery.kept(w.variable) for w in weights)
        if is_cut or any(each.node in found for each in node.inputs):
            found.add(node)
    return found


def _bytes(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() * (tensor.dtype.size if tensor.dtype.is_numeric else 1)
