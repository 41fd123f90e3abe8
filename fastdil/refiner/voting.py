"""From refined segments back to frames."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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
    batch, frames = len(segments.runs), segments.frames
    origin = segments.video * frames
    ballots = (probabilities.to(accumulator(probabilities)) * _ONE).round().long()
    bounds, order = torch.cat([origin + starts, origin + ends]).sort()
    # Row i holds the votes after the first i boundaries. The segments' own rows follow.
    running = F.pad(torch.cat([ballots, -ballots])[order].cumsum(0), (0, 0, 1, 0))
    table = torch.cat([running, ballots])
    (most, winners), totals = table.max(1), table.sum(1)

    times = torch.arange(batch * frames, device=origin.device)
    covering = torch.searchsorted(bounds, times, right=True)
    own = torch.searchsorted(origin + segments.starts, times, right=True) - 1
    rows = torch.where(totals[covering] > 0, covering, len(running) + own).view(batch, frames)
    valid = times[:frames] < segments.lengths[:, None]
    return Votes(winners[rows] * valid, (most / totals)[rows] * valid)
