"""Tells one run's files from all else in a folder of checkpoints.

A run draws a random token, and writes it to a marker file before anything else. The name of each
file that it writes there starts with that token, so even the part of one is known to be its own.
"""

import contextlib
import glob
import json
import os
import re
import tempfile
import uuid

import tensorflow as tf

from morphtools._util import files
from morphtools._util.files import Location
from morphtools.errors import MorphtoolsError

STATE_KEY = "run/.ATTRIBUTES/py_state"
READ_ERRORS = (tf.errors.OpError, IndexError, RuntimeError, ValueError)

_FORMAT, _VERSION = "morphtools.run", 1
_MARKER = re.compile(r"run-([0-9a-f]{16})\.json")
# TensorFlow's own list of the folder's checkpoints.
_LIST = "checkpoint"
_PARTS = r"(\.index|\.data-\d{5}-of-\d{5}|_temp)"
_MOST_MARKER_BYTES = 2**16


class CheckpointFolder:
    """A folder that holds at most one run. Making this object changes nothing there.

    Attributes:
        token: Is in the names of the run's files.
        is_claimed: Whether the run's marker is there. Version 1 of the checkpoints had none.
        is_foreign: Whether the list of checkpoints is someone else's, so no run can be kept here.
        outputs: For each output file, digests of the contents that the run may replace.
    """

    is_foreign: bool
    _listed: list[str]
    _unmarked: list[str]

    def __init__(self, path: Location) -> None:
        self.path = os.path.expanduser(path)
        self._copies: tempfile.TemporaryDirectory[str] | None = None
        self._read()

    @property
    def name(self) -> str:
        """The name of the run's checkpoints, without their numbers."""
        return f"run-{self.token}.ckpt"

    @property
    def resumes(self) -> bool:
        """Whether there is a checkpoint to go on from."""
        return bool(self._listed)

    def latest(self) -> str | None:
        """Returns a prefix by which TensorFlow can read the last checkpoint, if there is one."""
        return self._readable(self._listed[-1]) if self._listed else None

    def check(self) -> None:
        """Raises if a run here would replace someone else's list of checkpoints."""
        if self.is_foreign:
            raise MorphtoolsError(
                f"{self.path} cannot be used for the checkpoints of a shrink run: it is a file, or "
                f"its file {_LIST!r} lists no such run. Choose another folder."
            )

    def claim(self) -> None:
        """Writes the marker, with `outputs` as they are now."""
        files.check_writable(self.path)
        content = {"format": _FORMAT, "version": _VERSION, "token": self.token}
        content |= {"made_folder": self._made_folder, "outputs": self.outputs}
        files.write_json(self._marker, content | {"unmarked": self._unmarked})
        self.is_claimed = True

    def sweep(self, kept: list[str]) -> None:
        """Removes the run's checkpoints, and parts of ones, but for those with these prefixes."""
        names = "|".join([rf"{re.escape(self.name)}-\d+", *map(re.escape, self._unmarked)])
        own = re.compile(rf"({names}){_PARTS}|run-{self.token}\.json\.writing-[0-9a-f]{{32}}")
        staying = {os.path.basename(prefix) for prefix in kept}
        for name in files.names_in(self.path):
            if (found := own.fullmatch(name)) and found[1] not in staying:
                files.remove(files.join(self.path, name))

    def forget(self) -> None:
        """Removes the run's checkpoints, so that it starts anew."""
        if files.exists(listed := files.join(self.path, _LIST)) and not self.is_foreign:
            # First, so that the part of a checkpoint is never resumed.
            files.remove(listed)
        self.sweep([])
        self._listed, self._unmarked = [], []

    def clear(self) -> None:
        """Removes the run, and the folder too if the run made it and it holds nothing else."""
        self._read()
        self.forget()
        files.remove(self._marker)
        if self._made_folder:
            files.remove_if_empty(self.path)

    @property
    def _marker(self) -> Location:
        return files.join(self.path, f"run-{self.token}.json")

    def _read(self) -> None:
        listed = self._read_list()
        markers = filter(None, map(self._read_marker, files.names_in(self.path)))
        marker = max(markers, key=lambda each: each["token"] in "".join(listed), default={})
        self.is_claimed = bool(marker)
        self.token: str = marker.get("token", uuid.uuid4().hex[:16])
        self.outputs: dict[str, list[str]] = marker.get("outputs", {})
        self._unmarked = marker.get("unmarked", [])
        self._made_folder: bool = marker.get("made_folder", not files.exists(self.path))
        self._listed = listed if all(map(self._is_own, listed)) else []
        if self._listed and not marker:
            self._unmarked, self._made_folder = self._listed, True
        has_list = files.exists(files.join(self.path, _LIST))
        is_file = files.exists(self.path) and not files.is_folder(self.path)
        self.is_foreign = is_file or (has_list and not self._listed)

    def _read_marker(self, name: str) -> dict | None:
        if (found := _MARKER.fullmatch(name)) is None:
            return None
        try:
            content = json.loads(files.start_of(files.join(self.path, name), _MOST_MARKER_BYTES))
            if (content["format"], content["token"]) != (_FORMAT, found[1]):
                return None
            is_later = content["version"] > _VERSION
        except (KeyError, TypeError, ValueError):
            return None
        if is_later:
            raise MorphtoolsError(
                f"The run in {self.path} has version {content['version']} of the format, and this "
                f"morphtools reads up to {_VERSION}. Upgrade it."
            )
        return content

    def _read_list(self) -> list[str]:
        """Returns the names of the listed checkpoints, with the latest one last."""
        if b"model_checkpoint_path" not in files.start_of(files.join(self.path, _LIST)):
            return []
        with contextlib.suppress(*READ_ERRORS):
            if state := tf.train.get_checkpoint_state(self.path):
                paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
                if {files.canonical(os.path.dirname(each)) for each in paths} == {
                    files.canonical(self.path)
                }:
                    return list(dict.fromkeys(map(os.path.basename, paths)))
        return []

    def _is_own(self, name: str) -> bool:
        if name.startswith(f"{self.name}-") or name in self._unmarked:
            return True
        # Without a marker only the content shows it.
        with contextlib.suppress(*READ_ERRORS):
            reader = tf.train.load_checkpoint(self._readable(name))
            return not self.is_claimed and reader.has_tensor(STATE_KEY)
        return False

    def _readable(self, name: str) -> str:
        prefix = str(files.join(self.path, name))
        if glob.escape(prefix) == prefix:
            return prefix
        # TensorFlow takes the brackets of a path such as "run [1]" for a pattern.
        self._copies = self._copies or tempfile.TemporaryDirectory()
        for each in files.names_in(self.path):
            if each.startswith(f"{name}."):
                target = os.path.join(self._copies.name, each)
                tf.io.gfile.copy(files.join(self.path, each), target, overwrite=True)
        return os.path.join(self._copies.name, name)
