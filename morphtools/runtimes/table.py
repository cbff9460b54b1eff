"""Keeps timings on disk."""

import contextlib
import hashlib
import json
import math
import os
import pathlib
import platform
import re
import warnings
from collections.abc import Mapping
from typing import Any

from morphtools._util import files
from morphtools.errors import MorphtoolsError

FORMAT, VERSION = "morphtools.timings", 1


def digest(content: Any) -> str:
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
        content = files.read_json(self._path)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise MorphtoolsError(f"{self._path} is no table of timings.")
        if content.get("version") != VERSION:
            raise MorphtoolsError(
                f"{self._path} has version {content.get('version')!r}, and this morphtools reads "
                f"up to {VERSION}."
            )
        entries = content.get("entries")
        if not isinstance(entries, dict) or not all(map(_are_times, entries.values())):
            raise MorphtoolsError(f"{self._path} has entries that are no times.")
        return entries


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


def _are_times(numbers: Any) -> bool:
    is_list = isinstance(numbers, list) and bool(numbers)
    return is_list and all(type(n) in (int, float) and 0 <= n < math.inf for n in numbers)
