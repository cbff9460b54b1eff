"""Has Keras emit the same ops for a recurrent layer on every machine."""

import contextlib
import importlib
import threading
from collections.abc import Iterator

from morphtools.keras_compat import libraries

_LOCK = threading.RLock()


@contextlib.contextmanager
def without_cudnn(model: object) -> Iterator[None]:
    """Where a GPU is visible, Keras 3 runs an LSTM or a GRU as one op, which hides its products."""
    layers = libraries.sublayers(model) if libraries.is_layer(model) else []  # type: ignore[arg-type]
    # These would refuse to run without it.
    insisting = [vars(each) for each in layers if vars(each).get("use_cudnn") is True]
    # In some versions a function of the same name hides the module.
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    with _LOCK:
        # Not by each layer's option, since a function or a tf.Module does not list its layers.
        sees_gpu = libraries.attribute(rnn, "_is_gpu_available")
        vars(rnn)["_is_gpu_available"] = lambda: False
        try:
            for attributes in insisting:
                attributes["use_cudnn"] = False
            yield
        finally:
            vars(rnn)["_is_gpu_available"] = sees_gpu
            for attributes in insisting:
                attributes["use_cudnn"] = True
