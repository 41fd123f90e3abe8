"""Text tables as people save them. The first lines show the layout, and pandas reads the rest."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from fastdil.workflow.data.record import Decimal
from fastdil.workflow.recordings.workbooks import workbook_text
from fastdil.workflow.reporting import InputError, quoted

# How much of a file shows its layout. The later half of these lines must lie below any title and header.
_LEAST_HEAD_LINES, _MORE_HEAD_LINES, _HEAD_CHARACTERS = 20, 400, 100_000

MISSING = {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "inf", "-inf"}

_SPACES = " "  # as a separator: any run of them
_NUMBER = re.compile(r"[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_TIME = re.compile(
    r"(\d{1,4}[-./]\d\d?[-./]\d{2,4}(T|,? ))?\d+:\d\d[\d:.,]* ?(Z|UTC|GMT|[AaPp][Mm]|[-+][\d:]+)?"
)

# By mark: a number with decimals, one that could as well group thousands, and one that surely groups them.
_OTHER_MARK = {".": ",", ",": "."}
_GAP = "[ '\xa0\u202f]"
_DECIMALS = {mark: rf"[-+]?\d*[{mark}]\d+(?:[eE][-+]?\d+)?" for mark in ".,"}
_THOUSANDS = {mark: rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}" for mark in ".,"}
_GROUPED = {
    mark: rf"[-+]?\d{{1,3}}(?:(?:[{other}]\d{{3}})+(?:[{mark}]\d+|[{other}]\d{{3}})"
    rf"|(?:{_GAP}\d{{3}})+(?:[{mark}]\d+)?)"
    for mark, other in _OTHER_MARK.items()
}

_DOUBTFUL_MARK = "could have decimals or thousands; name the decimal mark with --decimal point or comma"
_OPEN_QUOTE = 'has a " that is not closed, so the rows below it would be lost; delete it, or close it'

Row = list[str]


class Header(NamedTuple):
    names: Row | None
    first_row: int  # the index of the first row of data
    individuals: Row | None = None  # under DeepLabCut's header, whose each column is


def is_value(cell: str) -> bool:
    """A number or a time."""
    return bool(_NUMBER.fullmatch(cell) or _TIME.fullmatch(cell))


def words_of(name: str) -> list[str]:
    """'startTime (ms)' gives start, time and ms."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@dataclass
