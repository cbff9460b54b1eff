"""Registers your own classes, op rules, scores, costs and hardware, in place of any so named."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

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

_BUILT_IN_HARDWARE = frozenset(HARDWARE)
# Under the JAX backend the process that analyses a model repeats these.
CALLS: list[tuple[Callable[..., None], Any, Any]] = []
_P = ParamSpec("_P")


def _noted(register: Callable[_P, None]) -> Callable[_P, None]:
    @functools.wraps(register)
    def noting(*args: _P.args, **kwargs: _P.kwargs) -> None:
        register(*args, **kwargs)
        CALLS.append((noting, args, kwargs))

    return noting


@_noted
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


@_noted
def register_op_rule(op_type: str, rule: rules.Rule = rules.elementwise) -> None:
    """Says how channels pass through a type of TensorFlow op that would otherwise freeze them.

    Args:
        op_type: Such as "Sin".
        rule: By default, that of an op which treats each position by itself, with broadcasting.
            docs/extending.md shows how to write another.
    """
    rules.RULES[op_type] = rule


@_noted
def register_score(name: str, measure: scores.Measure, threshold: float) -> None:
    """Adds a score of the kernels of convolutions and dense layers.

    Args:
        name: What to pass as `score`.
        measure: Takes a float32 matrix with a column of weights for each output channel, and
            returns a vector of scores. It must be made of differentiable TensorFlow ops.
        threshold: The default score above which a channel is alive.
    """
    check_amount("threshold", threshold)
    scores.SCORES[name] = scores.ScoreKind(
        lambda network, _: scores.kernel_sources(network, measure), threshold
    )


@_noted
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
        inputs, outputs = full_size(op.inputs), full_size(op.outputs)
        # Odd widths too, which a price that pads to a tile does not fit.
        points = (2, 3), (inputs // 2 | 1, outputs // 2 | 1), (inputs, outputs)
        fits = min(found) >= -rounding and all(
            math.isclose(
                price(op, x, y), both * x * y + by_x * x + by_y * y + constant, rel_tol=1e-6
            )
            for x, y in points
        )
        if not fits:
            raise MorphtoolsError(
                f"The cost {name!r} of {op.node.layer!r} must have the form a*inputs*outputs + "
                "b*inputs + c*outputs + d, with no negative coefficient, and does not."
            )
        return found

    registry.COSTS[name] = by_product(unit, coefficients)


@_noted
def register_hardware(name: str, gflops: float, gigabytes_per_second: float) -> None:
    """Adds hardware for the latency cost, by its peak compute and its memory bandwidth."""
    for argument, value in (("gflops", gflops), ("gigabytes_per_second", gigabytes_per_second)):
        check_amount(argument, value)
        if not value:
            raise MorphtoolsError(f"{argument} must be above 0.")
    if name in _BUILT_IN_HARDWARE:
        # A chip's name also chooses its cycles and its compiler, which two figures cannot replace.
        raise MorphtoolsError(f"The hardware {name!r} is built in. Choose another name.")
    HARDWARE[name] = Hardware(gflops, gigabytes_per_second)
