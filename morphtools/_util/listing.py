"""Lists all the files under a folder, local or in a bucket."""

import dataclasses
import glob
import itertools
import os
import pathlib

import tensorflow as tf

from morphtools._util import files
from morphtools._util.files import Location


@dataclasses.dataclass
class Folder:
    """What a folder holds.

    Attributes:
        names: Those of its files, sorted.
        folders: Its subfolders, by sorted name.
        unread: The paths of its hidden subfolders, and of its links that lead back up.
    """

    path: str
    names: list[str] = dataclasses.field(default_factory=list)
    folders: dict[str, "Folder"] = dataclasses.field(default_factory=dict)
    unread: list[str] = dataclasses.field(default_factory=list)

    def walk(self) -> list["Folder"]:
        """Returns this folder and all those under it."""
        return [self, *(each for folder in self.folders.values() for each in folder.walk())]

    def paths(self) -> list[str]:
        """Returns the sorted paths of the files at every depth."""
        return sorted(f"{folder.path}/{name}" for folder in self.walk() for name in folder.names)


def is_hidden(name: str) -> bool:
    """Returns whether a name is of the kinds that file managers, notebooks and archives leave."""
    return name.startswith((".", "__MACOSX", "__pycache__", "@eaDir"))


def read_tree(folder: Location) -> Folder:
    """Lists a folder at every depth, following links but for those that would make a loop."""
    with files.reworded(f"Cannot list {folder}"):
        return _remote(str(folder).rstrip("/")) if files.is_remote(folder) else _local(str(folder))


def _local(path: str, above: tuple[pathlib.Path, ...] = ()) -> Folder:
    folder, above = Folder(path), (*above, pathlib.Path(os.path.realpath(path)))

    def leads_up(link: str) -> bool:
        return any(each.is_relative_to(os.path.realpath(link)) for each in above)

    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        is_link = entry.is_symlink()
        if not (os.path.isdir(entry) if is_link else entry.is_dir()):
            folder.names.append(entry.name)
        elif is_hidden(entry.name) or (is_link and leads_up(entry.path)):
            folder.unread.append(entry.path)
        else:
            folder.folders[entry.name] = _local(entry.path, above)
    return folder


def _remote(path: str) -> Folder:
    """Takes one listing for each depth. To ask what an entry is would take two requests."""
    entries: set[tuple[str, ...]] = set()
    for depth in itertools.count(1):
        found = tf.io.gfile.glob(glob.escape(path) + "/*" * depth)
        if not found:
            break
        entries.update(tuple(each.rstrip("/").split("/")[-depth:]) for each in found)
    parents = {entry[:-1] for entry in entries}
    folders: dict[tuple[str, ...], Folder] = {(): Folder(path)}
    for entry in sorted(entries):
        if (parent := folders.get(entry[:-1])) is None:
            continue
        name = entry[-1]
        if entry not in parents:
            parent.names.append(name)
        elif is_hidden(name):
            parent.unread.append(f"{parent.path}/{name}")
        else:
            folders[entry] = parent.folders[name] = Folder(f"{parent.path}/{name}")
    return folders[()]
