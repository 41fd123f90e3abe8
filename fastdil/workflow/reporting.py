"""How the workflow speaks to its user: errors, notices and progress."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Item = TypeVar("Item")

# Zero-width space, non-joiner and joiner; the direction marks; the no-break and ideographic spaces.
_PART_OF_WRITING = "\u200b\u200c\u200d\u200e\u200f\u00a0\u202f\u3000"
_ADVISED_OPTION = re.compile(r";[^;]* --[a-z][^;]*")
_LOG_SECONDS = 15  # between two lines of progress

log = logging.getLogger("fastdil")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
bars = Progress(console=console, transient=True, refresh_per_second=4, redirect_stdout=False)


class InputError(ValueError):
    """A file or an option cannot be used. The message names it and the cause."""


class PeerError(InputError):
    """Training stopped for a reason that the first process reports."""


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in _PART_OF_WRITING else ascii(c)[1:-1] for c in str(text))


def quoted(text: str) -> str:
    """A user's text in a message. `repr` would also escape the joiners within a word."""
    return f"'{printable(text[:80])}'"


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(quoted, names[:most])) + (
        f" and {len(names) - most} more" if len(names) > most else ""
    )


@contextmanager
def without_advised_options(remedy: str) -> Iterator[None]:
    """Drops each clause that names an option from notices and errors. An error gets `remedy` instead."""

    def shorten(notice: logging.LogRecord) -> bool:
        notice.msg = _ADVISED_OPTION.sub("", str(notice.msg))
        return True

    log.addFilter(shorten)
    try:
        yield
    except InputError as error:
        cause, count = _ADVISED_OPTION.subn("", str(error))
        raise InputError(f"{cause}; {remedy}" if count else cause) from error
    finally:
        log.removeFilter(shorten)


def with_progress(items: Sequence[Item], title: str, *, logged: bool = False) -> Iterator[Item]:
    """Shows a bar on a terminal, whenever the `fastdil` logger reports progress.

    Elsewhere, work that is `logged` gets a line now and then, and one at its end.
    """
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield from _with_log_lines(items, title) if logged else items
        return
    bar = bars.add_task(title, total=len(items))
    bars.start()
    try:
        for item in items:
            yield item
            bars.advance(bar)
    finally:
        bars.remove_task(bar)
        if not bars.tasks:
            bars.stop()


def _with_log_lines(items: Sequence[Item], title: str) -> Iterator[Item]:
    started = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if done == len(items):
            log.info(f"{title}: all {done}, in {timedelta(seconds=round(time.monotonic() - started))}")
        elif done == 1:  # it may have waited for a whole batch, and so says little about the rest
            last = time.monotonic()
        elif time.monotonic() - last >= _LOG_SECONDS:
            last = time.monotonic()
            left = timedelta(seconds=round((last - started) * (len(items) - done) / done))
            log.info(f"{title}: {done} of {len(items)}, about {left} to go")
