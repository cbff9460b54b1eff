"""Applies a plan to a copy of a Keras model. The original is never changed."""

import numpy as np

from morphtools._util import lineage
from morphtools.errors import MorphtoolsError, OutOfMemoryError, RebuildError, first_line
from morphtools.graph.flat import Shape
from morphtools.keras_compat import libraries
from morphtools.keras_compat.protocols import Layer, Model, RenamedError, Variable
from morphtools.surgery import editor, record
from morphtools.surgery.editor import Editor
from morphtools.surgery.plan import Edit, Plan, addresses
from morphtools.surgery.weight_slices import Kept, take


class Binding:
    """A plan with its addresses looked up in one model.

    Attributes:
        edits: By the id of each layer.
    """

    def __init__(self, plan: Plan, root: Layer) -> None:
        self.layers = addresses(root)
        self.edits: dict[int, Edit] = {}
        self._kept: dict[int, Kept] = {}
        for address, edit in plan.edits.items():
            layer = self.layers.get(address)
            weights = dict(
                enumerate(libraries.own_weights(layer) if layer and edit.weights else ())
            )
            shapes = {index: tuple(weight.shape) for index, weight in weights.items()}
            if layer is None or any(shapes.get(i) != old for i, (old, _) in edit.weights.items()):
                raise MorphtoolsError(
                    f"The class {type(root).__name__} now builds other layers than those that "
                    f"were cut: its {address.partition(':')[0]} is missing, or has other weights. "
                    "Its get_config must hold all the arguments that settle its widths."
                )
            self.edits[id(layer)] = edit
            for index, axes in plan.indices.get(address, {}).items():
                key = id(libraries.unwrapped(weights[index]))
                self._kept[key] = {axis: np.array(at, np.intp) for axis, at in axes.items()}

    def kept(self, weight: Variable) -> Kept:
        """Returns the part that stays of one of the original's weights."""
        return self._kept.get(id(libraries.unwrapped(weight)), {})

    def copy(self, layer: Layer) -> Editor:
        """Copies the model, or one of its layers, with the weights that stay."""

        def values(weight: Variable, shape: Shape) -> np.ndarray:
            part = take(np.asarray(weight.numpy()), self.kept(weight))
            return (
                part if part.shape == shape else np.zeros([size or 0 for size in shape], part.dtype)
            )

        return editor.edited(layer, self.edits, values)


class Surgery:
    """A plan that has been applied.

    Attributes:
        model: The smaller model. If the original is compiled so is this, with a new optimizer.
        plan: With the attributes that followed the cut, so that a replay asks no class for them.
        twins: Each weight that was carried over, with its copy.
    """

    def __init__(self, original: Model, plan: Plan, binding: Binding, made: Editor) -> None:
        self.plan, self.editor, self.kept = plan, made, binding.kept
        self.model: Model = made.result
        own = set(map(id, libraries.weights_of(self.model)))
        pairs = ((weight, self.copy_of(weight)) for weight in libraries.weights_of(original))
        self.twins: list[tuple[Variable, Variable]] = [(a, b) for a, b in pairs if id(b) in own]
        self._scales: dict[int, np.ndarray] = {}
        self._shifts: dict[int, np.ndarray] = {}

    def copy_of(self, part: editor.Part) -> editor.Part:
        """Returns what one of the original's layers or weights has become."""
        return self.editor.copies[id(part)]

    def scale(self, weight: Variable, factors: np.ndarray) -> None:
        """Multiplies the copy of one of the original's weights, before any other change to it."""
        key = id(libraries.unwrapped(weight))
        self._scales[key] = self._scales.get(key, 1) * factors
        self.copy_of(weight).assign(self.carried(weight))

    def shift(self, weight: Variable, change: np.ndarray) -> None:
        """Adds to the copy of one of the original's weights, before any refit."""
        self._shifts[id(libraries.unwrapped(weight))] = change
        self.copy_of(weight).assign(self.carried(weight))

    def carried(self, weight: Variable) -> np.ndarray:
        """Returns one of the original's weights as it was cut and corrected, before any refit."""
        values = self.scaled(weight, take(weight.numpy(), self.kept(weight)))
        change = self._shifts.get(id(libraries.unwrapped(weight)))
        return values if change is None else (values + change).astype(values.dtype)

    def scaled(self, weight: Variable, values: np.ndarray) -> np.ndarray:
        """Scales an array as the copy of one of the original's weights was."""
        factors = self._scales.get(id(libraries.unwrapped(weight)))
        return values if factors is None else (values * factors).astype(values.dtype)


def apply(plan: Plan, original: Model) -> Surgery:
    """Returns the copy that a plan describes. Each class in it carries its part of the plan."""
    binding = Binding(plan, original)
    try:
        made = binding.copy(original)
    except (OutOfMemoryError, RenamedError):
        raise
    except Exception as error:  # The user's code may fail in any way.
        raise failure(original, first_line(error)) from error
    record.write(original, made)
    edits = {address: made.edits[id(binding.layers[address])] for address in plan.edits}
    lineage.note(made.result, original, plan := plan.changed(edits=edits))
    return Surgery(original, plan, binding, made)


def copy(model: Model) -> Surgery:
    """Copies a model as it is."""
    return apply(Plan(), model)


def failure(model: Model, cause: str) -> RebuildError:
    """Returns the error for a cut that cannot be made."""
    return RebuildError(
        f"Model {model.name!r} cannot be copied at the chosen widths: {cause}. Leave that layer "
        "whole with keep=[name]."
    )
