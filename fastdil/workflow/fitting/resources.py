"""Decides how many trainings run at once, on which devices, and with how many threads each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from fastdil.backends.cpu.cores import is_pinned
from fastdil.workflow.fitting.plans import Plan
from fastdil.workflow.fitting.team import Team
from fastdil.workflow.reporting import InputError, log

_PROCESS_BYTES = 600 << 20  # of torch and its libraries, before any data
_ACTIVATION_BYTES = 12  # for a channel of a frame in a layer; a step of ASFormer, the hungriest, takes 8
_MEMORY_SHARE = 0.8  # of what is available; the rest is left to the user's other programs
# Multiplications in an epoch's forward passes. A smaller run would end before a process has started.
_LEAST_WORK = 2e9


def share_machine(
    plans: Sequence[Plan], team: Team, jobs: int | None, any_gpu: bool
) -> tuple[list[Plan], Team]:
    """Gives each run its threads, and the team a place for each process. `jobs` overrules their number.

    A run that has started keeps its threads, and those that have not started follow the first that has.
    """
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise InputError(f"--jobs must be an integer of at least 1, got {jobs!r}")
    if team.size > 1 and (jobs or 1) > 1:
        raise InputError("--jobs must be 1 under torchrun, whose processes train each run together")
    if team.device.type == "cpu" and is_pinned():  # new processes would all inherit this thread's one core
        if (jobs or 1) > 1:
            raise InputError("--jobs must be 1 while OMP_PROC_BIND or OMP_PLACES binds threads to cores")
        jobs = 1
    started = next((plan.run for plan in plans if plan.resumed), None)
    cores, devices = usable_cores(team.device), [team.device]
    if team.device.type == "cuda" and any_gpu:
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if jobs is None:
        each = (started.fold_threads or started.threads or cores) if started else 1
        most = cores // each if team.device.type == "cpu" else len(devices)
        jobs = _affordable(plans, most) if team.size == 1 else 1
    folds = plans[0].run.refiner.folds if plans[0].run.refiner else 1
    runs_at_once = min(jobs, len(plans))
    folds_at_once = min(jobs // runs_at_once, folds)
    threads = max(cores // runs_at_once, 1)

    def with_threads(plan: Plan) -> Plan:
        run = plan.run if plan.resumed else started
        own = (run.threads or torch.get_num_threads()) if run else threads
        of_folds = (run.fold_threads or own) if run else max(threads // folds_at_once, 1)
        if run and run.threads and own > _allowed_cores(team.device):
            log.warning(
                f"this run started with {own} threads, and on fewer cores its results may round otherwise"
            )
        fold_threads = of_folds if plan.run.refiner else None
        return plan._replace(run=replace(plan.run, threads=own, fold_threads=fold_threads))

    places = tuple(devices[index % len(devices)] for index in range(runs_at_once * folds_at_once))
    return list(map(with_threads, plans)), team._replace(places=places)


def usable_cores(device: torch.device) -> int:
    return min(torch.get_num_threads(), _allowed_cores(device))


def _allowed_cores(device: torch.device) -> int:
    """Counts this process's affinity and its container's quota, where those say anything."""
    if device.type != "cpu" or is_pinned():
        return 1 << 20
    from loky import cpu_count

    return cpu_count()


def _affordable(plans: Sequence[Plan], most: int) -> int:
    work, memory = zip(*map(_needs, plans), strict=True)
    if most < 2 or max(work) < _LEAST_WORK:
        return 1
    return max(1, min(most, int(_MEMORY_SHARE * available_memory() / max(memory))))


def _needs(plan: Plan) -> tuple[int, int]:
    """Rough counts of the multiplications in an epoch's forward passes, and of the bytes in use."""
    run, s, frames = plan.run, plan.run.settings, [len(video.labels) for video in plan.videos.train]
    layers = s.layers + (s.stages - 1) * s.later_layers
    weights = layers * s.width**2 * (s.kernel_size + 1) + run.feature_dim * s.width
    # Each weight has a gradient and Adam's two moments. A refiner also holds ten backbones for each fold.
    copies = 4 + (30 * run.refiner.folds if run.refiner else 0)
    # A batch's features exist three times: as read, as scaled or padded, and for the next batch.
    frame_bytes = 3 * 4 * run.feature_dim * run.sampling.feature_step + _ACTIVATION_BYTES * layers * s.width
    batch = min(s.batch_size, len(frames)) * max(frames)
    return sum(frames) * weights, _PROCESS_BYTES + 4 * copies * weights + batch * frame_bytes


def available_memory(root: Path = Path("/")) -> int:
    """In bytes, and within the limit of any Linux control group, as a container or a cluster's job has."""
    import psutil

    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for one in (group, *group.parents):
                for path in (
                    one / "memory.max",
                    "memory" / one / "memory.limit_in_bytes",
                ):  # versions 2 and 1
                    with suppress(OSError, ValueError):  # absent, or "max"
                        limits.append(int((root / "sys/fs/cgroup" / path).read_text()))
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])
