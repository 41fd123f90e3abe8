"""The same cases under pytest-benchmark, for comparing one commit with another."""

from typing import Any

from bench.case import Case, Settings
from bench.contestants import Contestant
from bench.measure import Referee, forget_earlier_cases
from bench.results import Entry
from bench.timing import wait_until_idle
from bench.trial import Trial


def test_speed(benchmark: Any, settings: Settings, case: Case, contestant: Contestant) -> None:
    forget_earlier_cases()
    entry = Entry(contestant.name, contestant.peer, contestant.graphed)
    lane = Referee(Trial(case, settings)).admit(contestant, entry)
    assert entry.failure is None
    assert lane is not None
    benchmark.group = case.label
    for figure in ("output_error", "gradient_error", "peak_bytes", "saved_bytes"):
        benchmark.extra_info[figure] = getattr(entry, figure)
    benchmark.extra_info["steps_per_call"] = len(lane.steps)
    wait_until_idle()
    with lane.configured():
        benchmark(lane.run, 1)
