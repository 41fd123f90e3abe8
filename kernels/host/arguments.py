"""Describes a caller's tensors in the structs that the kernels take."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fastdil.kernels.device.frames import Batch, View
from fastdil.kernels.host.launch import Wide
from fastdil.kernels.host.shapes import axis

MAX_ROWS = 2**31 - 2**16  # row numbers are 32 bits wide, and a tile may overhang; offsets have 64


@dataclass(frozen=True, eq=False)
class Layout:
    frames_contiguous: bool  # or else the channels are


class _Absent(NamedTuple):
    ptr: None = None


ABSENT: Any = _Absent()  # in the place of a View
_FRAMES_CONTIGUOUS, _CHANNELS_CONTIGUOUS = Layout(True), Layout(False)


def view_of(tensor: Tensor | None) -> View:
    if tensor is None:
        return ABSENT
    (_, channels, frames), (batch_stride, channel_stride, frame_stride) = tensor.shape, tensor.stride()
    if frame_stride == 1 or frames == 1:
        return View(tensor, Wide(batch_stride), Wide(channel_stride), axis(channels), _FRAMES_CONTIGUOUS)
    if channel_stride == 1:
        return View(tensor, Wide(batch_stride), Wide(frame_stride), axis(channels), _CHANNELS_CONTIGUOUS)
    return view_of(tensor.contiguous())


def batch_of(x: Tensor, lengths: Tensor | None, mask: Tensor | None, reach: int = 1) -> Batch:
    """`reach` is how many sequence lengths a kernel may add to a row number."""
    *_, sequences, _, frames = x.shape
    if (sequences + reach) * frames > MAX_ROWS:
        raise ValueError(
            f"the Triton back end takes (B + kernel_size) * T up to {MAX_ROWS}, got B={sequences}, T={frames}"
        )
    return Batch(frames, sequences * frames, lengths, mask)
