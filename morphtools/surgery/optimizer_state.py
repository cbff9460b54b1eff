"""Compiles a rebuilt model as its original was, and carries optimizer state across a cut."""

import collections
import re
import warnings
from typing import NamedTuple

import numpy as np

from morphtools._util import devices
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Model, Optimizer, Variable, WeightPairs
from morphtools.surgery.surgery import Surgery
from morphtools.surgery.weight_slices import take


class _Slot(NamedTuple):
    """A variable of an optimizer, and the axes of its weight that it spans."""

    variable: Variable
    axes: list[int]


def compile_afresh(
    model: Model,
    original: Model,
    twins: WeightPairs,
    optimizer: Optimizer | None = None,
    builds: bool = True,
) -> None:
    """Compiles a copy anew, with a stateless copy of `optimizer` or of the original's.

    `twins` pairs the original's weights with their copies in `model`.
    """
    internals = libraries.of(model)
    arguments = internals.compile_arguments(model)
    assert arguments is not None
    optimizer = optimizer or original.optimizer
    with devices.strategy_of(model).scope():
        arguments["optimizer"] = optimizer and internals.fresh_optimizer(optimizer, twins)
        # A class's own `compile` may take other arguments. What it set has been copied.
        internals.LIBRARY.Model.compile(model, **arguments)
        if optimizer is not None and builds:
            # Keras warns on loading a model that was saved with its optimizer not built.
            internals.build_optimizer(model.optimizer, model.trainable_weights)


def carry_optimizer(original: Model, surgery: Surgery) -> None:
    """Compiles the cut model with the original's optimizer, its slots cut with their weights."""
    compile_afresh(surgery.model, original, surgery.twins)
    if original.optimizer is not None:
        carry_state(original, surgery, original.optimizer, surgery.model.optimizer)


def hand_over(original: Model, surgery: Surgery) -> None:
    """Compiles a result. An optimizer that has taken no step stays unbuilt, to keep files small."""
    optimizer, internals = original.optimizer, libraries.of(original)
    if optimizer is None or not internals.step_count(optimizer).numpy():
        compile_afresh(surgery.model, original, surgery.twins, builds=False)
    else:
        carry_optimizer(original, surgery)


def carry_state(original: Model, surgery: Surgery, optimizer: Optimizer, fresh: Optimizer) -> None:
    """Gives a built optimizer of the cut model the state of one of the original's."""
    if not libraries.of(original).optimized_weights(optimizer, original):
        # It has taken no step, but its count may have been set, to start a schedule further on.
        count = libraries.of(original).step_count
        count(fresh).assign(count(optimizer))
        return
    old_slots, new_slots = _slots(original, optimizer), _slots(surgery.model, fresh)
    if old_slots is None or new_slots is None:
        warnings.warn(
            f"The state of the optimizer {type(optimizer).__name__} cannot be matched to the "
            "model's weights, so the new model's optimizer starts afresh.",
            stacklevel=4,
        )
        return
    libraries.of(original).copy_python_state(optimizer, fresh)
    for old, new in [(None, None), *surgery.twins]:
        kept = {} if old is None else surgery.kept(old)
        # A weight that has been frozen or thawed since has slots on one side only.
        for source, target in zip(old_slots[id(old)], new_slots[id(new)], strict=False):
            part = {index: kept[axis] for index, axis in enumerate(source.axes) if axis in kept}
            values = take(source.variable.numpy(), part)
            if old is not None and new is not None and _is_average(source):
                # A moving average stands in for the weight, and so needs what was done to that.
                values = surgery.scaled(old, values) + (new.numpy() - surgery.carried(old))
            target.variable.assign(values)
    carried = {id(new) for _, new in surgery.twins}
    for factor in (each for each in libraries.weights_of(surgery.model) if id(each) not in carried):
        for slot in filter(_is_average, new_slots[id(factor)]):
            slot.variable.assign(factor.numpy())


def _is_average(slot: _Slot) -> bool:
    return re.search(r"^average/|_average(_\d+)?$", slot.variable.name) is not None


def _slots(model: Model, optimizer: Optimizer) -> dict[int, list[_Slot]] | None:
    """Returns the optimizer's variables by the id of their weight, and the rest by None's id.

    Optimizers keep no record of that. So this builds the same optimizer on stand-in weights, whose
    names are their positions and whose axes all differ in size.
    """
    internals = libraries.of(model)
    weights = internals.optimized_weights(optimizer, model)
    stand_ins = [
        internals.stand_in(np.zeros(range(2, 2 + len(w.shape)), "float32"), f"owner{i}_", w)
        for i, w in enumerate(weights)
    ]
    probe = internals.fresh_optimizer(optimizer)
    internals.build_optimizer(probe, stand_ins)
    probed, real = map(internals.optimizer_variables, (probe, optimizer))
    if [len(each.shape) for each in probed] != [len(each.shape) for each in real]:
        return None
    slots = collections.defaultdict(list)
    for stand_in, variable in zip(probed, real, strict=True):
        match = re.search(r"owner(\d+)_", stand_in.name)
        owner = weights[int(match[1])] if match else None
        axes = [size - 2 for size in stand_in.shape]
        sizes = dict(enumerate(() if owner is None else owner.shape))
        if [sizes.get(axis) for axis in axes] != list(variable.shape):
            return None
        slots[id(owner)].append(_Slot(variable, axes))
    return slots
