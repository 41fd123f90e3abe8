"""What the launchers need to know of the GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    hopper: bool  # its tensor cores read operands from shared memory


H100 = Chip(132, 232448, True)


@cache
def of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return H100  # the interpreter stands in for one
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(
        properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major == 9
    )


def wait_unless_capturing(device: torch.device) -> bool:
    """Returns whether all that was launched is done, so that any stream may read its results."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.current_stream().synchronize()
    return True
