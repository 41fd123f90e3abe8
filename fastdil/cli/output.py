"""Results go to standard output, and everything else to standard error."""

import csv
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastdil.workflow.reporting import bars, console, log, printable
from fastdil.workflow.spreadsheets import for_spreadsheet

Rows = Mapping[str, Mapping[str, float | None]]
TableFormat = Literal["text", "markdown", "csv"]


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


class _Terminal(logging.Handler):
    """Gives each notice once, though every split of a cross-validation raises it."""

    def __init__(self) -> None:
        super().__init__()
        self.notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno < logging.WARNING:
            console.print(message)
        elif message not in self.notices:
            self.notices.add(message)
            console.print(Text.assemble(("note: ", "yellow"), message))


@contextmanager
def report_to_terminal() -> Iterator[None]:
    handler, level = _Terminal(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    try:
        yield
    finally:
        if bars.tasks:  # an error left them behind
            bars.stop()
        log.removeHandler(handler)
        log.setLevel(level)


def show_error(message: object) -> None:
    console.print(Text.assemble(("error: ", "bold red"), printable(message)))


def show_scores(*sections: Rows, deviations: Rows | None = None, table_format: TableFormat = "text") -> None:
    """A row for each name. Sections share a table if they have the same columns, and always in CSV."""
    if not is_first_process():
        return
    spread = deviations or {}
    if table_format == "csv":
        _write_csv([row for section in sections for row in section.items()], spread)
        return
    tables = groupby(filter(None, sections), lambda section: list(next(iter(section.values()))))
    for index, (columns, members) in enumerate(tables):
        cells = [
            [
                [printable(name), *(_cell(row[c], spread.get(name, {}).get(c)) for c in columns)]
                for name, row in section.items()
            ]
            for section in members
        ]
        print("\n" * (index > 0), end="")
        (_print_markdown if table_format == "markdown" else _print_text)(columns, cells)


def _cell(value: float | None, deviation: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if deviation is None else f"{value:.2f} ± {deviation:.2f}"


def _print_text(columns: list[str], sections: list[list[list[str]]]) -> None:
    table = Table("", box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right")
    for section in sections:
        for row in section:
            table.add_row(*map(Text, row))
        table.add_section()
    Console(width=10_000).print(table)  # no figure is cut to fit a narrow terminal


def _print_markdown(columns: list[str], sections: list[list[list[str]]]) -> None:
    rows = [
        [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", name), *rest] for part in sections for name, *rest in part
    ]
    for row in (["", *columns], ["---", *["---:"] * len(columns)], *rows):
        print(f"| {' | '.join(row)} |")


def _write_csv(rows: list[tuple[str, Mapping[str, float | None]]], deviations: Rows) -> None:
    records = []
    for name, row in rows:
        values = {**row, **{f"{key} deviation": value for key, value in deviations.get(name, {}).items()}}
        text = for_spreadsheet(printable(name))
        records.append({"name": text} | {key: f"{v:.4f}" for key, v in values.items() if v is not None})
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
