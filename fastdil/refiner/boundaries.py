"""Reads from the frames where each boundary between two segments belongs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.refiner.segments import Segments, accumulator

_ONE = 2**24  # probabilities are summed in fixed point, so that a batch's other videos change no rounding


@torch.no_grad()
def best_moves(segments: Segments, classes: Tensor, probabilities: Tensor) -> Tensor:
    """(N,): the frames by which each segment's start should move, given the frames' probabilities (B,K,T).

    A start may go anywhere between the middles of its two segments. It goes where the fewest frames are
    expected to be on the wrong side for `classes` (N,), and no further than it must.
    """
    count, origin = len(segments), segments.video * segments.frames
    starts, middles = origin + segments.starts, origin + (segments.starts + segments.ends) // 2
    times = torch.arange(len(segments.runs) * segments.frames, device=starts.device)
    later = torch.searchsorted(middles, times)  # whose start may move to each frame; N after the last
    padded = F.pad(classes, (1, 1))
    before, after = (
        probabilities.gather(1, padded[side].view(-1, 1, segments.frames))
        .flatten()
        .to(accumulator(probabilities))
        for side in (later, later + 1)
    )
    gains = ((before - after) * _ONE).round().long()
    totals = gains.cumsum(0) - gains
    best = _reduced(totals, later, count + 1, "amax")

    moves = times - F.pad(starts, (0, 1))[later]
    ranks = torch.where(totals == best[later], 2 * moves.abs() + (moves > 0), 2 * len(times))
    nearest = _reduced(ranks, later, count + 1, "amin")[:count]
    return torch.where(nearest % 2 == 1, nearest // 2, -(nearest // 2)) * (segments.index > 0)


def offsets_of(segments: Segments, moves: Tensor, shares: Tensor) -> Tensor:
    """(N,2) offsets that move each start and end by its share (N,2) of the way.

    Two neighbours take the mean of their shares, so that their masks still meet.
    """
    shares = shares.to(accumulator(shares)).clamp(0, 1)
    starts = moves * (shares[:, 0] + shares[:, 1].roll(1)) / 2
    ends = starts.roll(-1)  # the first start of a video never moves, so neither does the last end
    sizes = segments.ends - segments.starts
    return torch.stack([(starts + ends) / (2 * sizes), ((ends - starts) / sizes).log1p()], 1)


def _reduced(values: Tensor, groups: Tensor, count: int, reduction: str) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, groups, values, reduction, include_self=False)
