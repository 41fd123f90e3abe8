"""Ten hours of video in one call, and a long run of steps."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

import fastdil
from bench.case import HOUR, MODES, Case, Probe, Settings
from bench.workload import MS_TCN2

TEN_HOURS = (540_000,)
STEPS = 1_000


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def resident_memory(settings: Settings, steps: int = STEPS) -> dict[str, float]:
    """The most resident memory in each quarter of a training run whose lengths all differ."""
    torch.manual_seed(0)
    model, loss = MS_TCN2.build(fastdil).to(settings.device), fastdil.SegmentationLoss()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    lengths = (50 + torch.randperm(steps)).tolist()
    x, target = (tensor.to(settings.device) for tensor in MS_TCN2.inputs(max(lengths)))
    levels = []
    with fastdil.use_backend(settings.backend):
        for frames in lengths:
            optimizer.zero_grad()
            loss(model(x[..., :frames]), target[:, :frames]).backward()
            optimizer.step()
            levels.append(resident_megabytes())
    quarters = torch.tensor(levels).tensor_split(4)
    return {f"MB in quarter {index}": quarter.max().item() for index, quarter in enumerate(quarters, 1)}


def cases(suite: str, settings: Settings) -> Iterator[Case | Probe]:
    if suite != "grid":
        return
    for mode in MODES:
        for frames in (HOUR, TEN_HOURS):
            yield MS_TCN2.case(
                "long", mode, frames, freeze=False, peers=(), checked_frames=10_000, per_frame=True
            )
    # An environment of its own gives it a fresh process, with no memory left over from other cases.
    yield Probe("resident-memory", "training", resident_memory, environment={"PYTHONHASHSEED": "0"})
