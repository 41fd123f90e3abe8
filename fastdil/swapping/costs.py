"""Estimates whether a series is faster on the kernels or as written.

Times are in nanoseconds for inference on one core. Training usually gains more. They are fitted to random
shapes. The kernels gain less with AVX-512 than with AVX2, so they are chosen only where they win with both.

The choice must not depend on timing or on the gradient mode: a checkpointed call has to take the same
path twice, to draw the same dropout.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastdil.swapping.layers import ConvStep

_MARGIN = 1.25  # the estimates are off by about this much
_SMALL_INPUT = 20_480  # for one sequence with up to this many values, torch skips oneDNN's slow start


class Costs(NamedTuple):
    convs: int
    growth: int  # how many more frames the output has. The kernels compute the longer of the two
    our_frame: float
    torch_frame: float
    torch_dropout: float  # what dropout adds to that
    packing: float  # how much longer than torch the kernels take to rearrange the weights


def estimate(steps: Sequence[ConvStep]) -> Costs:
    """Both sides round channels up to whole vectors, which costs the kernels more in a narrow network."""
    shapes = [conv.shape for step in steps for conv in (step.conv, step.shortcut) if conv is not None]
    # The kernels transpose their input, and a block of a wide one leaves the cache.
    read = _rounded(shapes[0][1], 16)
    ours, theirs, dropout = read * (1.5 if read > 256 else 0.3), 0.0, 0.0
    for outputs, inputs, taps in shapes:
        ours += _rounded(outputs, 16) * (0.011 * taps * _rounded(inputs, 8) + 1.3)
        theirs += _rounded(outputs, 8) * 0.022 * taps * inputs + 0.5 * (inputs + outputs)
    for step in steps:
        spec, (outputs, inputs, _) = step.spec, step.conv.shape
        passes = (spec.before, spec.activation, spec.residual, spec.after)
        theirs += outputs * sum(1.8 if one == "gelu" else 0.8 for one in passes if one)
        if not spec.channel_dropout:
            dropout += 6.0 * (inputs * bool(spec.input_dropout) + outputs * bool(spec.dropout))
    # A large weight leaves the cache, so each of its values costs more.
    packing = sum(size * (1.2 + size / 1e6) for size in map(math.prod, shapes))
    return Costs(len(shapes), steps[0].growth, ours, theirs, dropout, packing)


def beats_torch(costs: Costs, x: Any, drops: bool, packs: bool) -> bool:
    if not (isinstance(x, Tensor) and x.is_cpu and x.dim() == 3):
        return False
    batch, channels, frames = x.shape
    start = 45_000 if batch == 1 and channels * frames <= _SMALL_INPUT else 110_000
    theirs = start * costs.convs + batch * (frames + costs.growth) * (
        costs.torch_frame + drops * costs.torch_dropout
    )
    ours = 90_000 + 20_000 * costs.convs + batch * (frames + max(costs.growth, 0)) * costs.our_frame
    return theirs > _MARGIN * (ours + packs * costs.packing)


def _rounded(channels: int, lanes: int) -> int:
    return -(-channels // lanes) * lanes
