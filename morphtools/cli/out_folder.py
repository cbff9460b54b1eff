"""The folder that the command writes to, which can hold the user's own files as well."""

import contextlib
import hashlib
import itertools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence

from morphtools._util import files, folder_lock, tensorboard
from morphtools._util.files import Location, join
from morphtools.errors import MorphtoolsError
from morphtools.report import page
from morphtools.trainer.checkpoint_folder import CheckpointFolder

_CHECKPOINTS, _LOGS = "checkpoints", "tensorboard"


class OutFolder(contextlib.ExitStack):
    """Removes or replaces only the run's own files, and with `overwrite` those in `outputs`.

    As a context manager it ends its locks.

    Attributes:
        checkpoints: The run's folder, once `check` has found it.
    """

    checkpoints: CheckpointFolder

    def __init__(self, path: Location, outputs: Sequence[str], overwrite: bool) -> None:
        super().__init__()
        self._path = files.location(path)
        self._outputs, self._overwrite, self._has_begun = outputs, overwrite, False
        self.logs = join(self._path, _LOGS)
        self._place = hashlib.sha256(os.fsencode(files.canonical(self._path))).hexdigest()[:12]

    @property
    def tag(self) -> str:
        """Names the run, and this folder, in the names of its event files."""
        return f".{self.checkpoints.token}.{self._place}"

    @property
    def resumes(self) -> bool:
        """Whether a stopped run is to go on."""
        return self.checkpoints.resumes and not self._overwrite

    def lock(self) -> None:
        """Makes the folder, and raises if another run is using it."""
        self.enter_context(folder_lock.locked(self._path))

    def check(self) -> None:
        """Finds the run's checkpoints, and raises if an output may not be written."""
        self.checkpoints = self.find_checkpoints()
        if self.resumes and not self.checkpoints.is_claimed:
            self._adopt(self._written_by_version_1())
        self._check(self._outputs)

    def find_checkpoints(self) -> CheckpointFolder:
        """Returns the folder of a stopped run, or else the first one that a new run can use."""
        names = [
            n for n in files.names_in(self._path) if re.fullmatch(rf"{_CHECKPOINTS}(-\d+)?", n)
        ]
        for name in names:
            folder = CheckpointFolder(join(self._path, name))
            if not folder.is_foreign and (folder.is_claimed or folder.resumes):
                return folder
        spares = (f"{_CHECKPOINTS}-{number}" for number in itertools.count(2))
        paths = (join(self._path, name) for name in itertools.chain([_CHECKPOINTS], spares))
        return next(folder for folder in map(CheckpointFolder, paths) if not folder.is_foreign)

    def begin(self) -> None:
        """Marks the run as this folder's. Call it once the input is known to be good."""
        if self._has_begun:
            return
        if files.canonical(self.checkpoints.path) != files.canonical(self._path):
            self.enter_context(folder_lock.locked(self.checkpoints.path))
        if not self.resumes:
            self.checkpoints.forget()
            # The curves of the run that this one replaces would be drawn into its own.
            tag = f".{self._place}" if self._overwrite else self.tag
            for path in tensorboard.tagged_events(self.logs, tag):
                files.remove(path)
        if self._overwrite:
            self._adopt(self._outputs)  # The run may be resumed without the flag.
        self.checkpoints.claim()
        self._has_begun = True

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[pathlib.Path]:
        """Yields a local path, whose file becomes an output."""
        with files.replacing(join(self._path, name), self.checkpoints.token) as local:
            yield local
            self._check([name])  # Someone may have put a file there during the run.
            self.checkpoints.outputs.setdefault(name, []).append(files.digest(local))
            self.checkpoints.claim()

    def remove(self, name: str) -> None:
        """Removes an output that is to be replaced."""
        self._check([name])
        files.remove(join(self._path, name))

    def finish(self) -> None:
        """Removes what only an unfinished run needs."""
        for name in self._outputs:
            files.remove(files.draft_of(join(self._path, name), self.checkpoints.token))
        self.checkpoints.clear()

    def _adopt(self, names: Sequence[str]) -> None:
        for name in names:
            if (digest := self._digest(name)) is not None:
                self.checkpoints.outputs[name] = [digest]

    def _digest(self, name: str) -> str | None:
        path = join(self._path, name)
        is_file = files.exists(path) if files.is_remote(path) else os.path.isfile(path)
        return files.digest(path) if is_file else None

    def _written_by_version_1(self) -> list[str]:
        """It kept no digests, so only their content shows which outputs are its own."""
        own = [
            name
            for name in self._outputs
            if b'"format": "morphtools.' in files.start_of(join(self._path, name), 64)
            or page.is_report(join(self._path, name))
        ]
        # The demo's seed came before any checkpoint, and the model before the structure file.
        return [*own, "seed.keras", *["model.keras"] * ("structure.json" in own)]

    def _check(self, names: Sequence[str]) -> None:
        present = [name for name in names if files.exists(join(self._path, name))]
        if folders := [name for name in present if files.is_folder(join(self._path, name))]:
            raise MorphtoolsError(
                f"{self._path} already holds {', '.join(folders)} as a folder, which is never "
                "replaced. Move it, or choose another folder with --out."
            )
        if self._overwrite:
            return
        own = self.checkpoints.outputs
        if others := [n for n in present if n not in own or self._digest(n) not in own[n]]:
            advice = "Choose another folder with --out, or pass --overwrite."
            if self._has_begun or self.resumes:
                advice = "The unfinished run there did not write that. Move it, and the same "
                advice += "command goes on. Or pass --overwrite to start anew."
            raise MorphtoolsError(f"{self._path} already holds {', '.join(others)}. {advice}")
