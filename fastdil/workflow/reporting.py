"""How the workflow speaks to its user: errors, notices and progress."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

log = logging.getLogger("fastdil")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class InputError(ValueError):
    """A file or an option cannot be used. The message names it and the cause."""


class PeerError(InputError):
    """Training stopped for a reason that the first process reports."""


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def with_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    """Shows a bar on a terminal, whenever the `fastdil` logger reports progress."""
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        yield from track(items, title, console=console, transient=True, refresh_per_second=4)
    else:
        yield from items
