"""The processes of a command: those of `torchrun`, which train one run together, or those of `--jobs`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fastdil import backends
from fastdil.workflow.devices import choose_device, computing_on
from fastdil.workflow.fitting.workers import run_titled, side_by_side
from fastdil.workflow.reporting import InputError, PeerError

Value = TypeVar("Value")


class Team(NamedTuple):
    """This process's place. The leader alone writes files and reports."""

    device: torch.device
    rank: int = 0
    size: int = 1
    graphs: bool = True  # whether a GPU replays its work as CUDA graphs
    places: tuple[torch.device, ...] = ()  # a device for each process that `share` may start

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, once all have arrived."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all at the end. Bad input in any process stops them all, with one message."""
        failure = None
        try:
            yield
        except InputError as error:
            if self.size == 1:
                raise
            failure = str(error)
        for message in self.gather(failure):
            if message is not None:
                raise (InputError if self.leads else PeerError)(message)

    def share(self, tasks: Mapping[str, Callable[["Team"], Value]]) -> list[Value]:
        """Runs tasks, which are keyed by their titles, side by side if there are places for them."""
        count = min(len(tasks), len(self.places))
        if count < 2:
            return [run_titled(title, task, self) for title, task in tasks.items()]
        teams = [self._replace(device=self.places[i], places=self.places[i::count]) for i in range(count)]
        return side_by_side(
            {title: partial(_in_worker, task, backends.chosen()) for title, task in tasks.items()}, teams
        )


def _in_worker(task: Callable[[Team], Value], backend: str, team: Team) -> Value:
    with _working_on(team.device, backend):
        return task(team)


@contextmanager
def _working_on(device: torch.device, backend: str) -> Iterator[None]:
    """Restores the caller's random state at the end."""
    gpus = [device] if device.type == "cuda" else []
    if gpus:
        torch.cuda.set_device(device)
    with torch.random.fork_rng(gpus), computing_on(device, backend):
        yield


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def joined_team(device_name: str, backend: str = "auto") -> Iterator[Team]:
    """Joins torchrun's process group, if there is one."""
    device = choose_device(device_name)
    with _working_on(device, backend), ExitStack() as leaving:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            # Torch loads this later anyway, and its default arguments would then keep the group alive.
            # The group's threads would outlast the interpreter, which sometimes aborts the process.
            import_module("torch.distributed.nn")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            leaving.callback(dist.destroy_process_group)
        grouped = dist.is_available() and dist.is_initialized()
        yield Team(device, dist.get_rank(), dist.get_world_size()) if grouped else Team(device)
