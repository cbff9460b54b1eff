"""Reads JSON files, and writes files so that a reader sees the old or the new, never a part."""

import contextlib
import json
import os
import pathlib
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from morphtools.errors import MorphtoolsError


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a local path to write to, which becomes `path` if the block ends without an error."""
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, path.name)
        yield draft
        draft.replace(path)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes UTF-8 to any path that TensorFlow can reach."""
    path = os.path.expanduser(path)
    draft = f"{path}.writing-{uuid.uuid4().hex}"
    try:
        with tf.io.gfile.GFile(draft, "wb") as file:
            file.write(text.encode())
        tf.io.gfile.rename(draft, path, overwrite=True)
    except tf.errors.OpError as error:
        if tf.io.gfile.exists(draft):
            tf.io.gfile.remove(draft)
        raise MorphtoolsError(f"Cannot write {path}: {error.message}") from error


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    """Writes indented JSON."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: str | os.PathLike[str]) -> Any:
    """Reads JSON in UTF-8, UTF-16 or UTF-32, and refuses a repeated key."""
    path = os.path.expanduser(path)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} is repeated")
            found[key] = value
        return found

    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return json.loads(file.read(), object_pairs_hook=without_repeats)
    except tf.errors.OpError as error:
        raise MorphtoolsError(f"Cannot read {path}: {error.message}") from error
    except (ValueError, RecursionError) as error:
        raise MorphtoolsError(f"{path} is not valid JSON: {error}.") from error
