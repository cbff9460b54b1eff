"""Restores a `tf.train.Checkpoint` whole, or not at all."""

import collections
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from morphtools._util import client, json_state, tf_internals
from morphtools.errors import MorphtoolsError, first_line
from morphtools.keras_compat import libraries


def restore(checkpoint: tf.train.Checkpoint, path: str | os.PathLike[str]) -> None:
    """Restores a checkpoint, once it is known to hold exactly the state of these objects.

    `checkpoint.restore` skips what does not match, and in Keras 3 can hand one layer another's
    weights. In a v1 graph this uses the default session.

    Args:
        checkpoint: The objects. Models and optimizers must be built.
        path: A checkpoint's prefix, or a folder whose latest one to take.

    Raises:
        MorphtoolsError: Lists what differs. Nothing has been changed.
    """
    path = os.fspath(os.path.expanduser(path))
    if tf.io.gfile.isdir(path):
        path = tf.train.latest_checkpoint(path) or path
    try:
        reader, saved = tf.train.load_checkpoint(path), tf_internals.checkpoint_graph(path)
        problems = list(_compare(checkpoint, saved.nodes, reader))
        # Each tensor has a checksum, so reading all finds damage before anything is overwritten.
        for key, dtype in () if problems else reader.get_variable_to_dtype_map().items():
            if dtype != tf.variant:
                reader.get_tensor(key)
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        cause = first_line(error)
        raise MorphtoolsError(f"Cannot read a tf.train.Checkpoint at {path}: {cause}") from error
    if problems:
        raise json_state.mismatch(f"The checkpoint {path}", problems)
    status = checkpoint.restore(path, client.checkpoint_options()).expect_partial()
    if not tf.executing_eagerly():
        status.run_restore_ops()


def _compare(root: Any, nodes: Any, reader: Any) -> Iterator[str]:
    """Yields each difference between the objects and a checkpoint."""
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    # By the id of the object or the index of the node: the first path to it, and its partners.
    own: dict[int, tuple[str, set[int]]] = {}
    saved: dict[int, tuple[str, set[int]]] = {}
    for path, thing, index in _pairs(root, nodes):
        keys = {} if index is None else {a.name: a.checkpoint_key for a in nodes[index].attributes}
        variable = libraries.unwrapped(thing)
        is_variable = isinstance(variable, tf.Variable)
        is_own = is_variable or isinstance(thing, json_state.JsonState)
        key = keys.get("py_state" if isinstance(thing, json_state.JsonState) else "VARIABLE_VALUE")
        if path == "save_counter" or not (is_own or (thing is None and keys) or key):
            continue
        is_new = index not in own.get(id(variable), ("", set()))[1]
        partners = own.setdefault(id(variable), (path, set()))[1] if is_own else set()
        users = saved.setdefault(index, (path, set()))[1] if keys and index is not None else set()
        if not is_own or key is None or index is None or not is_new:
            continue
        partners.add(index)
        users.add(id(variable))
        if not is_variable:
            yield from (f"{path}: {each}" for each in thing.differences(reader.get_tensor(key)))
            continue
        found, expected = (
            (dtypes[key].name, *shapes[key]),
            (variable.dtype.base_dtype.name, *variable.shape),
        )
        if found != expected:
            yield f"{path}: {_describe(*found)} in the checkpoint, {_describe(*expected)} here"
    for path, partners in own.values():
        if len(partners) != 1:
            yield f"{path}: {'stands for several' if partners else 'not'} in the checkpoint"
    for path, users in saved.values():
        if len(users) != 1:
            yield f"{path}: {'would go to several here' if users else 'only in the checkpoint'}"


def _pairs(root: Any, nodes: Any) -> Iterator[tuple[str, Any, int | None]]:
    """Yields each path in the objects or the checkpoint, with what it leads to on either side."""
    queue: collections.deque[tuple[str, Any, int | None]] = collections.deque([("", root, 0)])
    seen = {}  # Holds on to the objects, some of which exist only for this walk.
    while queue:
        path, thing, index = queue.popleft()
        if (id(thing), index) in seen:
            continue
        seen[id(thing), index] = thing
        yield path, thing, index
        children = {} if thing is None else tf.train.TrackableView.children(thing)
        stored = {} if index is None else {c.local_name: c.node_id for c in nodes[index].children}
        for name in {**children, **stored}:
            queue.append((f"{path}/{name}".lstrip("/"), children.get(name), stored.get(name)))


def _describe(dtype: str, *shape: int) -> str:
    return f"{dtype} of shape {shape}"
