"""CSV files in which a user's names stay text, although a spreadsheet runs a cell such as `=1+1`."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet may also begin a cell at a semicolon or a tab, whatever quotes stand around it.
_CELL_START = r"(^|[;\t])"
_FORMULA = r"""(?=['" ]*[-=+@])"""


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def for_spreadsheet(name: str) -> str:
    """Puts an apostrophe wherever a formula would begin. A negative whole number needs none."""
    return name if re.fullmatch(r"-\d+", name) else re.sub(_CELL_START + _FORMULA, r"\1'", name)


def from_spreadsheet(cell: str) -> str:
    """Undoes `for_spreadsheet`."""
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", cell)
