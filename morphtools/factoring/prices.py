"""What a layer costs as a pair, under any cost."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from morphtools.channels.channel_map import Axis
from morphtools.channels.structure import Form
from morphtools.costs.measured_time import MeasuredTime
from morphtools.costs.network import Network
from morphtools.costs.products import makers
from morphtools.factoring.candidates import Candidate
from morphtools.frontend import keras_adapter
from morphtools.frontend.calls import Call
from morphtools.keras_compat import layer_kinds, libraries
from morphtools.keras_compat.protocols import Layer, Model
from morphtools.options import Options
from morphtools.runtimes import table
from morphtools.runtimes.program import Program
from morphtools.selection.analysis import Analysis
from morphtools.surgery import pairs
from morphtools.surgery.plan import Edit

# Costs that follow from the multiplications or the weights, and so need no second model.
_BY_WORK, _BY_SIZE = ("flops", "bit_ops"), ("params",)
# A pair is timed at these shares of its layer's work.
_TIMED_SHARES = 0.3, 0.7
# What a second op is taken to cost, as a share of the layer, where single ops cannot be timed.
_OVERHEAD = 0.1


class Price(NamedTuple):
    """The cost of one layer and form, with no channel removed.

    Attributes:
        by_rank: That of the pair, at each rank that was asked for.
        first: The share of that which shrinks with the inputs. The rest does with the outputs.
    """

    whole: float
    by_rank: np.ndarray
    first: float


class Prices:
    """Of one model under one cost."""

    def __init__(self, analysis: Analysis, name: str, candidates: Sequence[Candidate]) -> None:
        self._candidates = candidates
        self._analysis, self._name, self._cost = analysis, name, analysis.cost_named(name)
        self._each = self._cost.each(analysis.channels.sizes)
        self._layers = np.array([node.layer for node in self._cost.nodes], object)
        self._probed: dict[str, np.ndarray] = {}

    def of(self, candidate: Candidate, form: Form, ranks: np.ndarray) -> Price:
        """Returns the price of one layer and form."""
        if self._name in _BY_SIZE:
            inputs, outputs = candidate.layout(form).shape(*candidate.shape)
            size = float(inputs * (2 if candidate.is_tied else 1) + outputs)
            return Price(math.prod(candidate.shape), ranks * size, 1 - outputs / size)
        is_own = np.array([node in candidate.nodes for node in self._cost.nodes], bool)
        if self._name not in _BY_WORK:
            is_own |= (self._layers == candidate.name) & (not candidate.is_table)
        whole, (first, second) = float(self._each[is_own].sum()), _work(candidate, form)
        shares = ranks * (first + second)
        if candidate.is_table and not candidate.is_tied:
            # It has no product yet, and its new one costs as the model's others do.
            work = sum(each.macs for each in self._analysis.products) or 1
            rows = sum(call.inputs[0].size() for call in candidate.calls)
            added = ranks * candidate.shape[1] * rows / self._analysis.graph.batch_size
            return Price(0, added * self._each.sum() / work, 0)
        if isinstance(self._cost, MeasuredTime):
            shares = self._timed(candidate, form, shares)
        elif self._name not in _BY_WORK and whole and not candidate.is_tied:
            shares = self._analysed(candidate, form, ranks) * len(candidate.calls) / whole
        return Price(whole, whole * shares, first / (first + second))

    def _analysed(self, candidate: Candidate, form: Form, ranks: np.ndarray) -> np.ndarray:
        """Prices a model of the pair alone, in which the rank is a width like any other."""
        if (key := _key(candidate, form)) not in self._probed:
            pair = _pair(candidate, form, int(ranks.max()))
            network = Network.of(keras_adapter.trace_at(pair, _spec(candidate.calls[0])))
            options = without_names(self._analysis.options)
            cost = self._analysis.costs.kinds[self._name].make(network, options)
            between = makers(network.products)[0].outputs
            assert isinstance(between, Axis)
            is_rank = np.isin(np.arange(len(network.channels.sizes)), list(between.groups))
            counts = (np.where(is_rank, rank, network.channels.sizes) for rank in ranks)
            self._probed[key] = np.array(list(map(cost, counts)))
        return self._probed[key]

    def _timed(self, candidate: Candidate, form: Form, shares: np.ndarray) -> np.ndarray:
        """Returns shares of the layer's time, on a line through two timings of the pair."""
        if not (times := self._times.get(self._timing_key(candidate, form))):
            return shares + _OVERHEAD
        low, high = (each / times[0] for each in times[1:])
        near, far = np.array(_timed_ranks(candidate, form)) * sum(_work(candidate, form))
        slope = max((high - low) / (far - near), 0.5)
        return np.maximum((low + high) / 2 + slope * (shares - (near + far) / 2), shares / 2)

    @functools.cached_property
    def _times(self) -> dict[str, list[float]]:
        """Those of each layer, and of its pairs at two ranks."""
        assert isinstance(self._cost, MeasuredTime)
        batch, bench = self._analysis.options.inference_batch, self._cost.bench
        wanted = {
            self._timing_key(each, form): functools.partial(_programs, each, form, batch)
            for each in self._candidates
            for form in each.forms
            if not each.is_table and len(set(_timed_ranks(each, form))) > 1
        }
        return bench.ops(wanted, "factored layers") if bench.runtime else {}

    def _timing_key(self, candidate: Candidate, form: Form) -> str:
        return table.digest([_key(candidate, form), self._analysis.options.inference_batch])


