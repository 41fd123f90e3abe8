"""Live frames through causal MS-TCN++."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import fastdil
from bench import plain
from bench.case import Probe, Settings
from bench.conversions import with_weights_of
from bench.timing import median_milliseconds
from bench.workload import MS_TCN2

CAUSAL = replace(MS_TCN2, options={"causal": True})
MINUTE = 900  # frames, at 15 fps


def one_frame(settings: Settings) -> dict[str, float]:
    """A stream's time for a frame, early and an hour on, beside an eager call on that frame alone."""
    torch.manual_seed(0)
    peer = CAUSAL.build(plain).eval()
    stream = fastdil.Stream(with_weights_of(peer, CAUSAL.build(fastdil)).to(settings.device))
    peer, minute = peer.to(settings.device), CAUSAL.inputs(MINUTE)[0].to(settings.device)
    frame = minute[..., :1].contiguous()

    milliseconds = partial(median_milliseconds, settings=settings)
    with torch.inference_mode(), fastdil.use_backend(settings.backend):
        torch.testing.assert_close(stream(frame), peer(frame)[-1], rtol=1e-2, atol=1e-3)
        eager, early = milliseconds(lambda: peer(frame)), milliseconds(lambda: stream(frame))
        for _ in range(60):
            stream(minute)
        late, chunked = milliseconds(lambda: stream(frame)), milliseconds(lambda: stream(minute))
    return {
        "eager ms": eager,
        "stream ms": early,
        "stream ms an hour on": late,
        f"stream ms for {MINUTE} frames": chunked,
        "speed-up": eager / max(early, late),
    }


def cases(suite: str, settings: Settings) -> Iterator[Probe]:
    if suite in ("grid", "gpu"):
        yield Probe("stream", "inference", one_frame)
