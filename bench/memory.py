"""Bytes taken from torch's allocators."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch


class Allocated(NamedTuple):
    """Both count from the level before the call."""

    peak: int
    held: int  # on return, by the result or by anything else


def allocated_by(call: Callable[[], object], device: torch.device) -> Allocated:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _result = call()
        return Allocated(torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = list(accumulate((event.nbytes() for event in events), initial=0))
    return Allocated(max(levels), levels[-1])
