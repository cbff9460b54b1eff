"""One function of a SavedModel that holds no Keras layers."""

from typing import Any

import tensorflow as tf

from morphtools.errors import MorphtoolsError, look_up


class SavedFunction:
    """A signature, with the loaded objects that keep its variables alive.

    It can be called, profiled, checked and regularized. With no layers, it cannot be rebuilt.

    Attributes:
        loaded: What `tf.saved_model.load` returned.
        function: The concrete function.
    """

    def __init__(self, loaded: Any, origin: str, signature: str | None = None) -> None:
        self.loaded = loaded
        signatures = dict(loaded.signatures)
        if signature is None and len(signatures) == 1:
            (signature,) = signatures
        elif signature is None and "serving_default" in signatures:
            signature = "serving_default"
        if signature is not None:
            self.name, self.function = signature, look_up("signature", signature, signatures)
            return
        traces: Any = getattr(getattr(loaded, "__call__", None), "concrete_functions", ())  # noqa: B004
        if signatures or len(traces) != 1:
            raise MorphtoolsError(
                f"{origin} has the signatures {sorted(signatures)}, and no serving_default. "
                + (
                    "Choose one with signature or --signature."
                    if signatures
                    else "Save it with one."
                )
            )
        self.name, self.function = "__call__", traces[0]

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that the function reads."""
        return list(self.function.variables)

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        """Those of them that are trainable."""
        return [each for each in self.variables if each.trainable]

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Runs it on inputs in the order of their names. A single output comes back bare."""
        positional, specs = self.function.structured_input_signature
        if positional:
            return self.function(*map(tf.convert_to_tensor, inputs), **named)
        given = dict(zip(sorted(specs), inputs, strict=False)) | named
        outputs = self.function(
            **{
                name: tf.convert_to_tensor(value, specs[name].dtype if name in specs else None)
                for name, value in given.items()
            }
        )
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs
