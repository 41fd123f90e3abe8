"""One layer used alone, in the (B,C,T) layout."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fastdil
from bench import plain
from bench.case import EAGER, LENGTHS, MODES, TYPICAL, Case, Settings
from bench.conversions import swapped, with_weights_of

WIDTH = 64
LAYERS = {
    "residual-layer": ("DilatedResidualLayer", (16, WIDTH, WIDTH)),
    "dual-layer": ("DualDilatedLayer", (64, 16, WIDTH)),
}


def layer_case(name: str, mode: str, frames: tuple[int, ...], swap: bool = False, **fields: Any) -> Case:
    kind, arguments = LAYERS[name]
    fused: dict[str, Any] = {
        "fastdil": lambda peer: with_weights_of(peer, getattr(fastdil, kind)(*arguments))
    }
    if swap:
        fused["swapped"] = partial(swapped, layers=1)
    return Case(
        name,
        mode,
        frames,
        inputs=lambda length: (torch.randn(1, WIDTH, length, requires_grad=mode == "training"),),
        plain=partial(getattr(plain, kind), *arguments),
        fused=fused,
        **fields,
    )


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for name in LAYERS:
        if suite in ("quick", "gpu"):
            yield layer_case(name, "training", TYPICAL, peers=EAGER)
        for mode in reversed(MODES):
            if suite == "default":
                for frames in LENGTHS if name == "residual-layer" else [TYPICAL]:
                    yield layer_case(name, mode, frames, swap=frames == TYPICAL)
            elif suite == "grid":
                yield layer_case(name, mode, (1,), peers=EAGER)
