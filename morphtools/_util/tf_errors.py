"""Rewords TensorFlow's and Keras's errors."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from morphtools.errors import MorphtoolsError, cause_of, first_line


def reason(error: Exception) -> str:
    """Returns what went wrong in a user's step, without the stack that Keras puts around it."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
    if isinstance(error, tf.errors.OpError):
        return cause_of(error)
    is_wrapped = text.lstrip().startswith(("in user code", "Exception encountered"))
    return " ".join(text.split())[-400:] if is_wrapped else first_line(error)


@contextlib.contextmanager
def data_errors() -> Iterator[None]:
    """Rewords what TensorFlow raises on a label out of range, a broken image and the like."""
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        # What `LazyArray` raise comes back from tf.data as text.
        if own := re.search(r"\bMorphtoolsError: (.+)", error.message):
            raise MorphtoolsError(own[1]) from error
        if "tf2xla conversion failed" in error.message:
            op = re.search(r"on XLA_\w+: (\w+)", error.message)
            raise MorphtoolsError(
                f"XLA cannot compile the model's step: {f'the op {op[1]}' if op else 'an op'} is "
                "not supported. Replace it, or off a TPU compile the model with jit_compile=False."
            ) from error
        raise MorphtoolsError(
            f"The data could not be read, or does not fit the model: {cause_of(error)}"
        ) from error
