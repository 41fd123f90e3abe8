"""A batch's segments, packed end to end, and their frames cut into tiles of one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdil.intervals import Runs

MOST_TILE_FRAMES = 64


class FrameTiles(NamedTuple):
    """J tiles of P slots. A tile lies within one segment, so all its frames have the same readers."""

    frames: Tensor  # (J,P) indices into the batch's B*T frames; an empty slot repeats the last one
    filled: Tensor  # (J,P)
    segment: Tensor  # (J,)
    readers: Tensor  # (J,3) the previous, own and next segment; N where the video has none


@dataclass(frozen=True)
class Segments:
    """N segments: those of the first video in time order, then the second's, and so on."""

    runs: Sequence[Runs]  # each video's, on the host
    frames: int  # T, padding included
    video: Tensor  # (N,)
    index: Tensor  # (N,) within the video
    starts: Tensor  # (N,)
    ends: Tensor  # (N,)
    labels: Tensor  # (N,)
    lengths: Tensor  # (B,)
    tiles: FrameTiles
    frame_logits: Tensor | None = None  # (B,K,T), once a refiner's frame head has seen them

    def __len__(self) -> int:
        return self.starts.shape[0]


def pack(runs: Sequence[Runs], frames: int, device: torch.device) -> Segments:
    """Lays the segments out on the host, so that the device never has to report a size."""
    counts = np.array([len(one.starts) for one in runs])
    starts, ends, labels = (np.concatenate(field) for field in zip(*runs, strict=True))
    video, index = _spread(counts)
    sizes, total = ends - starts, len(starts)

    # No larger than the mean segment, so that there are fewer empty slots than frames.
    slots = min(int(sizes.mean()), MOST_TILE_FRAMES)
    segment, tile = _spread(-(-sizes // slots))
    times = (starts[segment] + tile * slots)[:, None] + np.arange(slots)
    last = ends[segment, None] - 1
    previous = np.where(index[segment] > 0, segment - 1, total)
    following = np.where(index[segment] < counts[video[segment]] - 1, segment + 1, total)

    def upload(array: np.ndarray) -> Tensor:
        return to_device(array if array.dtype == bool else array.astype(np.int64, copy=False), device)

    flat = np.minimum(times, last) + video[segment, None] * frames
    tiles = FrameTiles(
        *map(upload, (flat, times <= last, segment, np.stack([previous, segment, following], 1)))
    )
    lengths = np.array([one.ends[-1] for one in runs])
    video_, index_, starts_, ends_, labels_ = upload(np.stack([video, index, starts, ends, labels]))
    return Segments(runs, frames, video_, index_, starts_, ends_, labels_, upload(lengths), tiles)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    # CUDA stages pageable memory before the call returns, so the array may go.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end: each member's group, and its place in it."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


# Each device has one way to add rows in a fixed order, and the other way is its atomic one.
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with a deterministic gradient."""
    return x[index] if x.is_cuda else x.index_select(0, index.flatten()).unflatten(0, index.shape)


def sum_rows(x: Tensor, index: Tensor, count: int) -> Tensor:
    """Row n of the result is the deterministic sum of the rows of `x` whose index is n."""
    sums = x.new_zeros(count, *x.shape[1:])
    return sums.index_put((index,), x, accumulate=True) if x.is_cuda else sums.index_add(0, index, x)


def tiled(x: Tensor, tiles: FrameTiles) -> Tensor:
    """(B,C,T) as (J,P,C). It never reads padding."""
    return take_rows(x.transpose(1, 2).flatten(0, 1), tiles.frames)


def segment_means(x: Tensor, segments: Segments) -> Tensor:
    """(B,C,T) to (N,C)."""
    tiles = segments.tiles
    shares = tiles.filled / (segments.ends - segments.starts)[tiles.segment, None].to(accumulator(x))
    parts = (shares[:, None].to(x.dtype) @ tiled(x, tiles))[:, 0]
    return sum_rows(parts.to(accumulator(x)), tiles.segment, len(segments)).to(x.dtype)


def accumulator(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
