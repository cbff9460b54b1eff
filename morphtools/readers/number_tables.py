"""Reads a table whose columns are a model's inputs, and perhaps its labels."""

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from morphtools.data.arrays import Parts
from morphtools.errors import MorphtoolsError, abridge
from morphtools.readers import tables
from morphtools.readers.model_ends import LABELS, End, Ends
from morphtools.readers.tables import Table

Columns = list[int]
_FEWEST_SUMMED, _ROUNDING = 3, 0.01


def names_inputs(table: Table, ends: Ends) -> bool:
    """Returns whether the first row has the name of each of a model's inputs."""
    if not table.separator or len(table.rows) < 2 or not ends.inputs:
        return False
    header = table.below_header().header
    return all(_named(header, each.name, ends) for each in ends.inputs)


def read(table: Table, ends: Ends) -> tuple[Parts, list[str]]:
    """Returns (x,) or (x, y), and a sentence on which columns those are."""
    is_named = names_inputs(table, ends)
    if is_named or _has_header(table):
        table = table.below_header()
    if is_named:
        inputs = [_named(table.header, each.name, ends) for each in ends.inputs]
        labels = _named_labels(table, ends, [index for each in inputs for index in each])
    elif len(ends.inputs) > 1:
        missing = [e.name for e in ends.inputs if not _named(table.header, e.name, ends)]
        found = abridge(list(table.header or table.first), 10)
        raise MorphtoolsError(
            f"The model has several inputs, so {table.path} needs a header with their names: NAME, "
            "or NAME_0, NAME_1 and so on for one of several values. It lacks "
            f"{abridge(missing, 10)}, and starts with {found}."
        )
    else:
        inputs, labels = _unnamed(table, ends)
    shaped = itertools.zip_longest(inputs, ends.inputs)
    x = ends.x([_input(table, columns, end) for columns, end in shaped])
    _check_total(table, inputs, ends)
    y = [_stacked(table, each) if len(each) > 1 else table.numbers(each[0]) for each in labels]
    used = {index for each in (*inputs, *labels) for index in each}
    unused = [table.name(index) for index in range(len(table.first)) if index not in used]
    note = f"Read {len(table.rows):,} examples from {table.path}"
    if labels:
        names = [table.name(index) for each in labels for index in each]
        note += f", with labels from column {abridge(names, 5)}"
    note += f". Not used: column {abridge(unused, 20)}." if unused else "."
    return ((x, ends.y(y) if len(y) > 1 else y[0]) if y else (x,)), [note]


def _check_total(table: Table, inputs: Sequence[Columns], ends: Ends) -> None:
    """A spreadsheet's row of totals would be an example far larger than any other."""
    kinds = itertools.zip_longest(inputs, ends.inputs)
    columns = [i for own, end in kinds if end is None or end.dtype != tf.string for i in own]
    if not columns or len(table.rows) <= _FEWEST_SUMMED:
        return
    values = _stacked(table, columns)
    is_larger = np.abs(values[-1]) > np.abs(values[:-1]).max(0)
    if is_larger.any() and np.allclose(values[-1], values[:-1].sum(0), _ROUNDING, _ROUNDING):
        advice = (
            "It holds the sums of the rows above it. Remove it, or move it if it is an example."
        )
        raise table.error(next(reversed(table.rows)), advice)


def _has_header(table: Table) -> bool:
    """Among names, numbers can only count the columns. Any others are an example with a slip."""
    numbers = [cell for cell in table.first if tables.is_number(cell)]
    if not any(map(tables.is_name, table.first)):
        return table.has_default_header()
    return numbers in ([str(start + i) for i in range(len(numbers))] for start in (0, 1))


def _named(header: Sequence[str], name: str, ends: Ends) -> Columns:
    """Returns the column of this name, or those that are numbered after it, in that order."""
    others = {each.name for each in (*ends.inputs, *ends.outputs)} - {name}
    for flags in (0, re.IGNORECASE):
        pattern = re.compile(rf"{re.escape(name)}(?:[_. \[]?(\d+)\]?)?", flags)
        tried = ((i, pattern.fullmatch(e)) for i, e in enumerate(header) if e not in others)
        matches = {index: match for index, match in tried if match}
        if whole := [index for index, match in matches.items() if match[1] is None]:
            return whole
        if matches:
            return sorted(matches, key=lambda index: int(matches[index][1]))
    return []


