import pytest
import torch

import fastdil
from fastdil.backends import cpu


@pytest.fixture(params=cpu.instruction_sets())
def each_set(request):
    """Fresh buffers are full of NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    with fastdil.use_backend("cpu"), cpu.use_instruction_set(request.param):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
