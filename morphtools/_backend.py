"""Refuses a Keras 3 backend other than TensorFlow."""

from morphtools.errors import MorphtoolsError

_BACKENDS = ("jax", "jaxlib", "torch", "openvino")


def check() -> None:
    """Imports Keras, and raises unless it runs on TensorFlow."""
    try:
        import keras
    except ModuleNotFoundError as error:
        if error.name not in _BACKENDS:
            raise
        backend = error.name
    else:
        backend = keras.backend.backend()
    if backend != "tensorflow":
        raise MorphtoolsError(
            f"morphtools needs Keras's tensorflow backend, found {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )
