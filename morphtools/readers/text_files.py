"""Reads texts: one on each line, or a table of texts or pairs, with or without labels."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from morphtools._util import size_limits
from morphtools.data.arrays import Parts
from morphtools.errors import MorphtoolsError
from morphtools.readers import tables
from morphtools.readers.tables import Table

_LABEL = re.compile(r"(\d+)(\.0*)?")
_EXPECTED = "Expected a text or a pair of texts on each line, and at most one number as its label."
_LONGEST_NAME, _MOST_CLASSES, _SURE_ROWS = 24, 30, 20
# With this share of fractions the labels are scores. Fewer are slips among the numbers of classes.
_SCORES = 0.4


def read(table: Table) -> tuple[Parts, list[str]]:
    """Returns (x,) or (x, y), and sentences on what was found. The x of pairs is two arrays."""
    table = table.below_header() if _has_header(table) else table
    columns = range(len(table.columns))
    numeric = [index for index in columns if _is_numeric(table.columns[index])]
    if not (texts := [index for index in columns if index not in numeric]):
        raise MorphtoolsError(f"{table.path} holds numbers alone, and no texts. {_EXPECTED}")
    # A few labels can happen to count from 0.
    is_sure = len(numeric) > 1 or len(table.rows) > _SURE_ROWS or "" in table.header[:1]
    counters = [index for index in numeric if is_sure and table.counts_rows(index)][:1]
    labels = [index for index in numeric if index not in counters]
    top = next(iter(table.rows))
    if len(texts) > 2 or len(labels) > 1:
        found = f"Found {len(texts)} columns of texts and {len(labels)} of numbers"
        raise table.error(top, f"{_EXPECTED} {found}. Remove the others.")
    for index in texts:
        if len(texts) > 1 and _names_classes(table.columns[index], index == texts[-1]):
            raise table.error(
                top,
                f"Column {table.name(index)} seems to hold names of classes. Put their numbers in "
                "their place, or remove it. If it is half of a pair, give data as module:function.",
            )
        if "" in table.columns[index]:
            at = list(table.rows)[table.columns[index].index("")]
            raise table.error(at, f"Column {table.name(index)} is empty. Remove the row.")
    x = tuple(np.array(table.columns[index], object) for index in texts)
    parts = x if len(x) > 1 else x[0], *(_labels(table, index) for index in labels)
    if not table.separator:
        return parts, []
    what = "pairs of texts" if len(x) > 1 else "texts"
    source = f", with labels from column {table.name(labels[0])}" if labels else ""
    header = f" Its header is {', '.join(map(repr, table.header))}." if table.header else ""
    return parts, [f"Read {len(table.rows):,} {what} from {table.path}{source}.{header}"]


def _has_header(table: Table) -> bool:
    if table.has_default_header():
        return True
    if len(table.rows) < 2 or (len(table.first) == 1 and not table.separator):
        return False
    pairs = list(zip(table.first, table.below_header().columns, strict=True))
    pairs = pairs[table.first[0] == "" :]  # The index that pandas writes has no name.
    if over_numbers := [cell for cell, below in pairs if _is_numeric(below)]:
        are_short = all(len(cell.split()) <= 3 for cell, _ in pairs)
        return are_short and all(map(tables.is_name, over_numbers))
    # With no numbers to go by, single words above sentences are names.
    are_words = all(re.fullmatch(r"[\w.-]+", cell, re.ASCII) for cell, _ in pairs)
    return are_words and any(_share(below, _is_sentence) > 0.9 for _, below in pairs)


def _is_sentence(cell: str) -> bool:
    return " " in cell or not cell.isascii()


def _share(cells: Sequence[str], test: Callable[[str], object]) -> float:
    return sum(map(bool, map(test, cells))) / max(len(cells), 1)


def _is_numeric(cells: Sequence[str]) -> bool:
    return _share([each for each in cells if each], tables.is_number) >= 0.5 or not any(cells)


def _names_classes(cells: Sequence[str], is_last: bool) -> bool:
    """A query may also be short and repeated, but it comes before its passage."""
    names = set(cells)
    are_few = len(names) <= max(2, min(len(cells) // 2, _MOST_CLASSES))
    most_words = 3 if is_last and len(names) < len(cells) else 1
    return are_few and all(len(e) <= _LONGEST_NAME and len(e.split()) <= most_words for e in names)


def _labels(table: Table, column: int) -> np.ndarray:
    cells = table.columns[column]
    if _share(cells, lambda e: tables.is_number(e) and not _LABEL.fullmatch(e)) >= _SCORES:
        return table.numbers(column)
    labels = []
    for at, cell in zip(table.rows, cells, strict=True):
        if not (label := _LABEL.fullmatch(cell)):
            raise table.error(at, f"Expected the number of a class in column {table.name(column)}.")
        if len(label[1]) > size_limits.LABEL_DIGITS:
            raise MorphtoolsError(
                f"{table.path}, line {at}, has a label of {len(label[1]):,} digits, and the limit "
                f"is {size_limits.LABEL_DIGITS}. Number the classes from 0."
            )
        labels.append(int(label[1]))
    return np.array(labels)