def _named_labels(table: Table, ends: Ends, taken: Columns) -> list[Columns]:
    """Returns the columns of each output's labels, or nothing."""
    header = ["" if index in taken else name for index, name in enumerate(table.header)]
    found = [_named(header, each.name, ends) for each in ends.outputs]
    if found and all(found):
        return found
    found = [each for name in LABELS if (each := _named(header, name, ends))]
    # Columns such as y1 and y2 beside x1 and x2 are no labels, unless there is one for each output.
    sizes = {math.prod(size or 0 for size in each.shape) for each in ends.outputs}
    found = [e for e in found if header[e[0]].lower() in LABELS or len(e) in sizes]
    if len(found) > 1 or any(len({header[i] for i in each}) < len(each) for each in found):
        raise MorphtoolsError(
            f"{table.path} has several columns that are named as labels: "
            f"{', '.join(table.name(i) for each in found for i in each)}. Rename all but one."
        )
    return found if len(ends.outputs) < 2 else []


def _unnamed(table: Table, ends: Ends) -> tuple[list[Columns], list[Columns]]:
    """For a model with one input, which takes the columns in their order."""
    labels = _named_labels(table, ends, [])
    columns = [i for i in range(len(table.first)) if not any(i in each for each in labels)]
    shape = ends.inputs[0].shape if ends.inputs else (None,)
    width = None if None in shape else math.prod(size or 1 for size in shape)
    is_spare = width is not None and len(columns) > width
    if columns and (is_spare or "" in table.header[:1]) and table.counts_rows(columns[0]):
        del columns[0]
    has_labels = width is not None and len(columns) == width + 1 and not labels
    if has_labels and len(found := [i for i in columns if _holds_classes(table, i, ends)]) == 1:
        return [[i for i in columns if i not in found]], [found]
    if not columns or width not in (None, len(columns)):
        beside = f", beside the labels in column {table.name(labels[0][0])}" if labels else ""
        raise MorphtoolsError(
            f"The model takes {width or 'some'} values for each example, and {table.path} has "
            f"{len(columns)} columns{beside}: {abridge(list(map(table.name, columns)), 8)}. In a "
            "header, name the column of the labels `label` and no other so. Remove any that the "
            "model does not take."
        )
    return [columns], labels


def _holds_classes(table: Table, column: int, ends: Ends) -> bool:
    """Returns whether its values are the numbers of most of the model's classes, and no others."""
    if len(ends.outputs) != 1 or len(shape := ends.outputs[0].shape) != 1 or not ends.classifies:
        return False
    values, classes = np.unique(table.numbers(column)), max(shape[0] or 0, 2)
    is_varied = len(values) > max(1, min(classes, len(table.rows)) / 2)
    return is_varied and bool(np.isin(values, np.arange(classes)).all())


def _stacked(table: Table, columns: Columns) -> np.ndarray:
    return np.stack([table.numbers(index) for index in columns], 1)


def _input(table: Table, columns: Columns, end: End | None) -> np.ndarray:
    if end is None:
        return _stacked(table, columns).astype(float)
    if table.header and len({table.header[i] for i in columns}) < len(columns):
        raise MorphtoolsError(f"{table.path} has two columns of one name. Rename or remove one.")
    if end.dtype == tf.string:
        values = np.array([table.columns[index] for index in columns], object).T
    else:
        values = _stacked(table, columns)
        if end.dtype.is_integer and (odd := np.argwhere(values % 1 != 0)).size:
            at, name = list(table.rows)[odd[0, 0]], table.name(columns[odd[0, 1]])
            raise table.error(at, f"Input {end.name!r} takes whole numbers, in column {name}.")
        values = values.astype(float) if end.dtype.is_floating else values
    try:
        return values.reshape(len(values), *(size or -1 for size in end.shape))
    except ValueError as error:
        raise MorphtoolsError(
            f"Input {end.name!r} takes examples of shape {end.shape}, and {table.path} has "
            f"{len(columns)} columns for it. Give each value one: {end.name}_0, {end.name}_1 and "
            "so on."
        ) from error
