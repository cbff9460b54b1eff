"""The layer that takes a factored one's place in a class, whose code may ask for its sizes."""

from typing import Any

import keras

from morphtools.keras_compat.protocols import Layer, Nest

_OF_FIRST = ("input_dim", "mask_zero", "tie_weights", "logit_soft_cap", "reverse_dtype")
_OF_SECOND = ("activation", "bias", "filters", "partial_output_shape", "units", "use_bias")
_PARTS = ("first", "second", "head")


class FactoredMixin:
    """Runs two thin layers in turn.

    Attributes:
        head: For a table that is also a head, what takes a hidden state to the table's rank.
    """

    LIBRARY: Any

    def __init__(
        self, first: Layer, second: Layer, head: Layer | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.first, self.second, self.head = first, second, head
        self.supports_masking = getattr(first, "supports_masking", False)

    def __getattr__(self, name: str) -> Any:
        if name == "output_dim" and hasattr(self.first, name):
            return self.second.kernel.shape[-1]
        if name in (*_OF_FIRST, *_OF_SECOND):
            return getattr(self.first if name in _OF_FIRST else self.second, name)
        return object.__getattribute__(self, name)

    def build(self, input_shape: Nest) -> None:
        self.built = True

    def call(self, inputs: Nest, reverse: bool = False) -> Nest:
        if not reverse:
            return self.second(self.first(inputs))
        if self.head is not None:
            return self.first(self.head(inputs), reverse=True)
        kernel = keras.ops.cast(keras.ops.transpose(self.second.kernel), inputs.dtype)
        return self.first(keras.ops.matmul(inputs, kernel), reverse=True)

    def compute_mask(self, inputs: Nest, mask: Nest = None) -> Nest:
        return self.first.compute_mask(inputs, mask) if self.supports_masking else None

    def compute_output_shape(self, input_shape: Nest, reverse: bool = False) -> Nest:
        if reverse:
            return (*input_shape[:-1], self.input_dim)
        return self.second.compute_output_shape(self.first.compute_output_shape(input_shape))

    def get_config(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in _PARTS}
        saved = {name: self.LIBRARY.saving.serialize_keras_object(parts[name]) for name in parts}
        return super().get_config() | saved  # type: ignore[misc]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FactoredMixin":
        parts = {name: cls.LIBRARY.saving.deserialize_keras_object(config[name]) for name in _PARTS}
        return cls(**config | parts)


@keras.saving.register_keras_serializable("morphtools")
class Factored(FactoredMixin, keras.layers.Layer):
    """That of Keras 3."""

    LIBRARY = keras

    def compute_output_spec(self, inputs: Nest, reverse: bool = False) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape, reverse)
        return keras.KerasTensor(shape, self.compute_dtype)
