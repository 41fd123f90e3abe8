"""The memory that `TrainStep` holds in CUDA graphs, once it has met videos of every length."""

import gc
from collections.abc import Iterator
from functools import partial

import torch

from bench.case import EAGER, Probe, Settings
from bench.contestants import Contestant
from bench.trial import Trial
from bench.workload import ASFORMER, MS_TCN2, Workload

LENGTHS = tuple(range(1_000, 9_001, 500))  # rising, so that no graph finds room left by a longer one


def reserved_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def graph_memory(settings: Settings, workload: Workload) -> dict[str, float]:
    """The graphs' figure counts all that they reserve, and Adam's state. Eager's is its peak in use."""
    longest = Trial(workload.case("graph-memory", "training", LENGTHS[-1:], peers=EAGER), settings)
    eager = Contestant("eager").runner(longest)
    with eager.configured():
        eager.steps()[0]()
        peak = eager.memory()[0] or 0
    del eager, longest

    trial = Trial(workload.case("graph-memory", "training", LENGTHS, train_step=True), settings)
    runner = Contestant("TrainStep", graphed=True).runner(trial)
    before = reserved_bytes()
    with runner.configured():
        runner.steps()  # captures them
    held = reserved_bytes() - before
    return {"all graphs, MB": held / 1e6, "eager on the longest video, MB": peak / 1e6, "ratio": held / peak}


def cases(suite: str, settings: Settings) -> Iterator[Probe]:
    if suite == "gpu" and settings.device == "cuda":
        for name, workload in (("graph-memory", MS_TCN2), ("graph-memory-asformer", ASFORMER)):
            yield Probe(name, "training", partial(graph_memory, workload=workload), headline=True)
