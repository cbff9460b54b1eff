"""Lists all the files under a folder, local or in a bucket."""

import functools
import glob
import itertools
import os
import pathlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import tensorflow as tf

from morphtools._util import files, size_limits
from morphtools._util.files import Location
from morphtools.errors import MorphtoolsError


class Entries(NamedTuple):
    """What a folder holds.

    Attributes:
        names: Those of its files, sorted.
        folders: Its subfolders, by sorted name.
        unread: The paths of its hidden subfolders, and of its links that lead back up.
    """

    names: list[str]
    folders: dict[str, "Folder"]
    unread: list[str]


class Folder:
    """A folder that is listed on first use, since links can give one a vast number of paths."""

    def __init__(self, path: str, list_entries: Callable[[], Entries]) -> None:
        self.path, self.entries = path, functools.cache(list_entries)

    @property
    def folders(self) -> dict[str, "Folder"]:
        """Its subfolders, by sorted name."""
        return self.entries().folders

    def walk(self) -> list["Folder"]:
        """Returns this folder and all those under it, each once, by its shortest path."""
        found, seen = [self], {identity(self.path)}
        for folder in found:
            for inner in folder.folders.values():
                if (key := identity(inner.path)) not in seen:
                    seen.add(key)
                    found.append(inner)
        return found

    def paths(self) -> list[str]:
        """Returns the sorted paths of the files at every depth."""
        return sorted(f"{f.path}/{name}" for f in self.walk() for name in f.entries().names)


def identity(path: str) -> Hashable:
    """Returns the same value for all symbolic and hard links to one file or folder."""
    try:
        status = os.stat(path)
    except OSError:  # It is in a bucket, or a link to nothing.
        return path
    # Some network file systems number no files.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def is_hidden(name: str) -> bool:
    """Returns whether a name is of the kinds that file managers, notebooks and archives leave."""
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir"))


def read_tree(folder: Location) -> Folder:
    """Returns a folder to walk. Links are followed, but for those that would make a loop."""
    if not files.is_remote(folder):
        return Folder(str(folder), functools.partial(_local, str(folder), ()))
    with files.reworded(f"Cannot list {folder}"):
        return _remote(str(folder).rstrip("/"))


def _check_depth(path: str, depth: int) -> None:
    if depth > size_limits.FOLDER_DEPTH:
        raise MorphtoolsError(
            f"The folders under {path} are nested more than {size_limits.FOLDER_DEPTH} deep. Move "
            "their files up."
        )


def _local(path: str, above: tuple[pathlib.Path, ...]) -> Entries:
    found, above = Entries([], {}, []), (*above, pathlib.Path(os.path.realpath(path)))
    _check_depth(str(above[0]), len(above) - 1)

    def leads_up(link: str) -> bool:
        target = os.path.realpath(link)
        return any(each.is_relative_to(target) for each in above)

    with files.reworded(f"Cannot list {path}"):
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    for entry in entries:
        is_link = entry.is_symlink()
        if not (os.path.isdir(entry) if is_link else entry.is_dir()):
            found.names.append(entry.name)
        elif is_hidden(entry.name) or (is_link and leads_up(entry.path)):
            found.unread.append(entry.path)
        else:
            inner = functools.partial(_local, entry.path, above)
            found.folders[entry.name] = Folder(entry.path, inner)
    return found


def _remote(path: str) -> Folder:
    """Takes one listing for each depth. To ask what an entry is would take two requests."""
    entries: set[tuple[str, ...]] = set()
    for depth in itertools.count(1):
        found = tf.io.gfile.glob(glob.escape(path) + "/*" * depth)
        if not found:
            break
        _check_depth(path, depth - 1)
        entries.update(tuple(each.rstrip("/").split("/")[-depth:]) for each in found)

    def to_fill(*names: str) -> Folder:
        return Folder("/".join([path, *names]), lambda: Entries([], {}, []))

    parents = {entry[:-1] for entry in entries}
    folders: dict[tuple[str, ...], Folder] = {(): to_fill()}
    for entry in sorted(entries):
        if (parent := folders.get(entry[:-1])) is None:
            continue
        name = entry[-1]
        if entry not in parents:
            parent.entries().names.append(name)
        elif is_hidden(name):
            parent.entries().unread.append(f"{parent.path}/{name}")
        else:
            folders[entry] = parent.folders[name] = to_fill(*entry)
    return folders[()]
