"""Records the launches of the Triton back end instead of running them."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import fastdil
from fastdil.kernels import backend, launch


class Recorded(NamedTuple):
    kernel: Any
    options: launch.Options
    grid: tuple
    args: tuple

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def key(self):
        """All that its compilation depends on."""
        kinds = [self.name, self.options]
        launch.lower(self.args, kinds)
        return tuple(kinds)


@contextmanager
def recorded_launches():
    launches = []

    def bind(self, kernel, options, grid, *fixed):
        return lambda *leading: launches.append(Recorded(kernel, options, grid, (*leading, *fixed)))

    with (
        mock.patch.multiple(launch.Queue, __init__=lambda self, device: None, bind=bind),
        mock.patch.object(backend, "refusal", lambda device: None),
        fastdil.use_backend("triton"),
    ):
        yield launches
