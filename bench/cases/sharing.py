"""A training step beside a second copy of itself, which wants the same cores."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from bench.case import Probe, Settings
from bench.workload import MS_TCN2


def mean_step_ms(settings: Settings, frames: int, barrier: Any) -> float:
    """Of a user's own loop, with torch's default Adam. The mean counts every stall."""
    torch.set_num_threads(settings.threads)
    model, loss, (x, target) = MS_TCN2.build_fused(), MS_TCN2.fused_loss(), MS_TCN2.inputs(frames)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)

    def step() -> None:
        optimizer.zero_grad()
        loss(model(x), target).backward()
        optimizer.step()

    for _ in range(2):  # the first round warms up
        barrier.wait()
        start, steps = time.perf_counter(), 0
        while steps == 0 or time.perf_counter() < start + 2 * settings.budget:
            step()
            steps += 1
    return 1e3 * (time.perf_counter() - start) / steps


def shared_cores(settings: Settings, frames: int = 2_000) -> dict[str, float]:
    context, times = multiprocessing.get_context("spawn"), []
    for copies in (1, 2):
        with context.Manager() as manager, ProcessPoolExecutor(copies, context) as pool:
            barrier = manager.Barrier(copies)
            running = [pool.submit(mean_step_ms, settings, frames, barrier) for _ in range(copies)]
            times.append(max(one.result() for one in running))
    return {"ms alone": times[0], "ms beside a second copy": times[1], "ratio": times[1] / times[0]}


def cases(suite: str, settings: Settings) -> Iterator[Probe]:
    if suite == "grid" and settings.device == "cpu":
        yield Probe("shared-cores", "training", shared_cores)
