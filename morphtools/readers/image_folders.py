"""Finds the images of a folder, and its splits and classes."""

import collections
import itertools
import os
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from morphtools._util import listing
from morphtools._util.listing import Folder
from morphtools.errors import MorphtoolsError, abridge
from morphtools.readers import split_names
from morphtools.readers.image_decoding import is_image_name

_MOST_CLASSES_SHOWN = 20


class Labelled(NamedTuple):
    """The paths of some images, and the index of each one's class."""

    paths: list[str]
    labels: np.ndarray


def images_in(folder: Folder) -> list[str]:
    """Returns the sorted paths of the images at every depth, each once however it is linked."""
    first: dict[Hashable, str] = {}
    for path in folder.paths():
        if _is_image(os.path.basename(path)):
            first.setdefault(listing.identity(path), path)
    return list(first.values())


def passed_over(folder: Folder) -> list[str]:
    """Returns a sentence on the files that are no images, and one on the folders left unread."""
    others = [path for path in folder.paths() if not _is_image(os.path.basename(path))]
    # Hidden files are the least likely to be missed.
    others.sort(key=lambda path: listing.is_hidden(os.path.basename(path)))
    unread = [path for each in folder.walk() for path in each.entries().unread]
    kinds = [
        (others, "file", "hidden or without an image's suffix"),
        (unread, "folder", "hidden or linking back up"),
    ]
    return [
        f"Passed over {len(paths):,} {noun}{'s' * (len(paths) > 1)}, {why}: "
        f"{_names([path.removeprefix(f'{folder.path}/') for path in paths])}."
        for paths, noun, why in kinds
        if paths
    ]


def by_class(root: Folder, count: int) -> tuple[Labelled, Labelled | None, list[str]]:
    """Returns the training images, the held-out ones if any, and sentences on what was found.

    Args:
        count: How many classes the model tells apart.
    """
    splits = _splits(root)
    train, *held_out = [_unwrapped(root.folders[name]) for name in splits] or [root]
    if len(train.folders) != count:
        raise MorphtoolsError(
            f"The model tells {count} classes apart, so {train.path} needs {count} "
            f"subfolders of images. Found {len(train.folders)}: {_names(list(train.folders))}."
        )
    if held_out and (odd := train.folders.keys() ^ held_out[0].folders.keys()):
        raise MorphtoolsError(
            f"{train.path} and {held_out[0].path} must hold the same "
            f"classes. They differ in: {_names(sorted(odd))}."
        )
    used: dict[Hashable, tuple[int, str]] = {}
    parts, repeats = zip(*(_labelled(each, used) for each in (train, *held_out)), strict=True)
    places = [
        f"{len(part.paths):,} {use} images in {folder.path}"
        for part, use, folder in zip(
            parts, ("training", "validation"), (train, *held_out), strict=False
        )
    ]
    classes = _names(list(train.folders), _MOST_CLASSES_SHOWN)
    notes = [f"Found {' and '.join(places)}, of {count} classes: {classes}.", *passed_over(root)]
    if repeats[-1]:
        notes.append(
            f"Left out of validation, as linked to training images: {_names(repeats[-1])}."
        )
    if unused := [path for path in images_in(root) if listing.identity(path) not in used]:
        tops = dict.fromkeys(path.removeprefix(f"{root.path}/").split("/")[0] for path in unused)
        notes.append(
            f"Passed over {len(unused):,} image{'s' * (len(unused) > 1)} in no class of those "
            f"folders: {_names(list(tops))}."
        )
    return parts[0], parts[1] if held_out and parts[1].paths else None, notes


def unlabelled(root: Folder) -> tuple[list[str], list[str]]:
    """Returns the images at any depth but for those of a held-out split, and what was found."""
    words = {name: split_names.parse(name)[0] for name in root.folders}
    train = [root.folders[name] for name, word in words.items() if word in split_names.TRAIN]
    has_splits = len(train) == 1 and not set(split_names.HELD_OUT).isdisjoint(words.values())
    folder = train[0] if has_splits else root
    paths = _some_images_in(folder)
    found = f"Found {len(paths):,} images in {folder.path}."
    return paths, [found, *passed_over(folder)]


def held_out(root: Folder) -> Folder:
    """Returns the folder of the held-out split, or the root if it has none."""
    words = {split_names.parse(name)[0]: folder for name, folder in root.folders.items()}
    is_split = not words.keys().isdisjoint(split_names.TRAIN)
    return next((words[word] for word in split_names.HELD_OUT if is_split and word in words), root)


def _is_image(name: str) -> bool:
    return is_image_name(name) and not listing.is_hidden(name)


def _names(names: list[str], most: int = 3) -> str:
    return abridge(names, most) or "none"


def _unwrapped(folder: Folder) -> Folder:
    """Skips the level that unpacking an archive adds, as in seg_train/seg_train."""
    while len(folder.folders) == 1 and (inner := next(iter(folder.folders.values()))).folders:
        folder = inner
    return folder


def _splits(root: Folder) -> list[str]:
    """Returns the names of the training folder and the held-out one, as far as there are such."""
    # Splits differ only in the word for the split, unlike the classes bullet_train and test_tube.
    families: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in root.folders:
        word, rest = split_names.parse(name)
        if word:
            families[rest].setdefault(word, name)
    for rest, family in sorted(families.items()):
        train, held_out = (
            [family[word] for word in words if word in family][:1]
            for words in (split_names.TRAIN, split_names.HELD_OUT)
        )
        is_sure = held_out or not rest or len(root.folders) == 1
        if train and is_sure and len(_unwrapped(root.folders[train[0]]).folders) > 1:
            return train + held_out
        if len(family) > 1:
            raise _not_classes(root, list(family.values()), "are named as splits are")
    nested = {
        name: set(_unwrapped(folder).folders)
        for name, folder in root.folders.items()
        if folder.folders
    }
    for (first, own), (second, other) in itertools.combinations(nested.items(), 2):
        if own & other and len(own | other) > 1:
            why = f"both hold {_names(sorted(own & other))}, as splits do"
            raise _not_classes(root, [first, second], why)
    return []


def _not_classes(root: Folder, names: list[str], why: str) -> MorphtoolsError:
    return MorphtoolsError(
        f"The folders {_names(names)} in {root.path} {why}, and are not taken for "
        "classes. Expected train/CLASS/IMAGE and val/CLASS/IMAGE, or CLASS/IMAGE."
    )


def _some_images_in(folder: Folder) -> list[str]:
    if not (paths := images_in(folder)):
        message = f"{folder.path} holds no image, such as a .jpg or .png file."
        raise MorphtoolsError(" ".join([message, *passed_over(folder)]))
    return paths


def _labelled(folder: Folder, used: dict[Hashable, tuple[int, str]]) -> tuple[Labelled, list[str]]:
    """Returns a split's own images, and those of an earlier one. `used` takes class and path."""
    own, repeats = {}, []
    for label, inner in enumerate(folder.folders.values()):
        for path in _some_images_in(inner):
            first_label, first_path = used.setdefault(listing.identity(path), (label, path))
            if first_label != label:
                raise MorphtoolsError(
                    f"{first_path} and {path} are one image, linked into two classes. Keep it in "
                    "one of them."
                )
            if first_path == path:
                own[path] = label
            else:
                repeats.append(path)
    return Labelled(list(own), np.array(list(own.values()))), repeats
