"""Reads a text file with one example on each line, or a table of texts and labels."""

import io
import re

import numpy as np

from morphtools._util import files
from morphtools.errors import MorphtoolsError

SUFFIXES = (".txt", ".text", ".tsv")
_LABEL = re.compile(r"\d+(\.0*)?")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_OTHER_SEPARATOR = re.compile(r'.*[,;]"?\d+"?|"?\d+"?[,;]\S.*')
_EXPECTED = "Expected a text, a tab and a whole number on each line, or the texts alone."


def read(path: files.Location) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the texts, and their labels if the file is a table."""
    lines = _lines(path)
    texts = list(lines.values())
    body = texts[1:] or texts  # The first line may be a header.
    if 2 * sum("\t" in line for line in body) > len(body):
        return _table(path, lines)
    if all(map(_OTHER_SEPARATOR.fullmatch, body)):
        raise MorphtoolsError(f"{path} has commas or semicolons between its columns. {_EXPECTED}")
    return np.array(texts, object), None


def _lines(path: files.Location) -> dict[int, str]:
    """Returns the lines that are not blank, stripped, by their numbers."""
    try:
        with files.reworded(f"Cannot read {path}"), files.open_to_read(path) as file:
            text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MorphtoolsError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from error
    if "\0" in text:
        raise MorphtoolsError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    lines = {at: line.strip() for at, line in enumerate(io.StringIO(text, None), 1) if line.strip()}
    if not lines:
        raise MorphtoolsError(f"{path} is empty. Expected one example on each line.")
    return lines


def _table(path: files.Location, lines: dict[int, str]) -> tuple[np.ndarray, np.ndarray]:
    rows = {at: list(map(_cell, line.split("\t"))) for at, line in lines.items()}
    first = min(rows)
    if len(rows) > 1 and not any(map(_LABEL.fullmatch, rows[first])):
        del rows[first]  # It names the columns.
    column = max((-1, 0), key=lambda i: sum(bool(_LABEL.fullmatch(r[i])) for r in rows.values()))
    for at, row in rows.items():
        if len(row) != 2 or not _LABEL.fullmatch(row[column]):
            raise MorphtoolsError(f"{path}, line {at}, reads {lines[at]!r}. {_EXPECTED}")
    texts = [row[column + 1] for row in rows.values()]
    return np.array(texts, object), np.array([int(float(row[column])) for row in rows.values()])


def _cell(text: str) -> str:
    # Not the csv module: in data sets that quote nothing, a text may open with a quotation mark.
    quoted = _QUOTED.fullmatch(text.strip())
    return (quoted[1].replace('""', '"') if quoted else text).strip()
