"""Runs cases in child processes, so that a crash costs one case and a case can have its own environment.

A case holds closures, so a child is sent its label and looks it up again.
"""

import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from itertools import groupby
from typing import Any
from unittest.mock import patch

from bench.case import Case, Probe, Settings
from bench.cases import select
from bench.contestants import PREPARED, RUNTIMES, Contestant, contestants
from bench.measure import DeviceLost, compile_ahead, measure
from bench.results import Result, describe_failure


class Pool(ProcessPoolExecutor):
    def __init__(self, size: int, environment: Mapping[str, str]) -> None:
        super().__init__(size, multiprocessing.get_context("spawn"))
        self.environment = environment

    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        with patch.dict(os.environ, self.environment):  # children start on demand, and inherit it
            return super().submit(*args, **kwargs)


def _measure(settings: Settings, label: str, excluded: Mapping[str, str]) -> Result:
    return measure(select(settings)[label], settings, excluded)


def _compile_ahead(settings: Settings, label: str, contestant: Contestant) -> None:
    case = select(settings)[label]
    assert isinstance(case, Case)
    try:
        compile_ahead(case, settings, contestant)
    except Exception as error:  # the compiler's own errors do not survive pickling
        raise RuntimeError(describe_failure(error)) from None


def measure_all(cases: Sequence[Case | Probe], settings: Settings) -> Iterator[Result]:
    for environment, group in groupby(cases, lambda case: case.environment):
        pool = Pool(1, environment)
        try:
            for case in group:
                start, result = time.perf_counter(), None
                excluded: dict[str, str] = {}
                while result is None:
                    try:
                        result = pool.submit(_measure, settings, case.label, excluded).result()
                    except Exception as error:
                        if isinstance(error, DeviceLost):
                            excluded.update([error.args])
                        else:
                            traceback.print_exc()
                            result = Result(case.label, failure=describe_failure(error))
                        pool.shutdown()
                        pool = Pool(1, environment)
                result.seconds = time.perf_counter() - start
                yield result
        finally:
            pool.shutdown()


def _is_compiled(contestant: Contestant, case: Case, settings: Settings) -> bool:
    """Whether its first run leaves something in a cache that no other contestant's would."""
    if contestant.kind == "compile":
        return not contestant.graphed or len(case.frames) > 1  # buckets add a mask to the graph
    if contestant.peer:
        return contestant.kind in RUNTIMES
    return settings.backend == "triton" and (not contestant.graphed or contestant.kind in PREPARED)


def compile_all(cases: Sequence[Case | Probe], settings: Settings, jobs: int) -> Iterator[str]:
    """Fills the caches on disk, `jobs` compilations at a time, and yields a line as each one ends."""
    work = [
        (case, contestant)
        for case in cases
        if isinstance(case, Case)
        for contestant in contestants(case, settings)
        if _is_compiled(contestant, case, settings)
    ]
    work.sort(key=lambda job: (sorted(job[0].environment.items()), not job[1].peer))  # long jobs first
    for environment, group in groupby(work, lambda job: job[0].environment):
        # Left alone, each child's inductor would start a process for every core.
        helpers = max(1, min(4, (os.cpu_count() or 1) // 4))
        with Pool(jobs, {**environment, "TORCHINDUCTOR_COMPILE_THREADS": str(helpers)}) as pool:
            names = {
                pool.submit(
                    _compile_ahead, settings, case.label, contestant
                ): f"{case.label} {contestant.name}"
                for case, contestant in group
            }
            for done in as_completed(names):
                yield f"{names[done]}: {done.exception() or 'compiled'}"
