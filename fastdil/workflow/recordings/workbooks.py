"""An Excel workbook as the text that its sheet would be saved as, so that one reader serves both."""

import csv
import io
import warnings
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from fastdil.workflow.reporting import InputError, listed


def workbook_text(path: Path) -> str:
    """Separated by tabs. Line n is row n of the sheet."""
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about styles that it does not keep
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
                sheets = {}
                for sheet in book.worksheets:
                    sheet.reset_dimensions()  # some programs state a wrong size
                    rows = [list(map(_text, row)) for row in sheet.iter_rows(values_only=True)]
                    if sheet.sheet_state == "visible" and any(map(any, rows)):
                        sheets[sheet.title] = rows
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # those of zipfile, of the XML parser and of openpyxl
        raise InputError(f"{path}: damaged, or not an .xlsx workbook ({error})") from None
    if len(sheets) > 1:
        raise InputError(f"{path}: has the sheets {listed(list(sheets))}; hide all but the one to read")
    rows, text = next(iter(sheets.values()), []), io.StringIO()
    filled = sorted({column for row in rows for column, cell in enumerate(row) if cell})
    padded = ([row[column] if column < len(row) else "" for column in filled] for row in rows)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(padded)
    return text.getvalue()


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if value is None else " ".join(str(value).split())
