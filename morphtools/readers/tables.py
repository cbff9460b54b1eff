"""Splits a text file into rows and cells, and reads the numbers in them."""

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from morphtools._util import files, size_limits
from morphtools.errors import MorphtoolsError

SUFFIXES = (".csv", ".tsv", ".txt", ".text")
_SNIFFED_LINES = 1000
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_BESIDE_A_LABEL = re.compile(r'.*[,;]("?\d+"?| \d\d?)|"?\d+"?[,;]\S.*')
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "inf", "-inf"}
_TRUTHS = {"true": "1", "false": "0"}

# The cells of each row, by the number of its first line.
Rows = dict[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows that are all as wide.

    Attributes:
        separator: What stands between the cells, or "" if each line is one.
        header: The names of the columns, once the first row has been taken for them.
    """

    path: files.Location
    rows: Rows
    separator: str
    header: Sequence[str] = ()

    @property
    def first(self) -> list[str]:
        """The cells of the first row."""
        return next(iter(self.rows.values()))

    @functools.cached_property
    def columns(self) -> list[tuple[str, ...]]:
        """The cells of each column."""
        return list(zip(*self.rows.values(), strict=True))

    def below_header(self) -> "Table":
        """Returns the table whose header is this one's first row."""
        if len(self.rows) < 2:
            raise MorphtoolsError(f"{self.path} has a header, and no examples below it.")
        rows = dict(itertools.islice(self.rows.items(), 1, None))
        names = [self.first[0].removeprefix("#").strip(), *self.first[1:]]  # As savetxt writes it.
        return Table(self.path, rows, self.separator, names)

    def has_default_header(self) -> bool:
        """Returns whether the first row is 0, 1, 2 and so on, as pandas names columns."""
        cells = self.first[self.first[0] == "" :]
        return len(self.rows) > 1 < len(self.first) and cells == list(map(str, range(len(cells))))

    def ends_in_numbers(self) -> bool:
        """Returns whether the last row, which is no header, has nothing else."""
        return all(map(is_number, " ".join(next(reversed(self.rows.values()))).split()))

    def name(self, column: int) -> str:
        """Returns what to call a column in a message."""
        return repr(self.header[column]) if self.header and self.header[column] else f"{column + 1}"

    def counts_rows(self, column: int) -> bool:
        """Returns whether a column only numbers the rows, as the index that pandas writes does."""
        if self.header and re.fullmatch(r"(Unnamed: \d+)?", self.header[column]):
            return column == 0 < len(self.header) - 1
        cells = self.columns[column]
        counts = (map(str, itertools.count(start)) for start in (0, 1))
        return len(cells) > 2 and any(all(map(str.__eq__, cells, each)) for each in counts)

    def numbers(self, column: int) -> np.ndarray:
        """Returns a column's values, as integers if all are written so."""
        cells: Sequence[str] = self.columns[column]
        with contextlib.suppress(ValueError, OverflowError):
            return np.array(cells, np.int64)
        with contextlib.suppress(ValueError):
            if np.isfinite(values := np.array(cells, float)).all():
                return values
        commas = [each for each in cells if "," in each]
        # In 1,234 a comma may stand for thousands.
        is_decimal = self.separator != "," and not all(map(_GROUPED.fullmatch, commas))
        for at, cell in zip(self.rows, cells, strict=True):
            is_mixed = is_decimal and "." in cell and any(map(is_number, commas))
            if not is_number(cell) or ("," in cell and not is_decimal) or is_mixed:
                raise self.error(
                    at,
                    f"Expected a number such as 1234.5 in column {self.name(column)}, found "
                    f"{cell[:50]!r}. Write it so, or remove the row.",
                )
        return np.array([_TRUTHS.get(e.lower(), e.replace(",", ".")) for e in cells], float)

    def error(self, at: int, advice: str) -> MorphtoolsError:
        """Returns the error for a row."""
        return _error(self.path, at, self.separator.join(self.rows[at]), advice)


def is_number(cell: str) -> bool:
    """Returns whether a cell is written as a number or a truth value."""
    return bool(_NUMBER.fullmatch(cell))


def is_name(cell: str) -> bool:
    """Returns whether a cell above numbers names them, and does not stand for a missing one."""
    return cell.lower() not in _MISSING and any(map(str.isalpha, cell)) and not is_number(cell)


def read(path: files.Location, of_texts: bool) -> Table:
    """Reads a file with a row on each line. One `of_texts` may be prose, commas and all."""
    lines = _lines(path)
    with _long_cells():
        separator = _separator(lines[:_SNIFFED_LINES], of_texts, _has_suffix(path, ".csv"))
        if not separator:
            return Table(path, {at: [e.strip()] for at, e in enumerate(lines, 1) if e.strip()}, "")
        rows = _split(path, lines, separator)
    if not rows:
        raise MorphtoolsError(f"{path} is empty. Expected one example on each line.")
    width = collections.Counter(map(len, rows.values())).most_common(1)[0][0]
    for at, cells in rows.items():
        if len(cells) < width or any(cells[width:]):
            advice = (
                f"Expected {width} columns, as in most rows, found {len(cells)}. Remove titles and "
                "notes, and put quotation marks around a text that holds the separator."
            )
            raise _error(path, at, separator.join(cells), advice)
    used = [index for index in range(width) if any(cells[index] for cells in rows.values())]
    return Table(path, {at: [cells[i] for i in used] for at, cells in rows.items()}, separator)


def _error(path: files.Location, at: int, line: str, advice: str) -> MorphtoolsError:
    return MorphtoolsError(f"{path}, line {at}, reads {line.strip()[:200]!r}. {advice}")


def _has_suffix(path: files.Location, suffix: str) -> bool:
    return str(path).lower().endswith(suffix)


def _lines(path: files.Location) -> list[str]:
    content = files.read_bytes(path, size_limits.TEXT_BYTES)
    if b"\0" in content:
        raise MorphtoolsError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")

    def each_line() -> Iterator[str]:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
        return iter(functools.partial(text.readline, size_limits.LINE_LENGTH + 1), "")

    try:
        # In a pass of its own, so that a file which is refused takes no memory.
        for at, line in enumerate(each_line(), 1):
            if len(line) > size_limits.LINE_LENGTH or at > size_limits.TEXT_LINES:
                raise MorphtoolsError(
                    f"{path}, line {at:,}, is past the limit of {size_limits.TEXT_LINES:,} lines "
                    f"of {size_limits.LINE_LENGTH:,} characters. Give fewer or shorter examples."
                )
    except UnicodeDecodeError as error:
        raise MorphtoolsError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from error
    if not any(map(str.strip, lines := list(each_line()))):
        raise MorphtoolsError(f"{path} is empty. Expected one example on each line.")
    return lines


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    earlier = csv.field_size_limit(size_limits.TEXT_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(earlier)


def _separator(lines: list[str], of_texts: bool, is_csv: bool) -> str:
    """Returns the one that gives the most rows the same columns, or "" for lines of prose."""
    stripped = [each.strip() for each in lines if each.strip()]
    body = stripped[1:] or stripped  # The first line may be a header.
    if 2 * sum("\t" in each for each in body) > len(body):
        return "\t"
    shares = {}
    for separator in "\t;," if of_texts else "\t;, ":
        rows = list(csv.reader((each.lstrip("\t") for each in lines), delimiter=separator))
        rows = [[cell for cell in row if cell.strip()] for row in rows if "".join(row).strip()]
        # In prose a space follows each comma.
        may_be_prose = of_texts and not is_csv
        split = [r for r in rows if not (may_be_prose and any(c[0] == " " for c in r[1:]))]
        widths = collections.Counter(len(row) for row in split if len(row) > 1)
        shares[separator] = max(widths.values(), default=0) / max(len(rows), 1)
    best = max(shares, key=shares.__getitem__)
    if is_csv or not of_texts:
        return best if shares[best] > 0.25 else ","
    if 2 * sum(map(bool, map(_BESIDE_A_LABEL.fullmatch, body))) > len(body):
        return max(";,", key=lambda each: sum(each in line for line in body) + shares[each])
    return best if shares[best] >= 0.9 else ""


def _split(path: files.Location, lines: list[str], separator: str) -> Rows:
    if separator != "\t":
        return _parse(path, lines, separator, csv.QUOTE_MINIMAL)
    # Many tables with tabs quote nothing, and a text in them may open with a quotation mark.
    plain = _parse(path, lines, separator, csv.QUOTE_NONE)
    if len(set(map(len, plain.values()))) > 1:
        with contextlib.suppress(MorphtoolsError):
            return _parse(path, lines, separator, csv.QUOTE_MINIMAL)
    return {at: list(map(_unquoted, cells)) for at, cells in plain.items()}


def _parse(path: files.Location, lines: list[str], separator: str, quoting: int) -> Rows:
    given = map(str.strip, lines) if separator == " " else lines
    options = {"delimiter": separator, "quoting": quoting, "skipinitialspace": True, "strict": True}
    reader, rows, at = csv.reader(given, **options), {}, 1  # type: ignore[arg-type]
    try:
        for row in reader:
            if any(cells := [each.strip() for each in row]):
                rows[at] = cells
            at = reader.line_num + 1
    except csv.Error as error:
        advice = f"Its quotation marks do not pair up: {error}. Double those inside a quoted text."
        raise _error(path, at, lines[at - 1], advice) from error
    return rows


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell
