"""Results go to standard output, and everything else to standard error."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastdil.workflow.reporting import bars, console, log, printable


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


def show_scores(*sections: Mapping[str, Mapping[str, float]]) -> None:
    """One table, with a row for each name."""
    if not is_first_process():
        return
    table = Table("", box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    table.columns[0].overflow = "fold"
    for metric in next(iter(sections[-1].values())):
        table.add_column(metric, justify="right", no_wrap=True)
    for section in sections:
        for name, scores in section.items():
            table.add_row(Text(printable(name)), *(f"{value:.2f}" for value in scores.values()))
        table.add_section()
    Console().print(table)
