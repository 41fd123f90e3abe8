"""Records the launches of the Triton back end instead of running them."""

from contextlib import contextmanager
from unittest import mock

import fastdil
from fastdil.kernels import backend
from fastdil.kernels.host import launch


@contextmanager
def recorded_launches():
    launches = []

    def record(script, device, inputs):
        launches.extend(each.given(inputs) for each in script.launches)

    with (
        mock.patch.object(launch.Script, "run", record),
        mock.patch.object(backend, "refusal", return_value=None),
        fastdil.use_backend("triton"),
    ):
        yield launches


def name_of(recorded):
    return recorded.kernel.fn.__name__
