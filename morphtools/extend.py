"""Registers your own classes, op rules, scores, costs and hardware."""

import math
from collections.abc import Callable, MutableMapping
from typing import Any

from morphtools.channels import rules
from morphtools.channels.channel_map import full_size
from morphtools.costs import registry
from morphtools.costs.bilinear import Bilinear, by_product
from morphtools.costs.hardware import HARDWARE, Hardware
from morphtools.costs.products import Product
from morphtools.errors import MorphtoolsError, check_amount
from morphtools.keras_compat import class_attributes
from morphtools.selection import scores

__all__ = [
    "register_attributes",
    "register_cost",
    "register_hardware",
    "register_op_rule",
    "register_score",
]


def register_attributes(layer_class: type, follow: class_attributes.Follow) -> None:
    """Says how a class's attributes follow a cut, where its code would otherwise hold a width.

    Where such a class reshapes channels into (heads, depth), whole heads go.

    Args:
        layer_class: A layer or model class. Its subclasses follow the same way.
        follow: `follow(layer, input_shapes)` is given the copy, whose weights and sublayers are
            narrower already, and the new shapes of its inputs. It returns the attributes that
            change, by name, as values that JSON can hold. They are saved with the model.
    """
    if not isinstance(layer_class, type) or not callable(follow):
        raise MorphtoolsError(
            f"Expected a class and a function, found {layer_class!r} and {follow!r}."
        )
    class_attributes.FOLLOW[layer_class] = follow


def register_op_rule(op_type: str, rule: rules.Rule = rules.elementwise) -> None:
    """Says how channels pass through a type of TensorFlow op that would otherwise freeze them.

    Args:
        op_type: Such as "Sin".
        rule: By default, that of an op which treats each position by itself, with broadcasting.
            docs/extending.md shows how to write another.
    """
    _add(rules.RULES, "op rule", op_type, rule)


def register_score(name: str, measure: scores.Measure, threshold: float) -> None:
    """Adds a score of the kernels of convolutions and dense layers.

    Args:
        name: What to pass as `score`.
        measure: Takes a float32 matrix with a column of weights for each output channel, and
            returns a vector of scores. It must be made of differentiable TensorFlow ops.
        threshold: The default score above which a channel is alive.
    """
    check_amount("threshold", threshold)
    kind = scores.ScoreKind(
        lambda network, _: scores.kernel_sources(network, measure),
        threshold,
    )
    _add(scores.SCORES, "score", name, kind)


def register_cost(name: str, price: Callable[[Product, int, int], float], unit: str) -> None:
    """Adds a cost that is a sum over convolutions and matrix products.

    Args:
        name: What to pass as `cost`.
        price: `price(op, inputs, outputs)` is what `op` costs when each of its `outputs` channels
            reads `inputs` channels. It must have the form a*inputs*outputs + b*inputs +
            c*outputs + d, with no negative coefficient. `op` has `taps`, `positions`,
            `node.type` and `node.layer`.
        unit: What messages call it.
    """

    def coefficients(op: Product) -> Bilinear:
        constant = price(op, 0, 0)
        by_x, by_y = price(op, 1, 0) - constant, price(op, 0, 1) - constant
        both = price(op, 1, 1) - by_x - by_y - constant
        found = both, by_x, by_y, constant
        rounding = 1e-9 * abs(price(op, 1, 1))
        fits = min(found) >= -rounding and all(
            math.isclose(
                price(op, x, y), both * x * y + by_x * x + by_y * y + constant, rel_tol=1e-6
            )
            for x, y in ((2, 3), (full_size(op.inputs), full_size(op.outputs)))
        )
        if not fits:
            raise MorphtoolsError(
                f"The cost {name!r} of {op.node.layer!r} must have the form a*inputs*outputs + "
                "b*inputs + c*outputs + d, with no negative coefficient, and does not."
            )
        return found

    _add(registry.COSTS, "cost", name, by_product(unit, coefficients))


def register_hardware(name: str, gflops: float, gigabytes_per_second: float) -> None:
    """Adds hardware for the latency cost, by its peak compute and its memory bandwidth."""
    for argument, value in (("gflops", gflops), ("gigabytes_per_second", gigabytes_per_second)):
        check_amount(argument, value)
        if not value:
            raise MorphtoolsError(f"{argument} must be above 0.")
    _add(HARDWARE, "hardware", name, Hardware(gflops, gigabytes_per_second))


def _add(table: MutableMapping[str, Any], kind: str, name: str, entry: object) -> None:
    # One's own entries can be replaced, as when a notebook cell runs again.
    if (kind, name) not in _registered and name in table:
        raise MorphtoolsError(f"The {kind} {name!r} is built in, and cannot be replaced.")
    _registered.add((kind, name))
    table[name] = entry


# Programs could register these names before they were built in, and still can.
_ADDED_OP_RULES = """
    All Any BroadcastTo Ceil CheckNumerics ClipByValue Cos DepthToSpace DivNoNan EnsureShape Equal
    Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars Floor GatherV2 IsFinite IsInf IsNan Less
    LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr Min MulNoNan NotEqual OnesLike
    Pack PadV2 Rank Reciprocal ReverseV2 Select Sin Size Slice SpaceToDepth Unpack ZerosLike
"""
_registered = {("op rule", name) for name in _ADDED_OP_RULES.split()} | {("cost", "time")}
