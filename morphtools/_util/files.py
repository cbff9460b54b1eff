"""Reads JSON files, and writes files so that a reader sees the old or the new, never a part."""

import collections
import contextlib
import hashlib
import io
import json
import os
import pathlib
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

from morphtools._util import size_limits
from morphtools.errors import MorphtoolsError, sentence

# A local path, or one that only TensorFlow can reach, such as a bucket's.
Location = pathlib.Path | str


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Returns whether a path has a scheme, such as gs://."""
    return "://" in str(path)


def location(path: Location) -> Location:
    """Reads a path, which may start with ~. A bucket's stays text, since a Path would mangle it."""
    return str(path) if is_remote(path) else pathlib.Path(path).expanduser()


@contextlib.contextmanager
def reworded(failure: str) -> Iterator[None]:
    """Turns a file error into a `MorphtoolsError` that starts with `failure`."""
    try:
        yield
    except OSError as error:
        raise MorphtoolsError(f"{failure}: {sentence(error.strerror or error)}") from error
    except _op_errors() as error:
        raise MorphtoolsError(f"{failure}: {sentence(error.message)}") from error


def open_to_read(path: Location) -> IO[bytes]:
    """Opens a local or a remote file."""
    return _gfile().GFile(path, "rb") if is_remote(path) else open(path, "rb")


def join(folder: Location, name: str) -> Location:
    """Returns the path of something in a folder."""
    return folder / name if isinstance(folder, pathlib.Path) else _gfile().join(folder, name)


def canonical(path: Location) -> str:
    """Returns the same text for all paths to one file."""
    return str(path).rstrip("/") if is_remote(path) else os.path.realpath(path)


def check_writable(folder: Location) -> None:
    """Makes a folder, and raises unless a file can be written there."""
    probe = join(folder, f".writing-{uuid.uuid4().hex}")
    with reworded(f"Cannot write to the folder {folder}"):
        _gfile().makedirs(folder)
        with _gfile().GFile(probe, "wb") as file:
            file.write(b"")
        _gfile().remove(probe)


@contextlib.contextmanager
def replacing(path: Location, tag: str | None = None) -> Iterator[pathlib.Path]:
    """Yields a local path to write to, which becomes `path` if the block ends without an error.

    Args:
        tag: Makes `draft_of(path, tag)` the part that a killed process may leave.
    """
    with tempfile.TemporaryDirectory() as folder:
        local = pathlib.Path(folder, os.path.basename(path))
        yield local
        with _drafting(path, tag) as draft:
            _gfile().copy(local, draft, overwrite=True)


def draft_of(path: Location, tag: str) -> str:
    """Returns the name that a file has until it is whole."""
    return f"{path}.writing-{tag}"


@contextlib.contextmanager
def _drafting(path: str | os.PathLike[str], tag: str | None = None) -> Iterator[str]:
    path = os.path.expanduser(path)
    draft = draft_of(path, tag or uuid.uuid4().hex)
    try:
        with reworded(f"Cannot write {path}"):
            yield draft
            _gfile().rename(draft, path, overwrite=True)
    finally:
        with contextlib.suppress(*_op_errors()):
            _gfile().remove(draft)


def exists(path: Location) -> bool:
    """Returns whether a name is taken, if only by a link that leads nowhere."""
    return _gfile().exists(path) if is_remote(path) else os.path.lexists(path)


def is_folder(path: Location) -> bool:
    """Returns whether a path leads to a folder."""
    return _gfile().isdir(path) if is_remote(path) else os.path.isdir(path)


def names_in(folder: Location) -> list[str]:
    """Returns the names of what a folder holds, and none if there is no such folder."""
    if not is_folder(folder):
        return []
    with reworded(f"Cannot list {folder}"):
        names = _gfile().listdir(folder) if is_remote(folder) else os.listdir(folder)
    return sorted(name.rstrip("/") for name in names)


def start_of(path: Location, size: int = 4096) -> bytes:
    """Returns the first bytes of a file, and none if it is no file that can be read."""
    if not is_remote(path) and not os.path.isfile(path):
        return b""
    with contextlib.suppress(OSError, *_op_errors()), open_to_read(path) as file:
        return file.read(size)
    return b""


def read_bytes(path: Location, limit: int) -> bytes:
    """Returns a file's content, and stops with an error once that is past the limit."""
    content = io.BytesIO()
    with reworded(f"Cannot read {path}"), open_to_read(path) as file:
        while content.write(file.read(2**20)):
            size_limits.check_size(path, content.tell(), limit)
    return content.getvalue()


def digest(path: Location) -> str:
    """Returns a fingerprint of a file's content."""
    hashed = hashlib.sha256()
    with reworded(f"Cannot read {path}"), open_to_read(path) as file:
        while block := file.read(2**24):
            hashed.update(block)
    return hashed.hexdigest()


def remove(path: Location) -> None:
    """Removes a file, or a folder with all that it holds, if it is there."""
    with reworded(f"Cannot remove {path}"):
        if is_folder(path) and not os.path.islink(path):
            _gfile().rmtree(path)
        elif exists(path):
            _gfile().remove(path) if is_remote(path) else os.remove(path)


def remove_if_empty(folder: Location) -> None:
    """Removes a folder that holds nothing."""
    with contextlib.suppress(OSError, *_op_errors()):
        if not is_remote(folder):
            os.rmdir(folder)
        elif not _gfile().listdir(folder):
            _gfile().rmtree(folder)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes UTF-8 to any path that TensorFlow can reach."""
    with _drafting(path) as draft, _gfile().GFile(draft, "wb") as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: str | os.PathLike[str], content: object) -> None:
    """Writes indented JSON, with null for a number that is not finite."""
    finite = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_text(path, json.dumps(finite, indent=2, ensure_ascii=False) + "\n")


def read_json(path: str | os.PathLike[str]) -> Any:
    """Reads JSON in UTF-8, UTF-16 or UTF-32, and refuses a repeated key."""
    path = os.path.expanduser(path)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"the key {key!r} is repeated")
        return found

    text = read_bytes(path, size_limits.JSON_BYTES)
    too_deep = f"{path} is nested more than {size_limits.JSON_DEPTH} deep. Is it the right file?"
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise MorphtoolsError(too_deep) from None
    except json.JSONDecodeError as error:
        line = error.doc.splitlines()[error.lineno - 1 : error.lineno]
        near = "".join(line)[max(0, error.colno - 40) : error.colno + 20].strip()
        comma = re.search(r'("[^"]*"\s*:\s*\d+),(\d+)', near)
        advice = f" For a decimal point write {comma[1]}.{comma[2]}" if comma else ""
        raise MorphtoolsError(
            f"{path} is not valid JSON: {error}, near {near!r}.{advice}"
        ) from error
    except ValueError as error:
        raise MorphtoolsError(f"{path} is not valid JSON: {error}.") from error
    if _depth(content) > size_limits.JSON_DEPTH:
        raise MorphtoolsError(too_deep)
    return content


def _depth(content: object) -> int:
    depth, level = 0, [content]
    while nests := [each for each in level if isinstance(each, dict | list)]:
        level = [v for each in nests for v in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _gfile() -> Any:
    import tensorflow as tf  # Late, so that the command can name a mistake in a local file at once.

    return tf.io.gfile


def _op_errors() -> tuple[type[Any], ...]:
    tf = sys.modules.get("tensorflow")
    return () if tf is None else (tf.errors.OpError,)
