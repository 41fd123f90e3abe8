"""From refined segments back to frames."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.padding import valid_frames
from fastdil.refiner.segments import Segments, accumulator

_ONE = 2**32  # probabilities are summed in fixed point, so that a mask's end cancels its start exactly


class Votes(NamedTuple):
    """Both are zero in padding."""

    labels: Tensor  # (B,T)
    confidence: Tensor  # (B,T) the label's share of the votes


def refined_bounds(segments: Segments, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each mask's first frame and end, within its video. A mask may be empty."""
    shift, log_ratio = offsets.to(accumulator(offsets)).unbind(1)
    sizes, limit = segments.ends - segments.starts, segments.lengths[segments.video]
    growth = log_ratio.clamp(max=30).expm1() / 2

    def moved(bound: Tensor, change: Tensor) -> Tensor:
        return (bound + (change * sizes).clamp(-limit, limit).round().long()).clamp(min=0).minimum(limit)

    return moved(segments.starts, shift - growth), moved(segments.ends, shift + growth)


def vote(segments: Segments, probabilities: Tensor, starts: Tensor, ends: Tensor) -> Votes:
    """Each frame takes the class with the most probability (N,K) over the masks that cover it.

    A frame that no mask covers takes the vote of the segment that it started in.
    """
    table, rows = _count(segments, probabilities, starts, ends)
    (most, winners), valid = table.max(1), valid_frames(segments.lengths, segments.frames)
    return Votes(winners[rows] * valid, (most / table.sum(1))[rows] * valid)


def shares(segments: Segments, probabilities: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The labels of `vote`, and every class's share of the votes (B,K,T)."""
    table, rows = _count(segments, probabilities, starts, ends)
    valid = valid_frames(segments.lengths, segments.frames)
    parts = (table / table.sum(1, keepdim=True))[rows].transpose(1, 2)
    return table.max(1).indices[rows] * valid, parts * valid[:, None]


def _count(segments: Segments, probabilities: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """A table with K columns of votes, and each frame's row in it (B,T)."""
    batch, frames = len(segments.runs), segments.frames
    origin = segments.video * frames
    ballots = (probabilities.to(accumulator(probabilities)) * _ONE).round().long()
    bounds, order = torch.cat([origin + starts, origin + ends]).sort()
    # Row i holds the votes after the first i boundaries. The segments' own rows follow.
    running = F.pad(torch.cat([ballots, -ballots])[order].cumsum(0), (0, 0, 1, 0))
    table = torch.cat([running, ballots])

    times = torch.arange(batch * frames, device=origin.device)
    covering = torch.searchsorted(bounds, times, right=True)
    own = torch.searchsorted(origin + segments.starts, times, right=True) - 1
    return table, torch.where(table.sum(1)[covering] > 0, covering, len(running) + own).view(batch, frames)
