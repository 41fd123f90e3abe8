import warnings
from contextlib import nullcontext

import pytest
import torch

from tests.replay.recorded_graphs import recorded_graphs


@pytest.fixture
def device():
    """Where graphs are replayed: the GPU, or else recordings on the CPU. An unexpected notice is an error."""
    on_gpu = torch.cuda.is_available()
    with (
        nullcontext() if on_gpu else recorded_graphs(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "fastdil.(TrainStep|freeze)")
        warnings.filterwarnings(
            "ignore", "This instance was constructed with capturable" if not on_gpu else "^$"
        )
        yield "cuda" if on_gpu else "cpu"
