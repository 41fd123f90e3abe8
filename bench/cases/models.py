"""MS-TCN++ and MS-TCN with the paper's sizes."""

from collections.abc import Iterator

from bench.case import CHANGING, EAGER, HOUR, LENGTHS, MODES, SHORT, TYPICAL, UNCOMPILED, Case, Settings
from bench.workload import MS_TCN, MS_TCN2

CLIP = (337,)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for mode in reversed(MODES):
        if suite == "quick":
            for frames in LENGTHS[:2]:
                yield MS_TCN2.case("ms-tcn++", mode, frames, peers=EAGER, headline=True)
            yield MS_TCN.case("ms-tcn", mode, SHORT, peers=EAGER, headline=True)
        elif suite == "gpu":
            for frames in (TYPICAL, CHANGING):
                yield MS_TCN2.case("ms-tcn++", mode, frames, train_step=True, headline=True)
            for frames in (SHORT, HOUR):
                yield MS_TCN2.case("ms-tcn++", mode, frames, train_step=True, peers=EAGER)
            yield MS_TCN.case("ms-tcn", mode, TYPICAL, swap=mode == "training", train_step=True, peers=EAGER)
        else:
            for name, workload in (("ms-tcn++", MS_TCN2), ("ms-tcn", MS_TCN)):
                for frames in LENGTHS if suite == "grid" or workload is MS_TCN2 else [TYPICAL]:
                    swap, train_step = frames == TYPICAL, frames != HOUR
                    yield workload.case(name, mode, frames, swap, train_step, headline=True)
                if suite == "grid":
                    yield workload.case(name, mode, CLIP, train_step=True, peers=UNCOMPILED)
