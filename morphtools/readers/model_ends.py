"""What a model takes and gives, by which the columns and arrays of a file are found."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from morphtools.data import labels, model_inputs
from morphtools.keras_compat.protocols import Model, Nest

# What a file may call the labels, besides the name of the model's output.
LABELS = ("y", "label", "labels", "target", "targets", "class")


class End(NamedTuple):
    """An input or an output. `shape` is that of one example."""

    name: str
    shape: tuple[int | None, ...]
    dtype: tf.DType


@dataclasses.dataclass(frozen=True)
class Ends:
    """The inputs and the outputs. A model that is code declares none.

    Attributes:
        is_preprocessed: Whether the data goes to a preprocessor, and not to the inputs.
        classifies: Whether it is known to tell classes apart.
    """

    inputs: Sequence[End] = ()
    outputs: Sequence[End] = ()
    is_preprocessed: bool = False
    classifies: bool = False
    _structures: tuple[Nest, Nest] = (None, None)

    @staticmethod
    def of(model: Model) -> "Ends":
        """Reads them off a model."""
        is_preprocessed = model_inputs.preprocessor(model) is not None
        if (given := model_inputs.declared(model)) is None:
            return Ends(is_preprocessed=is_preprocessed)
        made = getattr(model, "output", None)
        made = made if isinstance(made, Mapping) else list(model.outputs)
        inputs = _listed(given, [e.name.partition(":")[0] for e in keras.tree.flatten(given)])
        outputs = _listed(made, getattr(model, "output_names", None) or [model.layers[-1].name])
        is_wide = any((size or 0) > 1 for each in outputs for size in each.shape[-1:])
        has_loss = getattr(model, "loss", None) is not None
        classifies = labels.label_form(model) is not None if has_loss else is_wide
        return Ends(inputs, outputs, is_preprocessed, classifies, (given, made))

    @property
    def takes_texts(self) -> bool | None:
        """Whether all that the model is given is texts, or None if it does not say."""
        if self.is_preprocessed or not self.inputs:
            return None
        return all(each.dtype == tf.string for each in self.inputs)

    def x(self, arrays: Sequence[Nest]) -> Nest:
        """Nests an array for each input as the model takes them."""
        return _packed(self._structures[0], arrays)

    def y(self, arrays: Sequence[Nest]) -> Nest:
        """Nests an array for each output as the loss takes them."""
        return _packed(self._structures[1], arrays)


def _listed(structure: Nest, names: Sequence[str]) -> list[End]:
    tensors = keras.tree.flatten(structure)
    if isinstance(structure, Mapping) and len(structure) == len(tensors):
        kind: Any = type(structure)
        names = keras.tree.flatten(kind({key: key for key in structure}))
    pairs = zip(names, tensors, strict=False)
    return [End(name, tuple(each.shape[1:]), tf.as_dtype(each.dtype)) for name, each in pairs]


def _packed(structure: Nest, arrays: Sequence[Nest]) -> Nest:
    if len(arrays) == 1 and not isinstance(structure, Mapping):
        return arrays[0]
    packed = keras.tree.pack_sequence_as(structure, list(arrays))
    return dict(packed) if isinstance(packed, Mapping) else tuple(packed)
