"""Refits the kernels of a cut model from front to back, toward the given model's values.

Each kernel reads what the refitted layers before it give, and is fitted to the value after its
batch norm and residual sum. So it also makes up for damage that was done earlier.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from morphtools._util import gc_pause
from morphtools.calibration import constraints, damping, traced
from morphtools.calibration.constraints import Projection
from morphtools.calibration.data_ranking import MOST_INPUTS
from morphtools.calibration.linear_maps import LinearMap, sampled
from morphtools.calibration.measurement import Measurement, Sample
from morphtools.calibration.moments import product
from morphtools.calibration.regression import (
    FIRST_PENALTY,
    Regression,
    Restriction,
    Samples,
    side_by_side,
)
from morphtools.calibration.traced import Traced
from morphtools.data.examples import Minibatch
from morphtools.graph.interpreter import Stage, State
from morphtools.keras_compat import libraries
from morphtools.surgery.offsets import Offset
from morphtools.surgery.surgery import Surgery
from morphtools.surgery.weight_slices import take

# The examples are taken in parts, whose values between two stages fit in this.
_STATE_BYTES = 3 * 2**29
# What a product's output is raised by, to see how the ops after it scale it.
_NUDGE = 256


# Is to a kernel's matrix what a `Restriction` is to a slope.
Thinning = Restriction


class _Kernel(NamedTuple):
    """One kernel of the cut model.

    Attributes:
        columns: For each of its output channels, that of the given model's kernel.
        thinning: What holds it to a low rank, if it is to be factored.
    """

    use: LinearMap
    offsets: Sequence[Offset]
    columns: np.ndarray
    thinning: Thinning | None


class _Fit:
    """One regression, for a kernel, or for several that read the same rows and so share moments."""

    def __init__(self, kernels: Sequence[_Kernel], allowed: Mapping[int, Projection]) -> None:
        self.kernels, self._allowed = kernels, allowed
        self.is_too_wide = kernels[0].use.shape[1] > MOST_INPUTS

    @functools.cached_property
    def regression(self) -> Regression:
        groups, inputs, _ = self.kernels[0].use.shape
        outputs = sum(each.use.shape[2] for each in self.kernels)
        shape = groups, 0 if self.is_too_wide else inputs, outputs
        sizes = [] if self.is_too_wide else list(map(damping.row_sizes, self._matrices()))
        return Regression(shape, bool(self.kernels[0].offsets), sizes)

    def _matrices(self) -> np.ndarray:
        use = self.kernels[0].use
        return use.matrices(np.asarray(use.variable.numpy(), np.float32))

    def _restriction(self, applied: np.ndarray) -> Restriction | None:
        if (thinning := self.kernels[0].thinning) is None or self.is_too_wide:
            return None
        start = (self._matrices() - applied)[0]

        def restriction(second: np.ndarray, rows: int, slope: np.ndarray) -> Projection:
            nearest = thinning(second[0], rows, start + slope[0])
            return lambda slope: (nearest(start + slope[0]) - start)[None]

        return restriction

    def solve(self, hint: float, is_last: bool) -> float:
        """Moves the weights from the last solution to a new one. The last frees the moments."""
        fit = self.regression
        slope, intercept = fit.slope, fit.intercept
        hint, first = fit.solve(hint, self._restriction(slope)), self.kernels[0].use
        if (project := self._allowed.get(id(first.variable))) and not self.is_too_wide:
            fit.constrain(
                self._matrices() - slope, lambda m: first.matrices(project(first.kernel(m)))
            )
        ends = np.cumsum([each.use.shape[2] for each in self.kernels])[:-1]
        slopes, intercepts = (
            np.split(a, ends, 2) for a in (fit.slope - slope, fit.intercept - intercept)
        )
        for (use, offsets, *_), slope, intercept in zip(
            self.kernels, slopes, intercepts, strict=True
        ):
            steps = [] if self.is_too_wide else [(use.variable, use.kernel(slope))]
            steps += [(e.variable, e.sign * intercept.reshape(e.variable.shape)) for e in offsets]
            for variable, change in steps:
                values = variable.numpy() + change.astype(variable.dtype.as_numpy_dtype)
                variable.assign(self._allowed.get(id(variable), np.asarray)(values))
        if is_last:
            del self.regression
        return hint


class _Site(NamedTuple):
    """One use of a kernel in both models.

    Attributes:
        target: The given model's tensor to fit.
        value: The cut model's tensor that is to match it.
        needs: The cut model's tensors of earlier levels that `value` is made from.
        is_rectified: Whether only a ReLU reads that.
    """

    kernel: _Kernel
    old: LinearMap
    new: LinearMap
    target: tf.Tensor
    value: tf.Tensor
    needs: list[tf.Tensor]
    is_rectified: bool


class _Errors:
    """Works out the errors of one site, with the weights as they are now.

    The product is taken for the sampled rows alone. The ops after it are affine, and run on zeros.
    So the whole product runs once, after it has been refitted.
    """

    def __init__(self, site: _Site, cut: Traced) -> None:
        self._site, new, stages = site, site.new, cut.interpreter.stages
        self._shape = stages([[new.output_shape]], site.needs)[0].bind()
        self._chain = stages([[site.value]], [new.output, *site.needs])[0].bind()
        self._kernel = tf.constant(new.matrices(np.asarray(new.variable.numpy(), np.float32)))
        self._scale: np.ndarray | None = None

    def shape(self, values: State, sample: Sample) -> tuple[int, ...]:
        """Returns that of the product, or () if the sample is of no use for it."""
        shape = tuple(np.asarray(self._shape(dict(values))[0]).tolist())
        is_alike = self._site.old.positions(sample.shape) == self._site.new.positions(shape)
        return shape if is_alike and len(sample.rows) else ()

    def of(
        self,
        values: State,
        inputs: tf.Tensor,
        wanted: np.ndarray,
        rows: np.ndarray,
        shape: tuple[int, ...],
    ) -> Samples:
        """Returns them in the units of the product's output."""
        new = self._site.new

        def after(fill: int, rows: np.ndarray) -> np.ndarray:
            filled = tf.raw_ops.Fill(dims=shape, value=new.output.dtype.as_numpy_dtype(fill))
            (value,) = self._chain(values | {id(new.output): filled})
            return new.grouped(sampled(new.flat(value, shape), rows))

        rest = after(0, rows)
        if self._scale is None:
            self._scale = (after(_NUDGE, rows[:1]) - rest[:, :1]) / _NUDGE
        scale, wanted = self._scale, new.grouped(wanted.take(self._site.kernel.columns, 1))
        found = rest + scale * product(inputs, self._kernel)
        # A channel whose gamma is near zero cannot take up any error.
        inverse = scale / (scale**2 + 1e-4 * np.mean(scale**2) + np.finfo(np.float32).tiny)
        errors = (wanted - found) * inverse
        if not self._site.is_rectified:
            return Samples(inputs, errors)
        # Where the target is not positive, any value from zero down is as good.
        top = (np.maximum(wanted, 0) - found) * inverse
        bottom = np.where(wanted > 0, top, np.copysign(np.float32(np.inf), -scale))
        return Samples(inputs, errors, (np.minimum(top, bottom), np.maximum(top, bottom)))


