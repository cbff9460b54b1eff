"""Reads the splits of an .npz file, or the array of an .npy file."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from morphtools._util import files, size_limits
from morphtools._util.files import Location
from morphtools.errors import MorphtoolsError, abridge, first_line, sentence
from morphtools.keras_compat.protocols import Nest
from morphtools.readers import split_names
from morphtools.readers.model_ends import LABELS, Ends

_SPELLINGS = {"x": ("x", "images", "inputs", "features"), "y": ("y", "labels", "targets")}
# NumPy parses a header as Python, and zipfile knows neither passwords nor every compression.
_DAMAGE = (
    *(EOFError, MemoryError, OverflowError, SyntaxError, ValueError, tokenize.TokenError),
    *(NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error),
)

# x, and y if there is one. Either is a nest of arrays where the model has several.
Arrays = list[Nest]
# The names of the arrays of each.
_Names = list[list[str]]


def read(
    path: Location, parts: str = "xy", needs_training: bool = True, ends: Ends | None = None
) -> tuple[Arrays, Arrays | None, list[str]]:
    """Returns the training arrays, the held-out ones if any, and a sentence on any others.

    Args:
        parts: "xy", or "x" where labels are not needed, or "x?" to take them if there are any.
        needs_training: If not, a held-out split that is alone is returned in its place.
        ends: Those of the model, whose names the arrays may have.
    """
    ends = ends or Ends()
    with _opened(path) as file:
        names = list(file)
        train, held_out = (
            _named(path, names, words, parts, ends) or _usual(path, names, words, parts)
            for words in ((*split_names.TRAIN, ""), split_names.HELD_OUT)
        )
        if not train and not needs_training:
            train, held_out = held_out, []
        is_alone = len(names) == 1 and (parts != "xy" or names == [""])
        if is_alone and (len(ends.inputs) < 2 or ends.is_preprocessed):
            train, held_out = [names], []
        arrays = {name: np.asarray(file[name]) for part in train + held_out for name in part}
    if not train:
        raise _no_arrays(path, names, parts, ends)
    inputs = {name for each in (train, held_out) for part in each[:1] for name in part}
    takes_numbers = bool(ends.inputs) and all(e.dtype != "string" for e in ends.inputs)
    for name, array in arrays.items():
        may_be_text = name in inputs and (ends.is_preprocessed or not takes_numbers)
        if array.dtype.kind not in "biuf" + "SU" * may_be_text or not array.ndim:
            raise MorphtoolsError(
                f"{f'{name} in ' * bool(name)}{path} must hold numbers for each example, found "
                f"{array.dtype} of shape {array.shape}."
            )

    def nested(split: _Names) -> Arrays:
        found = [[arrays[name] for name in part] for part in split]
        pairs = zip((ends.x, ends.y), found, strict=False)
        return [pack(part) if len(part) > 1 else part[0] for pack, part in pairs]

    unused = [name for name in names if name not in arrays]
    note = f"Read {', '.join(arrays)} from {path}. Not used: {abridge(unused, 20)}."
    return nested(train), nested(held_out) or None, [note] if unused else []


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[Mapping[str, np.ndarray]]:
    """Yields the arrays by name. That of an .npy file has none, unless it has named fields."""
    try:
        with files.reworded(f"Cannot read {path}"), files.open_to_read(path) as source:
            is_single = source.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
            if not is_single and not zipfile.is_zipfile(source):
                raise MorphtoolsError(
                    "Expected an .npz, .npy, .csv, .tsv or .txt file, a folder of images or "
                    f"module:function as data, found {path}, which is no whole .npz or .npy file. "
                    "Write one with numpy.savez."
                )
            source.seek(0)
            if is_single:
                # Mapped, so that a header cannot claim more memory than the file has bytes.
                is_local = not files.is_remote(path)
                array = np.load(path, "r") if is_local else np.load(source, allow_pickle=False)
                yield {name: array[name] for name in array.dtype.names or ()} or {"": array}
                return
            with np.load(source, allow_pickle=False) as file:
                size_limits.check_archive(path, file.zip)
                yield file
    except MorphtoolsError:
        raise
    except _DAMAGE as error:
        raise MorphtoolsError(
            f"Cannot read the arrays of {path}: {sentence(first_line(error))} Write arrays of "
            "numbers to it with numpy.save or numpy.savez."
        ) from error


def _no_arrays(path: Location, names: list[str], parts: str, ends: Ends) -> MorphtoolsError:
    letters = parts.rstrip("?")
    usual = (" and ".join(f"{each}{end}" for each in letters) for end in ("_train", ""))
    expected = ", or ".join(usual)
    if len(ends.inputs) > 1:
        own = [each.name for each in ends.inputs] + list(letters[1:])
        expected = f"as the model's inputs are: {abridge(own, 10)}"
    found = "one with no name" if names == [""] else abridge(names, 10) or "none"
    return MorphtoolsError(f"Expected arrays named {expected}, in {path}. Found: {found}.")


def _named(
    path: Location, names: list[str], words: Sequence[str], parts: str, ends: Ends
) -> _Names:
    """Returns the first of these splits that has an array for each input, by that input's name."""
    if len(ends.inputs) == 1 and ends.inputs[0].name.lower() in _SPELLINGS["x"]:
        return []
    for word in words if ends.inputs else ():
        x = [_array_for(each.name, word, names) for each in ends.inputs]
        if not all(x):
            continue
        rest = [name for name in names if name not in x]
        y = [_array_for(each.name, word, rest) for each in ends.outputs]
        if not all(y) and len(y) == 1:
            y = [found for name in LABELS if (found := _array_for(name, word, rest))][:1] or y
        if parts == "xy" and not all(y):
            wanted = ["y"] if len(y) == 1 else [each.name for each in ends.outputs]
            missing = ", ".join(f"{name}_{word}".rstrip("_") for name in wanted)
            raise MorphtoolsError(f"{path} needs labels as {missing}. It has: {', '.join(names)}.")
        return [x, y] if parts != "x" and all(y) else [x]
    return []


def _array_for(name: str, word: str, names: list[str]) -> str:
    spellings = (f"{name}_{word}", f"{word}_{name}") if word else (name,)
    exact = [each for each in names if each in spellings]
    loose = [each for each in names if each.lower() in map(str.lower, spellings)]
    return (exact or loose or [""])[0]


def _usual(path: Location, names: list[str], words: Sequence[str], parts: str) -> _Names:
    if parts == "x?":
        has_labels = any(split_names.parse(name)[1] in _SPELLINGS["y"] for name in names)
        parts = "xy" if has_labels else "x"
    return [[name] for name in _split(path, names, words, parts)]


def _split(path: Location, names: list[str], words: Sequence[str], parts: str) -> list[str]:
    """Returns the names of the first of these splits that is whole."""
    for word in words:
        usual = [f"{part}_{word}".rstrip("_") for part in parts]
        found = []
        for part, wanted in zip(parts, usual, strict=True):
            spellings = [(word, each) for each in _SPELLINGS[part]]
            matches = [name for name in names if name.lower() == wanted]
            found.append(matches or [n for n in names if split_names.parse(n) in spellings])
        if all(found):
            if rivals := next((each for each in found if len(each) > 1), None):
                raise MorphtoolsError(f"{path} has both {' and '.join(rivals)}. Keep one of them.")
            return [each[0] for each in found]
        if any(name.lower() in usual for name in names):
            missing = usual[found.index([])]
            raise MorphtoolsError(f"{path} has no {missing}. It has: {', '.join(names)}.")
    return []
