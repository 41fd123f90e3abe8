"""ASFormer with the official sizes, and away from them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.case import CHANGING, EAGER, HOUR, MODES, SHORT, TYPICAL, UNCOMPILED, Case, Settings
from bench.workload import ASFORMER

VARIANTS: dict[str, tuple[int, dict[str, Any]]] = {
    "asformer-width-128": (3_000, {"width": 128}),
    "asformer-width-75": (3_000, {"width": 75}),
    "asformer-batch-8-ragged": (1_000, {"batch": 8, "padding": "lengths"}),
    "asformer-paper-form": (6_000, {"options": {"window_form": "paper"}}),
    "asformer": (300, {}),
}


def variants(mode: str, **fields: Any) -> Iterator[Case]:
    for name, (frames, changes) in VARIANTS.items():
        yield replace(ASFORMER, **changes).case(name, mode, (frames,), **fields)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for mode in reversed(MODES):
        if suite == "quick":
            yield ASFORMER.case("asformer", mode, SHORT, peers=EAGER, headline=True)
        elif suite == "default":
            yield ASFORMER.case("asformer", mode, TYPICAL, headline=True)
        elif suite == "gpu":  # compiling this peer would take minutes
            for frames in (TYPICAL, CHANGING):
                yield ASFORMER.case("asformer", mode, frames, train_step=True, peers=EAGER, headline=True)
            if mode == "training":
                yield from variants(mode, train_step=True, peers=EAGER)
        else:
            for lengths in (SHORT, TYPICAL, CHANGING):
                yield ASFORMER.case("asformer", mode, lengths, headline=True)
            # Over an hour an untrained norm magnifies everyone's rounding past the bounds, eager's too.
            yield ASFORMER.case("asformer", mode, HOUR, checked_frames=TYPICAL[0], peers=UNCOMPILED)
            yield from variants(mode)
