"""Tells what a path holds, from its content."""

import dataclasses
import json
import pathlib
import zipfile
from typing import Any

import h5py

from morphtools._util import size_limits
from morphtools.errors import MorphtoolsError, first_line

_WEIGHTS_ONLY = (
    "holds only weights, and not the model that they belong to. Build the model, load the weights "
    "into it, and save it whole with model.save."
)


@dataclasses.dataclass(frozen=True)
class Found:
    """A saved model.

    Attributes:
        kind: "keras", "h5", "legacy" for a SavedModel with Keras layers, or "plain" for any other.
        is_tf_keras: Whether Keras 2 or tf_keras wrote it.
        config: For the first two kinds, the configs of the model and of how it was compiled.
    """

    kind: str
    is_tf_keras: bool = False
    config: tuple[Any, Any] = (None, None)


def detect(path: pathlib.Path, shown: str) -> Found:
    """Looks at a local file or folder, which messages call `shown`."""
    if path.is_dir():
        return _folder(path, shown)
    with path.open("rb") as file:
        start = file.read(8)
    try:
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


def damaged(shown: str, error: BaseException) -> MorphtoolsError:
    """Returns the error for a file that cannot be read to its end."""
    return MorphtoolsError(f"{shown} is cut short or damaged: {first_line(error)}")


def weights_only(shown: str) -> MorphtoolsError:
    """Returns the error for a file of weights."""
    return MorphtoolsError(f"{shown} {_WEIGHTS_ONLY}")


def _folder(path: pathlib.Path, shown: str) -> Found:
    names = {each.name for each in path.iterdir()}
    if names & {"saved_model.pb", "saved_model.pbtxt"}:
        is_legacy = "keras_metadata.pb" in names
        return Found("legacy" if is_legacy else "plain", is_legacy)
    if {"config.json", "metadata.json"} <= names:
        try:
            return _keras(*((path / n).read_bytes() for n in ("metadata.json", "config.json")))
        except (KeyError, ValueError) as error:
            raise damaged(shown, error) from error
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
        for name in ("metadata.json", "config.json"):
            size = archive.getinfo(name).file_size
            size_limits.check_size(f"{name} in {shown}", size, size_limits.JSON_BYTES)
        if (broken := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {broken} is wrong")
        return _keras(archive.read("metadata.json"), archive.read("config.json"))


def _keras(metadata: bytes, content: bytes) -> Found:
    config = json.loads(content)
    compiled = config.pop("compile_config", None)
    return Found("keras", json.loads(metadata)["keras_version"] < "3", (config, compiled))


def _h5(path: pathlib.Path, shown: str) -> Found:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise weights_only(shown)
        version = file.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else version
        model, compiled = (file.attrs.get(k, "null") for k in ("model_config", "training_config"))
        return Found("h5", version < "3", (json.loads(model), json.loads(compiled)))
