"""The processes that train together under `torchrun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fastdil.workflow.devices import choose_device, computing_on
from fastdil.workflow.reporting import InputError, PeerError

Value = TypeVar("Value")


class Team(NamedTuple):
    """This process's place. The leader alone writes files and reports."""

    device: torch.device
    rank: int = 0
    size: int = 1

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


@contextmanager
def joined_team(device_name: str, backend: str = "auto") -> Iterator[Team]:
    """Joins torchrun's process group, if there is one, and restores the caller's random state."""
    device = choose_device(device_name)
    gpus = [device] if device.type == "cuda" else []
    if gpus:
        torch.cuda.set_device(device)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if starts:
        # Torch loads this later anyway, and its default arguments would then keep the group alive.
        # The group's threads would outlast the interpreter, which sometimes aborts the process.
        import_module("torch.distributed.nn")
        dist.init_process_group("nccl" if gpus else "gloo")
    try:
        with torch.random.fork_rng(gpus), computing_on(device, backend):
            grouped = dist.is_available() and dist.is_initialized()
            yield Team(device, dist.get_rank(), dist.get_world_size()) if grouped else Team(device)
    finally:
        if starts:
            dist.destroy_process_group()
