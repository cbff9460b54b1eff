"""Keeps timings on disk."""

import contextlib
import hashlib
import json
import os
import pathlib
import platform
import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Literal

import pydantic

from morphtools._util import files
from morphtools.errors import MorphtoolsError

FORMAT, VERSION = "morphtools.timings", 1
_Seconds = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class _Stored(pydantic.BaseModel):
    format: Literal["morphtools.timings"]
    version: Literal[1]
    entries: dict[str, Annotated[list[_Seconds], pydantic.Field(min_length=1)]]


def digest(content: object) -> str:
    """Returns a short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


class Table:
    """Lists of numbers by name: in a file, or with no path in memory.

    It is a cache, so a file that cannot be read or written gets only a warning.

    Args:
        about: What the timings were taken on, for whoever reads the file.
    """

    def __init__(self, path: str | None, about: Mapping[str, str] | None = None) -> None:
        self._path, self._about = path, dict(about or {})
        self.entries: dict[str, list[float]] = {}
        try:
            self.entries = self._read()
        except MorphtoolsError as error:
            warnings.warn(f"{error} The timings are taken anew.", stacklevel=2)

    def add(self, entries: Mapping[str, list[float]]) -> None:
        """Stores entries, beside any that another process has stored since."""
        if all(self.entries.get(name) == numbers for name, numbers in entries.items()):
            return
        self.entries |= entries
        if self._path is None:
            return
        with contextlib.suppress(MorphtoolsError):
            self.entries = self._read() | self.entries
        content = {"format": FORMAT, "version": VERSION, "about": self._about}
        try:
            files.check_writable(os.path.dirname(self._path) or ".")
            files.write_json(self._path, content | {"entries": self.entries})
        except MorphtoolsError as error:
            self._path = None
            warnings.warn(
                f"{error} The timings are not kept. Set MORPHTOOLS_CACHE to another folder.",
                stacklevel=2,
            )

    def _read(self) -> dict[str, list[float]]:
        if self._path is None or not files.exists(self._path):
            return {}
        try:
            return _Stored.model_validate(files.read_json(self._path), strict=True).entries
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            reasons = {
                "version": f"has version {problem['input']!r}, and this morphtools reads up to 1",
                "entries": "has entries that are no times",
            }
            reason = reasons.get(str(next(iter(problem["loc"]), "")), "is no table of timings")
            raise MorphtoolsError(f"{self._path} {reason}.") from error


def cached(runtime: str, versions: Mapping[str, str]) -> Table:
    """Returns this machine's table for a runtime, in the user's cache folder."""
    about = {"runtime": runtime, **versions, **_machine()}
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("MORPHTOOLS_CACHE") or os.path.join(caches, "morphtools")
    name = f"timings-{digest([VERSION, about])}.json"
    return Table(os.path.join(os.path.expanduser(folder), name), about)


def _machine() -> dict[str, str]:
    processor = None
    with contextlib.suppress(OSError):
        text = pathlib.Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        found = re.findall(r"^(?:model name|model|CPU part)\s*: (.*)", text, re.M)
        processor = ", ".join(found)
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "host": platform.node(),
        "processor": f"{platform.machine()}, {processor or platform.processor()}",
        "cores": str(len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()),
    }
