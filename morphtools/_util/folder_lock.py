"""Lets one run at a time use a folder.

The lock is the operating system's, so it ends with its process, and no file shows it.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator

import filelock

from morphtools._util import files
from morphtools._util.files import Location
from morphtools.errors import MorphtoolsError

_held: set[int] = set()


@contextlib.contextmanager
def locked(*folders: Location | None) -> Iterator[None]:
    """Makes the folders, and holds them for the block. None stands for no folder.

    Raises:
        MorphtoolsError: Another run holds one, or it cannot be written to.
    """
    distinct = {files.canonical(each): each for each in folders if each is not None}
    with contextlib.ExitStack() as stack:
        for folder in distinct.values():
            files.check_writable(folder)
            _lock(folder, stack)
        yield


def _lock(folder: Location, stack: contextlib.ExitStack) -> None:
    with files.reworded(f"Cannot lock the folder {folder}"):
        descriptor = _opened(folder)
    _held.add(descriptor)
    stack.callback(_release, descriptor)
    # Some mounted file systems have no locks, and must still take a run.
    with contextlib.suppress(OSError):
        if not filelock.lock_descriptor(descriptor, blocking=False):
            raise MorphtoolsError(
                f"Another run is using {folder}. Wait for it to end, or choose another folder."
            )


def _opened(folder: Location) -> int:
    """For a folder that cannot be opened, a local file keeps out this machine's other runs."""
    if not files.is_remote(folder) and sys.platform != "win32":
        return os.open(folder, os.O_RDONLY)
    digest = hashlib.sha256(os.fsencode(files.canonical(folder))).hexdigest()[:32]
    return os.open(os.path.join(tempfile.gettempdir(), f"morphtools-{digest}.lock"), os.O_CREAT)


def _release(*descriptors: int) -> None:
    for descriptor in _held.intersection(descriptors):
        _held.remove(descriptor)
        os.close(descriptor)


if sys.platform != "win32":
    # A forked data loader can outlive a killed run, and would keep its lock.
    os.register_at_fork(after_in_child=lambda: _release(*_held))