class Refit:
    """Refits one cut. `run` changes the cut model, and `undo` puts it back.

    Args:
        thinned: By the id of each of the given model's kernels that is to be factored.
    """

    @gc_pause.paused()
    def __init__(
        self,
        old: Traced,
        new: Traced,
        surgery: Surgery,
        measured: Measurement,
        thinned: Mapping[int, Thinning],
    ) -> None:
        self._old, self._new, self._surgery, self._measured = old, new, surgery, measured
        twins = {id(libraries.unwrapped(a)): id(libraries.unwrapped(b)) for a, b in surgery.twins}
        pairs = [
            (uses, others)
            for key, uses in old.damaged(lambda w: surgery.kept(w.variable), thinned).items()
            if len(others := new.maps.get(twins.get(key, 0), [])) == len(uses)
        ]
        twinned = (pair for uses, others in pairs for pair in zip(uses, others, strict=True))
        levels = new.levels({b.output.op: measured.levels[a.output.op] for a, b in twinned})
        groups, self._allowed = collections.defaultdict(list), constraints.of(surgery)
        for uses, others in pairs:
            columns, thinning = self._columns(uses[0], others[0]), thinned.get(id(uses[0].variable))
            kernel = _Kernel(others[0], new.offsets(others), columns, thinning)
            sites = [self._site(kernel, a, b, levels) for a, b in zip(uses, others, strict=True)]
            views = tuple((site.old.view, site.new.view) for site in sites)
            # A kernel with a constraint or a rank is fitted by itself.
            alone = ((key := id(others[0].variable)) in self._allowed or thinning) and key
            groups[views, bool(kernel.offsets), alone].append(sites)
        # By level, each regression with the sites there that read the same rows.
        by_level = collections.defaultdict(list)
        for group in groups.values():
            fit = _Fit([sites[0].kernel for sites in group], self._allowed)
            for sites in zip(*group, strict=True):
                by_level[measured.levels[sites[0].old.output.op]].append((fit, sites))
        self._work: list[list[tuple[_Fit, Sequence[_Site]]]] = [
            by_level[k] for k in sorted(by_level)
        ]
        self._sites = [[site for _, sites in work for site in sites] for work in self._work]
        self._needs = [[t for site in sites for t in site.needs] for sites in self._sites]
        self._stages = new.interpreter.stages(self._needs)
        self._old_stages: list[Stage] = []
        if not all(map(self._is_stored, itertools.chain(*self._sites))):
            self._old_stages = old.interpreter.stages([[s.target for s in e] for e in self._sites])

    def run(self, batches: Sequence[Minibatch], step: Callable[[float], None]) -> None:
        """Fits all kernels. `step` is told each share of the work that is done."""
        if not self._work:
            return
        last_stage = {fit: stage for stage, work in enumerate(self._work) for fit, _ in work}
        # The penalties are chosen in the first part, which needs examples of both kinds.
        size = max(
            _STATE_BYTES // self._state_bytes(batches[0]), 3 * sum(b.is_held_out for b in batches)
        )
        parts = np.array_split(range(len(batches)), -(-len(batches) // size))
        # The penalty of the last kernel about as wide, and under 0 that of the last of all.
        hints = {0: FIRST_PENALTY}
        for part in parts:
            states = {index: self._start(batches[index]) for index in part.tolist()}
            for stage, work in enumerate(self._work):
                self._run_stage(stage, states, batches)
                for fit in dict.fromkeys(fit for fit, _ in work):
                    kind = fit.kernels[0].use.shape[1].bit_length()
                    is_last = part is parts[-1] and last_stage[fit] == stage
                    hints[kind] = fit.solve(hints.get(kind, hints[0]), is_last)
                    hints[0] = hints[kind]
                self._new.interpreter.forget()
                step(len(part) / len(batches) / len(self._work))

    def undo(self) -> None:
        """Gives the cut model the weights that it had."""
        for old, new in self._surgery.twins:
            project = self._allowed.get(id(libraries.unwrapped(new)), np.asarray)
            new.assign(project(self._surgery.carried(old)))

    def _run_stage(
        self, stage: int, states: dict[int, tuple[State, State]], batches: Sequence[Minibatch]
    ) -> None:
        """Runs each batch up to this stage's products, and gives their regressions its errors."""
        advance, sites = self._stages[stage].bind(), self._sites[stage]
        advance_old = self._old_stages[stage].bind() if self._old_stages else None
        errors = {site.new: _Errors(site, self._new) for site in sites}
        for index, (old, new) in states.items():
            values = dict(zip(map(id, self._needs[stage]), advance(new), strict=True))
            targets = dict(self._targets(sites, index, advance_old and advance_old(old)))
            for fit, group in self._work[stage]:
                samples = [self._measured.samples[site.old][index] for site in group]
                shapes = [
                    errors[s.new].shape(values, e) for s, e in zip(group, samples, strict=True)
                ]
                if not all(shapes):
                    continue
                first, rows = group[0].new, samples[0].rows
                inputs = first.inputs(values[id(first.data)], shapes[0], rows)
                found = [
                    errors[site.new].of(values, inputs, targets[site.old], rows, shape)
                    for site, shape in zip(group, shapes, strict=True)
                ]
                joined = side_by_side(inputs, found)
                joined.inputs = inputs[..., :0] if fit.is_too_wide else inputs
                fit.regression.add(joined, batches[index].is_held_out)

    def _targets(
        self, sites: Sequence[_Site], index: int, fresh: Sequence[tf.Tensor] | None
    ) -> Iterator[tuple[LinearMap, np.ndarray]]:
        for at, site in enumerate(sites):
            rows, shape = self._measured.samples[site.old][index]
            if fresh is None:
                yield site.old, self._measured.targets[site.old][index]
            else:
                yield site.old, sampled(site.old.flat(fresh[at], shape), rows)

    def _site(
        self, kernel: _Kernel, old: LinearMap, new: LinearMap, levels: traced.Levels
    ) -> _Site:
        chains = self._measured.chains[old], self._new.chain(new, levels)
        are_alike = len({tuple(node.type for node in chain) for chain in chains}) == 1
        target, value = map(traced.end_of, (old, new), chains if are_alike else [(), ()])
        needs = traced.earlier_inputs([value, new.data], levels[new.output.op], levels)
        is_rectified = are_alike and self._new.is_rectified(chains[1][-1])
        return _Site(kernel, old, new, target, value, [new.data, *needs], is_rectified)

    def _is_stored(self, site: _Site) -> bool:
        stored = traced.end_of(site.old, self._measured.chains[site.old])
        return site.old in self._measured.targets and site.target is stored

    def _columns(self, old: LinearMap, new: LinearMap) -> np.ndarray:
        groups, _, outputs = old.shape
        ids = np.arange(groups * outputs, dtype=np.int32).reshape(groups, 1, outputs)
        kept = take(old.kernel(np.broadcast_to(ids, old.shape)), self._surgery.kept(old.variable))
        return new.matrices(kept)[:, 0].ravel()

    def _start(self, batch: Minibatch) -> tuple[State, State]:
        inputs = batch.tensors()
        old = self._old.interpreter.start(inputs) if self._old_stages else {}
        return old, self._new.interpreter.start(inputs)

    def _state_bytes(self, batch: Minibatch) -> int:
        """Returns the most that one batch holds between two stages."""
        largest = 1
        for stages, state in zip((self._old_stages, self._stages), self._start(batch), strict=True):
            sizes = [0]
            for stage in stages:
                stage.bind()(state)
                sizes.append(sum(4 * each.shape.num_elements() for each in state.values()))
            largest += max(sizes)
        return largest
