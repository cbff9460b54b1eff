"""Tells what a path holds, from its content."""

import dataclasses
import json
import pathlib
import shutil
import zipfile
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from morphtools._util import size_limits
from morphtools.errors import MorphtoolsError, first_line

# What each byte adds to the depth of JSON, as a signed byte.
_STEPS = bytes(((byte in b"[{") - (byte in b"]}")) % 256 for byte in range(256))
_CHUNK = 2**16


@dataclasses.dataclass(frozen=True)
class Found:
    """A saved model.

    Attributes:
        kind: "keras", "h5", "preset" for KerasHub's folder, "legacy" for a SavedModel with Keras
            layers, or "plain" for any other.
        is_tf_keras: Whether Keras 2 or tf_keras wrote it.
        config: For the first three kinds, the model's config.
        compile_config: How it was compiled.
    """

    kind: str
    is_tf_keras: bool = False
    config: Any = None
    compile_config: Any = None


def detect(path: pathlib.Path, shown: str) -> Found:
    """Looks at a local file or folder, which messages call `shown`."""
    start = b""
    if not path.is_dir():
        with path.open("rb") as file:
            start = file.read(8)
    try:
        if path.is_dir():
            return _folder(path, shown)
        if start.startswith(b"PK"):
            return _archive(path, shown)
        if start.startswith(b"\x89HDF"):
            return _h5(path, shown)
    except MorphtoolsError:
        raise
    except Exception as error:  # A damaged file surfaces as almost any type.
        raise damaged(shown, error) from error
    if not start:
        raise MorphtoolsError(f"{shown} is empty.")
    if path.suffix == ".index" or ".data-" in path.name:
        raise weights_only(shown)
    if start[4:] == b"TFL3":
        raise MorphtoolsError(f"{shown} is a TFLite model. Use the one that it was converted from.")
    raise MorphtoolsError(
        f"{shown} is not a model, or is damaged. Expected a .keras file, an .h5 file or a "
        "SavedModel folder."
    )


def parse_json(text: str | bytes, shown: str) -> Any:
    """Parses a model's JSON, unless it is nested too deeply."""
    check_depth(text, shown)
    return json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"))


def check_depth(text: str | bytes, shown: str) -> None:
    """Raises if JSON is nested past the limit. A parser would recurse before it could say so."""
    unescaped = tf.compat.as_bytes(text).replace(b"\\\\", b"").replace(b'\\"', b"")
    depth, was_in_string = 0, False
    for start in range(0, len(unescaped), _CHUNK):
        chunk = unescaped[start : start + _CHUNK]
        in_string = np.logical_xor.accumulate(np.frombuffer(chunk, np.uint8) == ord('"'))
        in_string ^= was_in_string
        steps = np.frombuffer(chunk.translate(_STEPS), np.int8) * ~in_string
        depths = depth + np.cumsum(steps, dtype=np.int32)
        if depths.max() > size_limits.JSON_DEPTH:
            raise MorphtoolsError(
                f"{shown} holds JSON that is nested past the limit of {size_limits.JSON_DEPTH} "
                "levels. Is it damaged?"
            )
        depth, was_in_string = depths[-1], in_string[-1]


def read_part(model: pathlib.Path | zipfile.Path, name: str, shown: str) -> bytes:
    """Reads a file that describes a model, from its folder or its archive."""
    with (model / name).open("rb") as file:
        content = file.read(size_limits.JSON_BYTES + 1)
    size_limits.check_size(f"{name} in {shown}", len(content), size_limits.JSON_BYTES)
    return content


def linked(source: pathlib.Path, name: pathlib.Path) -> pathlib.Path:
    """Gives a file or folder a second name. On Windows a link needs a privilege, so it copies."""
    try:
        name.symlink_to(source.resolve())
    except OSError:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, name)
    return name


def damaged(shown: str, error: BaseException) -> MorphtoolsError:
    """Returns the error for a file that cannot be read to its end."""
    return MorphtoolsError(f"{shown} is cut short or damaged: {first_line(error)}")


def weights_only(shown: str) -> MorphtoolsError:
    """Returns the error for a file of weights."""
    return MorphtoolsError(
        f"{shown} holds only weights, and not the model that they belong to. Build the model, load "
        "the weights into it, and save it whole with model.save."
    )


def _folder(path: pathlib.Path, shown: str) -> Found:
    names = {each.name for each in path.iterdir()}
    if names & {"saved_model.pb", "saved_model.pbtxt"}:
        is_legacy = "keras_metadata.pb" in names
        return Found("legacy" if is_legacy else "plain", is_legacy)
    if {"config.json", "metadata.json"} <= names:
        return _keras(path, shown)
    if not names:
        raise MorphtoolsError(f"{shown} is an empty folder.")
    if "checkpoint" in names or any(name.endswith(".index") for name in names):
        raise weights_only(shown)
    raise MorphtoolsError(f"{shown} is a folder with no saved_model.pb, so it is no SavedModel.")


def _archive(path: pathlib.Path, shown: str) -> Found:
    with zipfile.ZipFile(path) as archive:
        size_limits.check_archive(shown, archive)
        names = archive.namelist()
        if "config.json" not in names:
            if any(name.endswith((".npy", ".h5")) for name in names):
                raise weights_only(shown)
            raise MorphtoolsError(f"{shown} is a zip archive, but holds no Keras model.")
        found = _keras(zipfile.Path(archive), shown)
        if (broken := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {broken} is wrong")
        return found


def _keras(model: pathlib.Path | zipfile.Path, shown: str) -> Found:
    metadata, config = (
        parse_json(read_part(model, name, shown), shown)
        for name in ("metadata.json", "config.json")
    )
    is_preset = isinstance(model, pathlib.Path) and (
        "keras_hub_version" in metadata or "keras_nlp_version" in metadata
    )
    if is_preset and (model / "task.json").exists():
        config = parse_json(read_part(model, "task.json", shown), shown)
    if not isinstance(config, dict) or not isinstance(config.get("config"), dict):
        raise ValueError("its config.json describes no model")
    compiled = config.pop("compile_config", None)
    if is_preset:
        return Found("preset", config=config)
    return Found("keras", metadata["keras_version"] < "3", config, compiled)


def _h5(path: pathlib.Path, shown: str) -> Found:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise weights_only(shown)
        defaults = {"keras_version": "2", "model_config": "null", "training_config": "null"}
        version, *configs = (tf.compat.as_text(file.attrs.get(*each)) for each in defaults.items())
        return Found("h5", version < "3", *(parse_json(each, shown) for each in configs))