def _timed_ranks(candidate: Candidate, form: Form) -> list[int]:
    most, unit = min(candidate.layout(form).shape(*candidate.shape)), sum(_work(candidate, form))
    return [min(8 * math.ceil(each / unit / 8), most) for each in _TIMED_SHARES]


def _programs(candidate: Candidate, form: Form, batch: int) -> list[Program]:
    layers = [candidate.layer, *(_pair(candidate, form, r) for r in _timed_ranks(candidate, form))]
    return [Program(functools.partial(_run, e), [_spec(candidate.calls[0], batch)]) for e in layers]


def without_names(options: Options) -> Options:
    """Returns the options without those that hold widths, by the names of layers."""
    return dataclasses.replace(options, keep=(), tie=())


def scramble(pair: pairs.Pair) -> None:
    """Fills a pair's kernels for a timing. A runtime may skip zeros."""
    for part in filter(None, pair[1:]):
        rows, columns = pairs.sizes(part, "channels")
        noise = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
        pairs.assign(part, noise / math.sqrt(rows))


def _pair(candidate: Candidate, form: Form, rank: int) -> Model:
    shape = candidate.calls[0].inputs[0].shape or ()
    edit = Edit(rank=rank, form=form, is_stock=True, inputs=((shape, shape),))
    scramble(pair := pairs.make(candidate.layer, edit))
    return cast(Model, pair.whole)


def _run(layer: Layer, inputs: tf.Tensor) -> tf.Tensor:
    try:
        return layer(inputs)
    finally:
        libraries.of(layer).forget_losses(cast(Model, layer))


def _spec(call: Call, batch: int = 1) -> tf.TensorSpec:
    """The first axis may hold more than the examples, as after a reshape."""
    first, *rest = call.inputs[0].shape or ()
    return tf.TensorSpec((batch * (first or 1), *rest), call.inputs[0].tensor.dtype)


def _key(candidate: Candidate, form: Form) -> str:
    """Equal for layers that cost the same."""
    layer, call = candidate.layer, candidate.calls[0]
    names = "equation", "strides", "dilation_rate", "padding", "data_format", "use_bias"
    settings = [getattr(layer, name, None) for name in names], layer_kinds.activation(layer)
    shapes = call.inputs[0].shape, call.outputs[0].shape, candidate.weight.shape
    library = libraries.of(layer).TITLE
    return str((library, pairs.kind_of(layer), form, shapes, settings, layer.dtype_policy.name))


def _work(candidate: Candidate, form: Form) -> tuple[float, float]:
    """Returns the multiplications of each factor for one unit of rank, over those of the layer."""
    rows, columns = candidate.layout(form).shape(*candidate.shape)
    whole = first = second = 0.0
    for call in candidate.calls:
        given, made = call.inputs[0], call.outputs[0]
        if candidate.is_table and len(made.shape or ()) > len(given.shape or ()):
            first += given.size() * rows
            continue
        positions = read = written = made.size() / candidate.shape[1]
        if form == "axes":
            # The first factor takes its stride along one axis only.
            axis = 1 + (layer_kinds.channel_axis(candidate.layer, len(made.shape or ())) == 1)
            before, after = ((each.shape or ())[axis] or 1 for each in (given, made))
            read = given.size() / candidate.weight.shape[-2] * after / before
        elif pairs.kind_of(candidate.layer).endswith("Transpose"):
            positions = read = given.size() / candidate.weight.shape[-1]
        whole += positions * rows * columns
        first, second = first + read * rows, second + written * columns
    return first / (whole or 1), second / (whole or 1)
