"""ASRF with the official sizes, and its loss."""

from collections.abc import Iterator

from bench.case import CHANGING, MODES, SHORT, TYPICAL, Case, Settings
from bench.workload import ASRF


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for mode in reversed(MODES):
        if suite == "grid":
            for frames in (SHORT, TYPICAL, CHANGING):
                yield ASRF.case("asrf", mode, frames, headline=True)
