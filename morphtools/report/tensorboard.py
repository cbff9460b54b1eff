"""Writes scalars for TensorBoard, which need not be installed."""

import contextlib
from collections.abc import Mapping

import tensorflow as tf

from morphtools._util import files


class Scalars:
    """A new event file in a folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        with self._errors():
            self._writer = tf.summary.create_file_writer(folder, 1000, flush_millis=10_000)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Writes each value under its name."""
        metadata = tf.compat.v1.SummaryMetadata(data_class="DATA_CLASS_SCALAR")
        metadata.plugin_data.plugin_name = "scalars"
        with self._errors(), self._writer.as_default(), tf.summary.record_if(True):
            for name, value in values.items():
                tf.summary.write(name, tf.constant(value, tf.float32), step, metadata)

    def flush(self) -> None:
        """Writes out what is waiting."""
        with self._errors():
            self._writer.flush()

    def close(self) -> None:
        """Ends the file. Its last scalars are not worth an error that would lose a model."""
        with contextlib.suppress(tf.errors.OpError):
            self._writer.close()

    def _errors(self) -> contextlib.AbstractContextManager[None]:
        return files.reworded(f"Cannot write to {self._folder}")
