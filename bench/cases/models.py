"""MS-TCN++ and MS-TCN with the paper's sizes."""

from collections.abc import Iterator

from bench.case import CHANGING, EAGER, HOUR, LENGTHS, MODES, SHORT, TYPICAL, Case, Settings
from bench.workload import MS_TCN, MS_TCN2


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for mode in reversed(MODES):
        if suite == "quick":
            for frames in LENGTHS[:2]:
                yield MS_TCN2.case("ms-tcn++", mode, frames, peers=EAGER, headline=True)
            yield MS_TCN.case("ms-tcn", mode, SHORT, peers=EAGER, headline=True)
        elif suite == "gpu":
            yield MS_TCN2.case("ms-tcn++", mode, TYPICAL, headline=True)
            yield MS_TCN2.case("ms-tcn++", mode, CHANGING, headline=True)
            yield MS_TCN2.case("ms-tcn++", mode, SHORT, peers=EAGER)
            yield MS_TCN2.case("ms-tcn++", mode, HOUR, peers=EAGER)
            yield MS_TCN.case("ms-tcn", mode, TYPICAL, peers=EAGER, swap=mode == "training")
        else:
            for name, workload in (("ms-tcn++", MS_TCN2), ("ms-tcn", MS_TCN)):
                for frames in LENGTHS if suite == "grid" or workload is MS_TCN2 else [TYPICAL]:
                    yield workload.case(name, mode, frames, swap=frames == TYPICAL, headline=True)
