"""What the eleven regularizer classes share. They differ in a score and a cost."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from morphtools import tpu_util
from morphtools.costs import roofline
from morphtools.costs.bilinear import BilinearCost, Charge, fed_form, fed_repeats
from morphtools.costs.cost import Cost, DenseForm
from morphtools.costs.network import Network
from morphtools.costs.parameters import KERNEL_PARAMETERS
from morphtools.costs.registry import COSTS
from morphtools.errors import MorphtoolsError
from morphtools.frontend import dispatch, tensor_adapter
from morphtools.frontend.tensor_adapter import TensorGraph
from morphtools.graph.flat import Pin, Value, weight_behind
from morphtools.graph.open_sizes import OpenSizes
from morphtools.options import Options
from morphtools.selection import scores
from morphtools.selection.analysis import by_weights
from morphtools.v1.framework.generic_regularizers import NetworkRegularizer, OpRegularizer
from morphtools.v1.framework.op_regularizer_manager import OpRegularizerManager, Vectors
from morphtools.v1.network_regularizers import _kernels, resource_function
from morphtools.v1.network_regularizers.cost_calculator import CostCalculator

Ops = Sequence[tf.Operation]
Decorator = Callable[..., OpRegularizer]

_COSTS = COSTS | {"params": KERNEL_PARAMETERS}


def _fed_flops(network: Network, options: Options, sizes: OpenSizes) -> list[Charge]:
    return [
        Charge(p.node, p.inputs, p.outputs, ((2 * fed_repeats(p, sizes), 0, 0, 0),))
        for p in network.products
    ]


# The costs that depend on the size of the input.
_FED_CHARGES: dict[str, Callable[[Network, Options, OpenSizes], list[Charge]]] = {
    "flops": _fed_flops,
    "latency": roofline.charges,
}


class _Regularizer(NetworkRegularizer):
    """Subclasses declare the arguments, set the names, and call `_analyse` with their score.

    Attributes:
        op_regularizer_manager: The scores op by op, for `StructureExporter` and the other tools.
    """

    name: str
    cost_name: str
    output_boundary: Ops
    regularizer_decorator: Decorator | None
    decorator_parameters: Mapping[str, Any] | None
    input_boundary: Ops | None
    force_group: list[str] | None
    regularizer_blacklist: list[str] | None
    _cost: str
    _options = Options()

    def _analyse(self, find_scoring: scores.FindScoring, threshold: float) -> None:
        decorator, parameters = self.regularizer_decorator, self.decorator_parameters or {}

        def decorate(reading: scores.Reading) -> scores.Reading:
            assert decorator is not None
            new = decorator(Vectors(*reading), **parameters)
            return new.regularization_vector, new.alive_vector

        def find(network: Network, options: Options) -> scores.Scoring:
            adjust = None if decorator is None else decorate
            return dataclasses.replace(find_scoring(network, options), adjust=adjust)

        outputs = dispatch.output_tensors(self.output_boundary)
        ends = (e.outputs if isinstance(e, tf.Operation) else e for e in self.input_boundary or ())
        inputs = tf.nest.flatten(list(ends))
        graph = tensor_adapter.from_tensors(outputs, inputs, keep_outputs=False)
        graph = _kernels.as_weights(graph)
        sizes = tensor_adapter.assume_sizes(graph, outputs[0])
        graph = _marked(graph, self.force_group, self.regularizer_blacklist)
        kind = scores.ScoreKind(find, threshold)
        analysis = by_weights(
            graph, kind, _COSTS[self._cost], threshold, self._options, may_be_empty=True
        )
        if not analysis.prunable:
            warnings.warn(f"{analysis.why_nothing_is_prunable()}\nThe term is 0.", stacklevel=4)
        is_fed = bool(sizes.values) and self._cost in _FED_CHARGES
        self._manager = OpRegularizerManager(analysis, sizes if is_fed else None)
        self.op_regularizer_manager = self._manager

    @tf.autograph.experimental.do_not_convert
    def get_regularization_term(self, ops: Ops | None = None) -> tf.Tensor:
        with self._manager.building("morphtools_term"):
            form = self._form(ops)
            if form is None:
                return tf.constant(0.0)
            snapshot = self._manager.snapshot()
            return form.term(snapshot.alive_counts, snapshot.score_sums)

    @tf.autograph.experimental.do_not_convert
    def get_cost(self, ops: Ops | None = None) -> tf.Tensor:
        with self._manager.building("morphtools_cost"):
            form = self._form(ops)
            if form is not None:
                return form.cost(self._manager.snapshot().alive_counts)
            if (form := self._fed_form(ops)) is not None:
                return form.cost(tf.zeros([0]))
            sizes = self._manager.analysis.channels.sizes
            return tf.constant(self._cost_of(ops)(sizes), tf.float32)

    def _cost_of(self, ops: Ops | None) -> Cost:
        analysis = self._manager.analysis
        if not ops:
            return analysis.cost
        wanted = set(ops)
        assert isinstance(analysis.cost, BilinearCost)  # As all of MorphNet's are.
        return analysis.cost.only({node for node in analysis.graph.nodes if node.op in wanted})

    def _form(self, ops: Ops | None) -> DenseForm | None:
        """Returns the dense form of the cost of `ops`, or None where that cost is a constant."""
        if not self._manager.analysis.prunable:
            return None
        if self._manager.open_sizes is not None:
            return self._fed_form(ops)
        if not ops:
            return self._whole_form
        cost = self._cost_of(ops)
        return self._manager.plan.form(cost) if cost.nodes else None

    def _fed_form(self, ops: Ops | None) -> DenseForm | None:
        """Returns the same at the sizes that are fed, or None where nothing depends on them."""
        manager, wanted = self._manager, set(ops or ())
        if manager.open_sizes is None:
            return None
        network, plan = manager.analysis.counted, manager.plan
        charges = _FED_CHARGES[self._cost](network, self._options, manager.open_sizes)
        charges = [each for each in charges if not wanted or each.node.op in wanted]
        return fed_form(charges, plan.order, plan.fixed) if charges else None

    @functools.cached_property
    def _whole_form(self) -> DenseForm:
        return self._manager.plan.form(self._manager.analysis.cost)


@dataclasses.dataclass(eq=False, repr=False)
class GammaRegularizer(_Regularizer):
    """Scores channels by the magnitude of their batch-norm gamma.

    Args:
        output_boundary: The last ops of the model. Their own channels may be pruned too.
        gamma_threshold: A channel is alive while its gamma's magnitude is above this.
        regularizer_decorator: Called on each source's `OpRegularizer` before tied ones combine.
        decorator_parameters: Keyword arguments for the decorator.
        input_boundary: Ops that are left out, with everything before them.
        force_group: Regular expressions. The ops that each one finds keep the same channels.
        regularizer_blacklist: Regular expressions. The ops that they find keep all channels.
    """

    output_boundary: Ops
    gamma_threshold: float
    regularizer_decorator: Decorator | None = None
    decorator_parameters: Mapping[str, Any] | None = None
    input_boundary: Ops | None = None
    force_group: list[str] | None = None
    regularizer_blacklist: list[str] | None = None

    def __post_init__(self) -> None:
        self._analyse(lambda network, _: scores.gamma_sources(network), self.gamma_threshold)


@dataclasses.dataclass(eq=False, repr=False)
class GroupLassoRegularizer(_Regularizer):
    """Scores channels by their kernels: (1 - l1_fraction) * rms + l1_fraction * mean magnitude.

    The other arguments are those of `GammaRegularizer`.
    """

    output_boundary: Ops
    threshold: float
    l1_fraction: float = 0.0
    regularizer_decorator: Decorator | None = None
    decorator_parameters: Mapping[str, Any] | None = None
    input_boundary: Ops | None = None
    force_group: list[str] | None = None
    regularizer_blacklist: list[str] | None = None

    def __post_init__(self) -> None:
        self._options = dataclasses.replace(self._options, l1_fraction=self.l1_fraction)
        self._analyse(scores.SCORES["group_lasso"].find, self.threshold)


@dataclasses.dataclass(eq=False, repr=False)
class LogisticSigmoidRegularizer(_Regularizer):
    """Scores channels by their gates.

    Args:
        regularize_on_mask: Whether to penalize the mask that was drawn, or else its probability.
        alive_threshold: A channel is alive from this value up.
        mask_as_alive_vector: Whether that value is the drawn mask, or else its probability.

    The other arguments are those of `GammaRegularizer`. For a cost of your own, subclass this and
    override `get_calculator`.
    """

    output_boundary: Ops
    regularize_on_mask: bool = True
    alive_threshold: float = 0.1
    mask_as_alive_vector: bool = True
    regularizer_decorator: Decorator | None = None
    decorator_parameters: Mapping[str, Any] | None = None
    input_boundary: Ops | None = None
    force_group: list[str] | None = None
    regularizer_blacklist: list[str] | None = None
    _cost = "flops"

    def __post_init__(self) -> None:
        self._analyse(self._find_gates, self.alive_threshold)

    def _find_gates(self, network: Network, options: Options) -> scores.Scoring:
        gates = [node for node in network.graph.nodes if node.type == "Gate"]
        masks = {weight_behind(node.inputs[0]): node.op.inputs[2] for node in gates}
        scoring = scores.gate_sources(network)
        sources = [
            dataclasses.replace(each, read=functools.partial(self._read, each, masks[each.weight]))
            for each in scoring.sources
        ]
        return dataclasses.replace(scoring, sources=sources)

    def _read(self, source: scores.Source, drawn: tf.Tensor) -> scores.Reading:
        probability = mask = source.read()[0]
        if self.regularize_on_mask or self.mask_as_alive_vector:
            is_mirrored = drawn in tpu_util.var_store
            mask = tf.identity(tpu_util.read_from_variable(drawn) if is_mirrored else drawn)
        alive = (mask if self.mask_as_alive_vector else probability) >= self.alive_threshold
        return mask if self.regularize_on_mask else probability, alive

    def get_calculator(self) -> CostCalculator:
        """Returns what prices the model op by op."""
        if self._cost == "latency":
            hardware, batch_size = self._options.hardware, self._options.inference_batch
            function = resource_function.latency_function_factory(hardware, batch_size)
        elif self._cost == "params":
            function = resource_function.model_size_function
        else:
            function = resource_function.flop_function
        return CostCalculator(self._manager, function)

    @tf.autograph.experimental.do_not_convert
    def get_regularization_term(self, ops: Ops | None = None) -> tf.Tensor:
        own = self._own_calculator
        return own.get_regularization_term(ops) if own else super().get_regularization_term(ops)

    @tf.autograph.experimental.do_not_convert
    def get_cost(self, ops: Ops | None = None) -> tf.Tensor:
        own = self._own_calculator
        return own.get_cost(ops) if own else super().get_cost(ops)

    @functools.cached_property
    def _own_calculator(self) -> CostCalculator | None:
        # The stock costs have a dense form, which takes far fewer ops.
        is_stock = type(self).get_calculator is LogisticSigmoidRegularizer.get_calculator
        return None if is_stock else self.get_calculator()


def _marked(
    graph: TensorGraph, force_group: list[str] | None, blacklist: list[str] | None
) -> TensorGraph:
    """Returns the graph with a tie for each forced group, and a pin for the blacklist."""
    for argument, patterns in (("force_group", force_group), ("regularizer_blacklist", blacklist)):
        if patterns is not None and not isinstance(patterns, list):
            raise TypeError(
                f"{argument} must be a list of regular expressions, found {patterns!r}."
            )

    def matches(argument: str, patterns: list[str]) -> list[Value]:
        found = {
            value: None
            for op, value in graph.ops.items()
            if value.node.is_activation and any(re.search(each, op.name) for each in patterns)
        }
        if not found:
            raise MorphtoolsError(f"{argument}: no op between the boundaries matches {patterns}.")
        return list(found)

    pins = list(graph.pins)
    if blacklist:
        pins.append(Pin("on the blacklist", matches("regularizer_blacklist", blacklist)))
    ties = [matches("force_group", [pattern]) for pattern in force_group or ()]
    return dataclasses.replace(graph, pins=pins, ties=ties)
