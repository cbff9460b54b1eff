"""Writes scalars for TensorBoard, which need not be installed."""

import contextlib
from collections.abc import Iterator, Mapping

import tensorflow as tf

from morphtools._util import client, files


class Scalars:
    """A new event file in a folder, with `tag` in its name."""

    def __init__(self, folder: str, tag: str = "") -> None:
        self._folder = folder
        with self._writing():
            self._writer = tf.summary.create_file_writer(folder, 1000, 10_000, f"{tag}.v2")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Writes each value under its name."""
        metadata = tf.compat.v1.SummaryMetadata(data_class="DATA_CLASS_SCALAR")
        metadata.plugin_data.plugin_name = "scalars"
        with self._writing(), self._writer.as_default(), tf.summary.record_if(True):
            for name, value in values.items():
                tf.summary.write(name, tf.constant(value, tf.float32), step, metadata)

    def flush(self) -> None:
        """Writes out what is waiting."""
        with self._writing():
            self._writer.flush()

    def close(self) -> None:
        """Ends the file. Its last scalars are not worth an error that would lose a model."""
        with contextlib.suppress(tf.errors.OpError), client.scope():
            self._writer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with files.reworded(f"Cannot write to {self._folder}"), client.scope():
            yield


def tagged_events(folder: files.Location, tag: str) -> list[files.Location]:
    """Returns the event files that `Scalars` wrote into a folder with this tag."""
    names = [name for name in files.names_in(folder) if name.endswith(f"{tag}.v2")]
    paths = [files.join(folder, name) for name in names if name.startswith("events.out.tfevents.")]
    return [path for path in paths if b"brain.Event:" in files.start_of(path)]
