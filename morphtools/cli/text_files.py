"""Reads a text file with one example on each line."""

import io
import re

import numpy as np

from morphtools._util import files
from morphtools.errors import MorphtoolsError

SUFFIXES = (".txt", ".text", ".tsv")
_LABELLED = re.compile(r"(.*)\t *(\d+)")


def read(path: files.Location) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the texts, and the labels if every line ends in a tab and a whole number."""
    try:
        with files.reworded(f"Cannot read {path}"), files.open_to_read(path) as file:
            text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MorphtoolsError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from error
    if "\0" in text:
        raise MorphtoolsError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    lines = [line.strip() for line in io.StringIO(text, None) if line.strip()]
    if not lines:
        raise MorphtoolsError(f"{path} is empty. Expected one example on each line.")
    matches = [_LABELLED.fullmatch(line) for line in lines]
    # The first line may name the columns.
    if not all(matches[1:]) or not any(matches):
        return np.array(lines, object), None
    texts, labels = zip(*(match.groups() for match in matches if match), strict=True)
    return np.array([each.strip() for each in texts], object), np.array(labels, int)
