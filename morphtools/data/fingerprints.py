"""Short texts by which a resumed run knows that it has the same data."""

import hashlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from morphtools._util import client, tf_dataset_internals
from morphtools.data import arrays, contents, datasets
from morphtools.data.python_batches import PythonBatches


def of_arrays(parts: Any) -> str:
    """Covers every value of a nest of arrays."""
    leaves = [arrays.LazyArray.of(each) for each in keras.tree.flatten(parts)]
    digest = digest_of(block for each in leaves for block in each.contents())
    return f"{len(leaves[0]):,} examples with the digest {digest}"


def of_dataset(dataset: tf.data.Dataset) -> str:
    """Covers its shapes, and the tensors or file names that it starts from, in any order."""
    with client.scope():
        blocks = [_rows_in_any_order(each) for each in tf_dataset_internals.sources(dataset)]
    shapes = [getattr(each, "shape", None) for each in tf.nest.flatten(dataset.element_spec)]
    return f"a dataset with the digest {digest_of([*blocks, repr(shapes).encode()])}"


def of_first_batch(dataset: tf.data.Dataset) -> str | None:
    """Covers what a dataset's maps and generators make, or is None if that is random."""
    if tf_dataset_internals.is_shuffled(dataset):
        return None
    readings = (tf.nest.flatten(datasets.first_batches(dataset, 1), True) for _ in range(2))
    first, again = (digest_of(map(to_bytes, each)) for each in readings)
    return f"one with the digest {first}" if first == again else None


def of_stream(source: tf.data.Dataset | PythonBatches) -> tuple[str | None, str | None]:
    """Covers the examples of a pass, and the arrays that a `PyDataset` holds, in any order.

    Either is None where it would differ between two runs on the same data.
    """
    readings = map(contents.reading, contents.passes(source))
    (first, is_whole), held = next(readings), None
    if isinstance(source, PythonBatches):
        columns = (contents.reading(each, is_bounded=False)[0] for each in source.holdings())
        whole = [each for each in columns if len(each) >= max(len(first), 2)]
        held = digest_of(sorted(map(_in_any_order, whole))) if whole else None
        if any(len(each) > len(first) for each in whole):  # A pass may leave others out each time.
            return None, held
    elif not is_whole and tf_dataset_internals.is_shuffled(source):
        return None, None
    again = next(readings)[0]
    if not len(first) or first.shape != again.shape:
        return None, held
    if _in_any_order(first) != _in_any_order(again):  # Augmentation leaves the labels as they are.
        first = first[:, (first == again).all(0)]
    return digest_of([_in_any_order(first)]) if first.size else None, held


def digest_of(blocks: Iterable[bytes]) -> str:
    """Returns twelve hex digits."""
    hashed = hashlib.sha256()
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:12]


def to_bytes(tensor: tf.Tensor | None) -> bytes:
    """Returns the same bytes in any process, also for strings."""
    return b"" if tensor is None else arrays.to_bytes(np.asarray(tensor))


def _in_any_order(keys: np.ndarray) -> bytes:
    return keys[np.lexsort(keys.T)].tobytes()


def _rows_in_any_order(tensors: list[tf.Tensor]) -> bytes:
    """The order is left out, since a list of files is often shuffled before it is a dataset."""
    plain = [each for each in tensors if each.dtype not in (tf.variant, tf.resource)]
    columns = [tf.fingerprint(each if each.shape.rank else each[None]) for each in plain]
    if len({len(each) for each in columns}) == 1:
        columns = [tf.fingerprint(tf.concat(columns, 1))]
    return b"".join(np.sort(each.numpy().view(np.uint64), None).tobytes() for each in columns)
