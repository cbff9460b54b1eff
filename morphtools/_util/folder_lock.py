"""Lets one run at a time use a folder.

The lock is the operating system's, so it ends with its process, and no file shows it.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator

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
            if sys.platform != "win32":
                _lock(folder, stack)
        yield


def _lock(folder: Location, stack: contextlib.ExitStack) -> None:
    import fcntl

    with files.reworded(f"Cannot lock the folder {folder}"):
        descriptor = os.open(_stand_in(folder) if files.is_remote(folder) else folder, os.O_RDONLY)
    _held.add(descriptor)
    stack.callback(_release, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise MorphtoolsError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder."
        ) from error
    except OSError:
        pass  # Some mounted file systems have no locks, and must still take a run.


def _stand_in(folder: Location) -> str:
    """Returns a local folder to lock for a bucket's, which keeps out this machine's other runs."""
    digest = hashlib.sha256(os.fsencode(files.canonical(folder))).hexdigest()[:32]
    path = os.path.join(tempfile.gettempdir(), f"morphtools-lock-{digest}")
    os.makedirs(path, exist_ok=True)
    return path


def _release(*descriptors: int) -> None:
    for descriptor in _held.intersection(descriptors):
        _held.remove(descriptor)
        os.close(descriptor)


if sys.platform != "win32":
    # A forked data loader can outlive a killed run, and would keep its lock.
    os.register_at_fork(after_in_child=lambda: _release(*_held))
