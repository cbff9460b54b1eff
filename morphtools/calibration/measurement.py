"""One pass over the examples, forward and back, that measures what the channels do."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from morphtools._util import gc_pause, tf_internals
from morphtools.calibration import traced as tracing
from morphtools.calibration.linear_maps import LinearMap, sampled
from morphtools.calibration.moments import Moments, product
from morphtools.calibration.traced import Levels, Traced
from morphtools.data.examples import Minibatch
from morphtools.errors import MorphtoolsError, abridge, cause_of
from morphtools.graph.flat import Node
from morphtools.graph.interpreter import State
from morphtools.outputs import distances, gradient_paths, traced
from morphtools.outputs.kinds import Kind

# A product with more rows than this is measured on a sample of them.
_ROWS_FOR_EACH_INPUT, _FEWEST_ROWS, _MOST_ROWS = 50, 4096, 20_000
# The gradient at a product is known well enough after so many examples and rows. It is then left
# out, unless it alone tells padding, which there is where fewer of the rows have one.
_GRADIENT_EXAMPLES, _GRADIENT_ROWS, _DENSE = 128, 2048, 0.95
# A convolution with more inputs than this is ranked as if its taps were uncorrelated.
_MOST_JOINT_INPUTS = 1024
# The refit's targets are kept for all cuts if they fit in this, and otherwise worked out for each.
_TARGET_BYTES = 2**31


@dataclasses.dataclass
class KernelMoments:
    """What is known of one kernel whose inputs may be cut.

    Attributes:
        inputs: Of the rows that it multiplies. Kernels that read the same rows share this.
        taps: Into how many rows each of those is split, one for each tap, or else 1.
        gradients: Of the loss's gradients at its outputs, in the `basis` if there is one.
        basis: For a kernel with far more outputs than inputs, the space that its rows span.
        rows: How many rows an example has, sampled or not.
    """

    inputs: Moments
    taps: int
    basis: tf.Tensor | None
    gradients: Moments = dataclasses.field(default_factory=Moments)
    rows: float = 0


class Watcher(Protocol):
    """Takes further statistics of one kernel, in the same pass."""

    def see(self, inputs: tf.Tensor, gradients: np.ndarray | None, rows: float) -> None:
        """Takes some rows as (1, row, column), which stand for so many `rows` of an example."""

    def see_lookups(self, gradients: tf.Tensor, examples: int) -> None:
        """Takes likewise the gradients at all that some examples look up in a tied table."""


class Sample(NamedTuple):
    """The rows of one product and batch that the outputs depend on, or some of them.

    Attributes:
        shape: That of the product's output.
    """

    rows: np.ndarray
    shape: tuple[int, ...]


@dataclasses.dataclass
class Measurement:
    """What the refit needs of the given model.

    Attributes:
        chains: For each use of a kernel that a cut can damage, the ops up to its target.
        samples: For each of those, one for each batch.
        targets: Likewise the values of its target in those rows, unless they are too many.
    """

    levels: Levels
    chains: Mapping[LinearMap, Sequence[Node]]
    samples: dict[LinearMap, list[Sample]]
    targets: dict[LinearMap, list[np.ndarray]]
    kinds: Sequence[Kind] = ()


class Measurer:
    """Measures a trace on batches of its size.

    Args:
        maps: The uses of each kernel that a cut can damage, by the id of its variable.
        ranked: The ids of those whose moments are wanted.
        others: Variables for whose entries the harm of zeroing them is wanted.
        watchers: By the ids of some of `maps`.
        lookups: For those of them that are tables too, the ops that look rows up.

    Attributes:
        moments: By the id of each of `ranked`.
        harms: By the id of each of `others`, in the loss for one example.
    """

    @gc_pause.paused()
    def __init__(
        self,
        given: Traced,
        maps: Mapping[int, Sequence[LinearMap]],
        ranked: Collection[int],
        others: Sequence[tf.Variable],
        watchers: Mapping[int, Watcher],
        lookups: Mapping[int, Sequence[Node]],
    ) -> None:
        self._given, self._rng, self._watchers = given, np.random.default_rng(0), watchers
        uses = list(itertools.chain(*maps.values()))
        levels = given.levels(dict.fromkeys(use.output.op for use in uses))
        chains = {use: given.chain(use, levels) for use in uses}
        fitted = [use for use in uses if id(use.variable) in given.maps]
        self._found = Measurement(levels, chains, {u: [] for u in uses}, {u: [] for u in fitted})
        by_view = collections.defaultdict(list)
        for use in sorted(uses, key=lambda each: -levels[each.output.op]):
            by_view[use.view].append(use)
        # Products that read the same rows, from the last to the first.
        self._groups: list[list[LinearMap]] = list(by_view.values())
        shared: dict[object, Moments] = collections.defaultdict(Moments)
        self.moments = {
            key: KernelMoments(shared[tuple(u.view for u in maps[key])], *_reduced(maps[key][0]))
            for key in ranked
        }
        self.harms: dict[int, np.ndarray] = {}
        # For each group, the rows that had a gradient, and those that were looked at.
        self._rows = np.zeros((len(self._groups), 2))
        # And the first group in the pass back in which the same rows have always had one.
        self._leaders = np.zeros(len(self._groups), int)
        self._examples = 0
        self._build(others, lookups)

    def run(self, batches: Sequence[Minibatch], step: Callable[[float], None]) -> Measurement:
        """Takes the measurements. `step` is told each share of the work that is done."""
        count, held = sum(batch.size for batch in batches), 0
        for index, batch in enumerate(batches):
            try:
                self._take_in(index, batch, count)
            except tf.errors.OpError as error:
                raise MorphtoolsError(
                    f"Model {self._given.graph.name!r} does not run on data: {cause_of(error)}"
                ) from error
            self._examples += batch.size
            held += sum(each[-1].nbytes for each in self._found.targets.values())
            if held > _TARGET_BYTES * min(1, 2 * self._examples / count):
                self._found.targets.clear()
            step(batch.size / count)
        return self._found

    def _build(self, others: Sequence[tf.Variable], lookups: Mapping[int, Sequence[Node]]) -> None:
        """Adds the backward pass, with a stage for each group, for `lookups` and for `others`."""
        given, uses = self._given, list(itertools.chain(*self._groups))
        graph, outputs = given.interpreter.graph, [each.compared for each in given.outputs]
        handles = {id(v): h for v in others if (h := tf_internals.handle_in(graph, v)) is not None}
        with graph.as_default():
            self._probes = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in outputs]
            rows = [(key, node.op.outputs[0]) for key in lookups for node in lookups[key]]
            wanted = [*(u.output for u in uses), *handles.values(), *(each for _, each in rows)]
            found = _gradients(outputs, wanted, self._probes)
            at_rows = collections.defaultdict(list)
            for (key, _), gradient in zip(rows, found[len(found) - len(rows) :], strict=True):
                if gradient is not None:
                    at_rows[key].append(tf.reshape(gradient, [1, -1, gradient.shape[-1]]))
            at_lookups = [tf.concat(each, 1) for each in at_rows.values()]
            self._check_sight(uses, found)
            at_outputs = iter(
                tf.zeros_like(use.output) if gradient is None else gradient
                for use, gradient in zip(uses, found, strict=False)
            )
            backward = [[next(at_outputs) for _ in group] for group in self._groups]
            harms = {
                key: tf.square(
                    tf.cast(tf.raw_ops.ReadVariableOp(resource=h, dtype=g.dtype) * g, "float32")
                )
                for (key, h), g in zip(handles.items(), found[len(uses) :], strict=False)
                if g is not None
            }
        self._harmed, self._tables = list(harms), list(at_rows)
        self._fetches = [*traced.flat(given.outputs), *given.described.returned]
        read = {*self.moments, *self._watchers}
        for use in uses:
            self._fetches += [use.output_shape, tracing.end_of(use, self._found.chains[use])]
            self._fetches += [use.data] * (id(use.variable) in read)
        fetches = [self._fetches, *backward, at_lookups, list(harms.values())]
        stages = given.interpreter.stages(fetches, [*given.interpreter.inputs, *self._probes])
        self._forward, *self._backward, self._lookups, self._harms = (e.bind() for e in stages)

    def _check_sight(self, uses: Sequence[LinearMap], found: Sequence[tf.Tensor | None]) -> None:
        """Raises if the outputs need a layer that is ranked, and no gradient says how much."""
        pairs = zip(uses, found, strict=False)
        blind = [use for use, each in pairs if each is None and id(use.variable) in self.moments]
        needed = gradient_paths.sources(self._given.described.returned) if blind else set()
        if names := [repr(use.node.layer) for use in blind if use.output.op in needed]:
            raise MorphtoolsError(
                f"No gradient leads from the outputs back to {abridge(names)}, so data cannot rank "
                'the channels that are read there. Pass score="group_lasso" to rank by the '
                "weights, or leave the layers before whole with keep=[name]."
            )

    def _take_in(self, index: int, batch: Minibatch, count: int) -> None:
        state = self._given.interpreter.start(batch.tensors())
        values = dict(zip(map(id, self._fetches), self._forward(state), strict=True))
        active, seen = self._rows.T
        is_dense, is_led = active >= _DENSE * seen, self._leaders < np.arange(len(seen))
        is_known = (active >= _GRADIENT_ROWS) & (is_dense | is_led) & (not self._harmed)
        is_known &= self._examples >= _GRADIENT_EXAMPLES and batch.size == len(batch.rows)
        depth = np.flatnonzero(~is_known).max(initial=-1)
        state.update(
            zip(map(id, self._probes), self._draw_probes(values, index, batch), strict=True)
        )
        masks: list[np.ndarray] = []
        firsts: dict[tuple[int, bytes], int] = {}
        for at, group in enumerate(self._groups):
            shapes = [tuple(np.asarray(values[id(use.output_shape)]).tolist()) for use in group]
            gradients = self._backward[at](state) if at <= depth else []
            flat = list(map(LinearMap.flat, group, gradients, shapes))
            mask = np.ones(math.prod(group[0].positions(shapes[0])), bool)
            if flat:
                mask = np.any(list(map(_has_gradient, flat)), 0)
                self._rows[at] += mask.sum(), len(mask) * batch.size / len(batch.rows)
                self._leaders[at] = firsts.setdefault((self._leaders[at], mask.tobytes()), at)
            elif not is_dense[at] and len(masks[self._leaders[at]]) == len(mask):
                mask = masks[self._leaders[at]]
            masks.append(mask)
            self._sample(
                group, shapes, flat, np.flatnonzero(mask), values, batch.size / count, count
            )
        if depth == len(self._groups) - 1:
            for key, gradients in zip(self._tables, self._lookups(state), strict=True):
                self._watchers[key].see_lookups(gradients, batch.size)
        for key, harm in zip(self._harmed, self._harms(state), strict=True):
            self.harms[key] = self.harms.get(key, 0) + harm.numpy() / count

    def _draw_probes(self, values: State, index: int, batch: Minibatch) -> list[tf.Tensor]:
        given, probes = self._given, []
        outputs = traced.nested([values[id(each)] for each in traced.flat(given.outputs)])
        if not all(np.isfinite(np.asarray(each.compared, np.float32)).all() for each in outputs):
            raise MorphtoolsError(
                f"Model {given.graph.name!r} puts out NaN or infinity on data. Check that the data "
                "is scaled as the model expects, and that the weights are finite."
            )
        if not self._found.kinds:
            returned = [values[id(each)] for each in given.described.returned]
            self._found.kinds = given.described.kinds(returned)
        for at, (kind, (output, _, weights)) in enumerate(
            zip(self._found.kinds, outputs, strict=True)
        ):
            probe = distances.random_gradient(kind, output, weights, [index, at])
            if probe.shape.rank and batch.size < len(batch.rows):  # The rest only fill the batch.
                probe = tf.concat([probe[: batch.size], tf.zeros_like(probe[batch.size :])], 0)
            probes.append(probe)
        return probes

    def _sample(
        self,
        group: Sequence[LinearMap],
        shapes: Sequence[tuple[int, ...]],
        flat: Sequence[tf.Tensor],
        active: np.ndarray,
        values: State,
        share: float,
        count: int,
    ) -> None:
        """Takes in some of the `active` rows of a batch, which is a `share` of `count` examples."""
        wanted = np.clip(_ROWS_FOR_EACH_INPUT * group[0].shape[1], _FEWEST_ROWS, _MOST_ROWS)
        size = min(math.ceil(wanted * share), len(active))
        rows = np.sort(self._rng.choice(active, size, replace=False, shuffle=False)).astype("int32")
        # A ranking needs fewer rows than a refit.
        fewer, added = rows[:: 4 if len(rows) < len(active) else 1], set()
        for use, shape, gradient in itertools.zip_longest(group, shapes, flat):
            self._found.samples[use].append(Sample(rows, shape))
            if use in self._found.targets:
                target = values[id(tracing.end_of(use, self._found.chains[use]))]
                self._found.targets[use].append(sampled(use.flat(target, shape), rows))
            moments, watcher = self.moments.get(key := id(use.variable)), self._watchers.get(key)
            if not (moments or watcher) or not len(rows):
                continue
            found = None
            if gradient is not None:
                found = use.grouped(np.nan_to_num(sampled(gradient, fewer), posinf=0, neginf=0))
            if watcher is not None:
                inputs = use.inputs(values[id(use.data)], shape, fewer)
                watcher.see(inputs, found, len(active) / count)
            if moments is None:
                continue
            moments.rows += len(active) / count
            if id(moments.inputs) not in added:
                added.add(id(moments.inputs))
                inputs = use.inputs(values[id(use.data)], shape, fewer[:: min(moments.taps, 4)])
                groups, _, width = inputs.shape
                moments.inputs.add(tf.reshape(inputs, (groups, -1, width // moments.taps)))
            if found is not None:
                moments.gradients.add(
                    found if moments.basis is None else product(found, moments.basis)
                )


def _reduced(use: LinearMap) -> tuple[int, tf.Tensor | None]:
    """Returns the `taps` and the `basis` of a kernel's moments."""
    _, inputs, outputs = use.shape
    taps = use.taps if inputs > _MOST_JOINT_INPUTS else 1
    if outputs <= 8 * inputs:
        return taps, None
    kernel = use.matrices(np.asarray(use.variable.numpy(), np.float32))
    return taps, tf.constant(np.linalg.qr(kernel.swapaxes(1, 2))[0])


def _has_gradient(flat: tf.Tensor) -> np.ndarray:
    sizes = tf.raw_ops.Sum(input=tf.raw_ops.Abs(x=flat), axis=1)
    return np.asarray(sizes) != 0


def _gradients(
    outputs: Sequence[tf.Tensor], wanted: Sequence[tf.Tensor], probes: Sequence[tf.Tensor]
) -> list[tf.Tensor | None]:
    try:
        found = tf.gradients(list(outputs), list(wanted), list(probes))
    except LookupError as error:
        raise MorphtoolsError(
            f"Ranking by data needs the gradients of the model's outputs: {cause_of(error)}"
        ) from error
    return [None if each is None else tf.convert_to_tensor(each) for each in found]
