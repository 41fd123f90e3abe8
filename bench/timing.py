"""Times contestants in turns, so that a drift in the machine's speed touches them all alike."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch.utils.benchmark import Timer

from bench.case import Settings

MAX_ROUNDS = 15
TURN_SECONDS = 0.04  # a turn of short steps repeats them for this long
COLD_SECONDS = 0.25  # the first pass after a pause can lose 5 ms, which would show in a shorter one


@dataclass
class Lane:
    """One contestant's steps, one for each length, and the time of a step in each of its turns."""

    steps: Sequence[Callable[[], object]]
    configured: Callable[[], AbstractContextManager[object]]
    device: torch.device
    samples_ms: list[float] = field(default_factory=list)
    passes: int = 1
    warms_up: bool = False

    def take_turn(self) -> None:
        if self.device.type == "cpu":
            wait_until_idle()
        with self.configured():
            if self.warms_up:
                self.run(1)  # refills the caches and wakes the threads
            seconds = self.run(self.passes) / self.passes
        if not self.samples_ms and not self.warms_up and seconds < COLD_SECONDS:
            self.warms_up, self.passes = True, 1 + int(TURN_SECONDS / seconds)
            self.take_turn()
        else:
            self.samples_ms.append(1e3 * seconds / len(self.steps))

    def run(self, passes: int) -> float:
        """The seconds that this many passes over the lengths take."""
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(passes):
            for step in self.steps:
                step()
        synchronize(self.device)
        return time.perf_counter() - start


def interleave(turns: Sequence[Callable[[], None]], budget: float, min_rounds: int) -> None:
    """Gives everyone a turn in each round, starting one further on each time, until `budget` is spent."""
    gc.collect()
    gc.freeze()  # or one contestant would pay for scanning the objects that torch.compile left
    start = time.perf_counter()
    for done in range(max(min_rounds, MAX_ROUNDS)):
        if done >= min_rounds and time.perf_counter() - start > budget:
            break
        for place in range(len(turns)):
            turns[(done + place) % len(turns)]()
    gc.unfreeze()


def median_milliseconds(call: Callable[[], object], settings: Settings) -> float:
    """For a probe, which makes several such measurements within the budget of one case."""
    timer = Timer("call()", globals={"call": call}, num_threads=settings.threads)
    return timer.blocked_autorange(min_run_time=settings.budget / 4).median * 1e3


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def wait_until_idle(patience: float = 0.3) -> None:
    """Thread pools spin for a while after their work, and would take cores from the next contestant."""
    nap = 0.01  # the kernel charges another thread's time only at each tick
    for _ in range(round(patience / nap)):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 4:
            return
