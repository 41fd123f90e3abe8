"""Gives CPU tensors TF32, as a GPU's have."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from fastdil import precision


@contextmanager
def tf32(allowed=True):
    settings = SimpleNamespace(conv=allowed, matmul=allowed)
    with mock.patch.multiple(precision, has_tf32=lambda x: True, _tf32=settings):
        yield settings


@contextmanager
def tf32_in_turn(forward, backward):
    """The setting changes as the backward pass reads what was saved."""
    with tf32(forward) as settings:

        def unpack(tensor):
            settings.conv = settings.matmul = backward
            return tensor.clone()

        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
            yield
