"""What the launchers need to know of the GPU and of torch's settings."""

from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastdil import torch_private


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


def convolutions_use_tf32(device: torch.device) -> bool:
    """Without cuDNN, torch's convolutions are matrix products and follow their setting."""
    operation = "conv" if torch_private.is_cudnn_enabled() else "matmul"
    return device.type == "cuda" and torch_private.float32_precision("cuda", operation) == "tf32"


_saved_in_tf32: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()


def tf32_of_both_passes(setting: bool, saved: Tensor, is_backward: bool) -> bool:
    """Attention's backward pass keeps the `setting` of the forward pass that wrote `saved`.

    It subtracts saved sums from ones that it computes again, and those must be rounded alike.
    """
    if is_backward:
        return _saved_in_tf32.get(saved.untyped_storage(), setting)
    _saved_in_tf32[saved.untyped_storage()] = setting
    return setting


def wait_unless_capturing(device: torch.device) -> bool:
    """Returns whether all that was launched is done, so that any stream may read its results."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.current_stream().synchronize()
    return True