class Table:
    path: Path
    names: Row  # without a header, the columns' numbers from 1
    has_header: bool
    cells: pd.DataFrame  # rows and columns are numbered from 0
    separator: str | None = None  # None for a single column
    decimal: str = "."
    is_decimal_sure: bool = True  # so that the other mark can only group thousands
    lines_above: int | None = None  # None if the file is not text
    individuals: Row | None = None  # in a table of tracked points, whose each column is

    def where(self, row: int) -> str:
        """The file and line of a row, for a message."""
        if self.lines_above is None:
            return f"{self.path}, row {row + 1}"
        with open_table(self.path) as file:
            rows = _rows(islice(file, self.lines_above, None), self.separator)
            lines = (line for line, cells in rows if len(cells) > 1 or any(cells) or not self.separator)
            return f"{self.path}, line {self.lines_above + next(islice(lines, row, None), 0) + 1}"

    def refusal(self, column: int, wrong: np.ndarray, cause: str) -> InputError:
        """For the first cell of `column` that is marked as `wrong`."""
        index = int(wrong.argmax())
        row, cell = int(self.cells.index[index]), self.text(column).iloc[index]
        return InputError(f"{self.where(row)}: {quoted(cell)} in column {quoted(self.names[column])} {cause}")

    def text(self, column: int) -> pd.Series:
        return self.cells[column].astype("string").fillna("").str.strip()

    def parse_numbers(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The values, with NaN where there is none, and which of the cells hold something else."""
        cells = self.cells[column]
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(np.float64, copy=True), np.zeros(len(cells), bool)
        text = self.text(column).str.lower().str.replace("\u2212", "-").replace({"true": "1", "false": "0"})
        missing = text.isin(MISSING).to_numpy(bool)
        is_grouped, other = text.str.fullmatch(_GROUPED[self.decimal]), _OTHER_MARK[self.decimal]
        is_doubtful = text.str.fullmatch(_THOUSANDS[other]).to_numpy(bool)
        if is_doubtful.any() and not (text.str.fullmatch(_DECIMALS[other]) & ~is_doubtful).any():
            if not self.is_decimal_sure:
                raise self.refusal(column, is_doubtful, _DOUBTFUL_MARK)
            is_grouped |= is_doubtful
        text = text.mask(is_grouped, text[is_grouped].str.replace(rf"[^-+\d{self.decimal}]", "", regex=True))
        if self.decimal == ",":
            text = text.str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(np.float64, copy=True, na_value=np.nan)
        return values, np.isnan(values) & ~missing


def read_table(
    path: Path, find_header: Callable[[Sequence[Row], int], Header], decimal: Decimal | None, *, as_text: bool
) -> Table:
    """`find_header` gets the first rows that are not blank, and the table's width.

    `decimal` is the decimal mark, for a table whose numbers do not show it.
    """
    try:
        with open_table(path) as file:
            head = [*islice(file, _LEAST_HEAD_LINES), *file.readlines(_HEAD_CHARACTERS)[:_MORE_HEAD_LINES]]
            if any("\0" in line for line in head):
                raise InputError(f"{path}: holds NUL bytes; save the file as UTF-8 text")
            separator = _find_separator([line for line in head if line.strip()])
            numbered = [(line, row) for line, row in _rows(head, separator) if any(row)]
            rows = [row for _, row in numbered]
            if not rows:
                raise InputError(f"{path}: is empty")
            width = Counter(map(len, _later_half(rows))).most_common(1)[0][0]
            if separator == _SPACES:  # a row of more words is a title
                rows = [row[1:] if row[0] == "#" and len(row) > 1 else row for row in rows]
                rows = [[" ".join(row)] if len(row) > width and not is_value(row[0]) else row for row in rows]
            names, first_row, individuals = find_header(rows, width)
            if first_row == len(rows):
                raise InputError(f"{path}: has no rows of data")
            if separator == "," and names is None:
                _check_not_one_column(path, rows, first_row)
            width = max(width, len(names or ()))
            mark, is_sure = _find_decimal(
                rows[first_row:], separator, "point" if _is_workbook(path) else decimal
            )
            # Empty cells just under a header are data.
            above = numbered[first_row - 1][0] + 1 if names else numbered[first_row][0] if first_row else 0
            file.seek(0)
            for _ in range(above):
                file.readline()
            cells = _read_cells(path, file, above, separator, width, mark, as_text)
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8; save the file as UTF-8 text") from None
    except csv.Error as error:
        raise InputError(f"{path}: is not a table ({error})") from None
    padded = [*names, *[""] * width][:width] if names else [str(number + 1) for number in range(width)]
    return Table(path, padded, names is not None, cells, separator, mark, is_sure, above, individuals)


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def open_table(path: Path) -> TextIO:
    try:
        return io.StringIO(workbook_text(path)) if _is_workbook(path) else path.open(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _rows(lines: Iterable[str], separator: str | None) -> Iterator[tuple[int, Row]]:
    """Each row, with the number of lines before it."""
    if separator == _SPACES:
        lines = (" ".join(line.split()) for line in lines)
    reader, before = csv.reader(lines, delimiter=separator or "\x1f", skipinitialspace=True), 0
    for row in reader:
        yield before, [cell.strip() for cell in row]
        before = reader.line_num


def _later_half(rows: Sequence[Row]) -> Sequence[Row]:
    """Below any title."""
    return rows[len(rows) // 2 :]


def _find_separator(lines: Sequence[str]) -> str | None:
    tables = {mark: [row for _, row in _rows(lines, mark)] for mark in ("\t", ";", "|", ",", _SPACES)}

    def splits(mark: str) -> bool:
        # Names hold spaces too, so those only separate where they part two values.
        counts = [
            sum(map(is_value, row)) if mark == _SPACES else len(row) for row in _later_half(tables[mark])
        ]
        return sum(count > 1 for count in counts) > len(counts) / 2

    def rows_of_usual_width(mark: str) -> int:
        return max(Counter(len(row) for row in tables[mark] if len(row) > 1).values())

    found = list(filter(splits, tables))
    telling = lines[len(lines) // 2 :]
    if found == [",", _SPACES]:  # which may lie within a date, so a header decides
        telling = [line for line in lines if line.count(",") == lines[-1].count(",")] + [*telling]
    if "," in found and len(found) > 1 and not re.search(r"(?<!\d),|,(?!\d)", "".join(telling)):
        found.remove(",")  # they are decimal commas
    if _SPACES in found and len(found) > 1:
        found.remove(_SPACES)
    return max(found, key=rows_of_usual_width, default=None)


def _check_not_one_column(path: Path, rows: Sequence[Row], first_row: int) -> None:
    if all(re.fullmatch(r"[-+]?\d+(,\d+)?", ",".join(row)) for row in rows[first_row:]):
        raise InputError(
            f"{path}: {','.join(rows[-1])!r} could be two columns or one with a decimal comma; "
            "give each column a name in a header, or use decimal points"
        )


def _find_decimal(rows: Sequence[Row], separator: str | None, given: Decimal | None) -> tuple[str, bool]:
    """The mark, and whether it is sure."""
    cells = {cell.replace("\u2212", "-") for row in rows for cell in row}

    def is_shown(mark: str) -> bool:
        number = re.compile(f"(?!{_THOUSANDS[mark]}$)(?:{_DECIMALS[mark]}|{_GROUPED[mark]})")
        return any(number.fullmatch(cell) for cell in cells if mark in cell)

    shown = list(filter(is_shown, ".,"))
    if len(shown) == 1:
        return shown[0], True
    if given:
        return "." if given == "point" else ",", True
    return "," if shown or separator == ";" else ".", False


def _read_cells(
    path: Path, file: TextIO, above: int, separator: str | None, width: int, decimal: str, as_text: bool
) -> pd.DataFrame:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # `parse_numbers` finds the odd cell
            cells = pd.read_csv(
                file,
                sep=r"\s+" if separator == _SPACES else separator or "\x1f",
                names=range(width + 1),  # one more, for a separator at the end of a row
                decimal="." if separator == "," else decimal,
                dtype=str if as_text or separator == decimal else None,
                na_filter=not as_text,
                skipinitialspace=True,
                skip_blank_lines=separator is not None,
            )
    except pd.errors.ParserError as error:
        cause = str(error).strip()
        if found := re.search(r"in line (\d+), saw", cause):
            cause = f"line {above + int(found[1])}: has more than {width} columns"
        elif found := re.search(r"inside string starting at row (\d+)", cause):
            cause = f"line {above + int(found[1]) + 1}: {_OPEN_QUOTE}"
        raise InputError(f"{path}, {cause}") from None
    table = Table(path, [], False, cells, separator, decimal, False, above)
    _check_quotes(table, width)
    surplus = (table.text(width) != "").to_numpy(bool)
    if surplus.any() or not isinstance(cells.index, pd.RangeIndex):  # pandas indexes by a first row's surplus
        raise InputError(f"{table.where(int(surplus.argmax()))}: has more than {width} columns")
    return cells.drop(columns=width)


def _check_quotes(table: Table, width: int) -> None:
    """A note may have several lines. If one of them looks like a row, a quotation mark has swallowed it."""

    def is_row(line: str) -> bool:
        cells = line.split(None if table.separator == _SPACES else table.separator or "\x1f")
        return width == 1 or (2 * len(cells) > width and any(is_value(cell.strip()) for cell in cells))

    for _, cells in table.cells.select_dtypes(exclude=["number", "bool"]).items():
        for row, cell in enumerate(cells.tolist()):
            if isinstance(cell, str) and "\n" in cell and any(map(is_row, cell.split("\n")[1:])):
                raise InputError(f"{table.where(row)}: {_OPEN_QUOTE}")
