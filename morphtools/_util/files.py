"""Reads JSON files, and writes files so that a reader sees the old or the new, never a part."""

import contextlib
import json
import os
import pathlib
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from morphtools._util import size_limits
from morphtools.errors import MorphtoolsError

# A local path, or one that only TensorFlow can reach, such as a bucket's.
Location = pathlib.Path | str


def join(folder: Location, name: str) -> Location:
    """Returns the path of something in a folder."""
    return folder / name if isinstance(folder, pathlib.Path) else tf.io.gfile.join(folder, name)


def canonical(path: Location) -> str:
    """Returns the same text for all paths to one file."""
    return str(path) if "://" in str(path) else os.path.realpath(path)


def check_writable(folder: Location) -> None:
    """Makes a folder, and raises unless a file can be written there."""
    probe = join(folder, f".writing-{uuid.uuid4().hex}")
    try:
        tf.io.gfile.makedirs(folder)
        with tf.io.gfile.GFile(probe, "wb") as file:
            file.write(b"")
        tf.io.gfile.remove(probe)
    except tf.errors.OpError as error:
        raise MorphtoolsError(f"Cannot write to the folder {folder}: {error.message}.") from error


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[pathlib.Path]:
    """Yields a local path to write to, which becomes `path` if the block ends without an error."""
    with tempfile.TemporaryDirectory() as folder:
        local = pathlib.Path(folder, os.path.basename(path))
        yield local
        with _drafting(path) as draft:
            tf.io.gfile.copy(local, draft, overwrite=True)


@contextlib.contextmanager
def _drafting(path: str | os.PathLike[str]) -> Iterator[str]:
    path = os.path.expanduser(path)
    draft = f"{path}.writing-{uuid.uuid4().hex}"
    try:
        yield draft
        tf.io.gfile.rename(draft, path, overwrite=True)
    except tf.errors.OpError as error:
        raise MorphtoolsError(f"Cannot write {path}: {error.message}") from error
    finally:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.remove(draft)


def remove_drafts(folder: Location, names: Sequence[str]) -> None:
    """Removes what a process that was killed while it wrote these files has left."""
    for name in tf.io.gfile.listdir(folder):
        if name.startswith(tuple(f"{each}.writing-" for each in names)):
            tf.io.gfile.remove(join(folder, name))


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes UTF-8 to any path that TensorFlow can reach."""
    with _drafting(path) as draft, tf.io.gfile.GFile(draft, "wb") as file:
        file.write(text.encode())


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
            size_limits.check_size(path, file.size(), size_limits.JSON_BYTES)
            return json.loads(file.read(), object_pairs_hook=without_repeats)
    except tf.errors.OpError as error:
        raise MorphtoolsError(f"Cannot read {path}: {error.message}") from error
    except MorphtoolsError:
        raise
    except json.JSONDecodeError as error:
        line = error.doc.splitlines()[error.lineno - 1 : error.lineno]
        near = "".join(line)[max(0, error.colno - 40) : error.colno + 20].strip()
        comma = re.search(r'("[^"]*"\s*:\s*\d+),(\d+)', near)
        advice = f" For a decimal point write {comma[1]}.{comma[2]}" if comma else ""
        raise MorphtoolsError(
            f"{path} is not valid JSON: {error}, near {near!r}.{advice}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise MorphtoolsError(f"{path} is not valid JSON: {error}.") from error
