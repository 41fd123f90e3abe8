"""Keeps torch's threads useful when other processes, or a container's quota, take the cores from them.

Between parallel loops GNU OpenMP's threads spin for milliseconds. That is quickest on idle cores. On shared
ones they spin on the core that the thread they wait for needs, and a step takes dozens of times as long.

OpenMP's manual promises a very short spin whenever the process has more OpenMP threads than cores. So while
the cores are shared, we keep a spare team of threads asleep. That changes no setting and no result, and it
also helps torch's own loops, such as the optimiser's.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

# The share of its time in which some thread was ready to run but had no core. Sleeping between loops costs up
# to a third of the speed, so lighter interference is better ignored.
_SHARED_ABOVE, _IDLE_BELOW = 0.25, 0.1
_LOOK_SECONDS = 0.1  # a look takes about 20 microseconds for each thread
_IDLE_LOOKS = 5  # in a row, before the threads spin again
_LEAST_NANOSECONDS = 50e6  # a shorter sample is mostly chance


class _Waits:
    """Reads from Linux how long this process's threads have run, and how long they have waited for a core."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, int]] = {}

    def worst_share(self) -> float | None:
        """Since the last answer. None if no thread has been busy enough to tell."""
        now, shares = {}, []
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # the thread has ended
                ran, waited, _ = map(int, (thread / "schedstat").read_bytes().split())
                ran_before, waited_before = now[thread.name] = self._last.get(thread.name, (0, 0))
                if (busy := ran - ran_before + waited - waited_before) >= _LEAST_NANOSECONDS:
                    now[thread.name] = ran, waited
                    shares.append((waited - waited_before) / busy)
        self._last = now
        return max(shares, default=None)


_waits = _Waits()
_watching = threading.Lock()  # held during a look, and for as long as the cores are shared
_next_look = 0.0


@cache
def _openmp() -> Any:
    """Torch loads it for the whole process. None off Linux, or if torch has another kind of threads."""
    library = ctypes.CDLL(None) if hasattr(os, "sched_getaffinity") else None
    return library if hasattr(library, "GOMP_parallel") else None


def is_pinned() -> bool:
    """Whether OpenMP binds threads, as OMP_PROC_BIND asks. This one's affinity is then a single core."""
    return bool(_openmp() and _openmp().omp_get_proc_bind())


def _keep_spare_team(working: int, wait: Callable[[], object]) -> None:
    """Until `wait` returns, the spare team and `working` threads together outnumber the cores."""
    size, has_started = max(2, len(os.sched_getaffinity(0)) - working + 2), threading.Event()

    def lead() -> None:  # OpenMP keeps a team for as long as the thread that started it lives
        _openmp().GOMP_parallel(_openmp().omp_get_thread_num, None, size, 0)
        has_started.set()
        wait()

    threading.Thread(target=lead, name="fastdil-spare-team", daemon=True).start()
    has_started.wait()


def _wait_for_idle_cores() -> None:
    idle_looks = 0
    while idle_looks < _IDLE_LOOKS:
        time.sleep(2 * _LOOK_SECONDS)
        if (share := _waits.worst_share()) is not None:
            idle_looks = idle_looks + 1 if share < _IDLE_BELOW else 0
    _watching.release()


def _look(working: int) -> None:
    global _next_look
    _next_look = time.monotonic() + _LOOK_SECONDS
    if _openmp() and _watching.acquire(blocking=False):
        if (_waits.worst_share() or 0) > _SHARED_ABOVE:
            _keep_spare_team(working, _wait_for_idle_cores)
        else:
            _watching.release()


@cache
def _within_quota(threads: int) -> int:
    from loky import cpu_count

    if not _openmp() or cpu_count() >= min(threads, len(os.sched_getaffinity(0))):
        return threads
    _keep_spare_team(threads, threading.Event().wait)  # or torch's own loops would spin the quota away
    return int(cpu_count())


def threads_for_call() -> tuple[int, int]:
    """How many threads a call should use, and how many torch has. Only a quota makes the first smaller."""
    threads = torch.get_num_threads()
    if threads == 1:
        return 1, 1
    working = _within_quota(threads)
    if working > 1 and time.monotonic() > _next_look:
        _look(working)
    return working, threads


@contextmanager
def smaller_team(working: int, threads: int) -> Iterator[None]:
    """Torch's loop wakes all its threads, however few have work. This holds only for the calling thread."""
    _openmp().omp_set_num_threads(working)
    try:
        yield
    finally:
        _openmp().omp_set_num_threads(threads)
