"""ASRF with the official sizes, and its loss."""

from collections.abc import Iterator

from bench.case import CHANGING, EAGER, MODES, SHORT, TYPICAL, Case, Settings
from bench.workload import ASRF


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for mode in reversed(MODES):
        if suite == "gpu":
            yield ASRF.case("asrf", mode, CHANGING, train_step=True, peers=EAGER)
        elif suite != "quick":
            for frames in (SHORT, TYPICAL, CHANGING) if suite == "grid" else [TYPICAL]:
                yield ASRF.case("asrf", mode, frames, headline=True)
