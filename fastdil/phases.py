"""A dilated op as an ordinary one on each phase: the frames p, p + dilation, p + 2*dilation..."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.padding import clear_padding


def by_phases(
    op: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    lengths: Tensor | None,
    dilation: int,
) -> Tensor:
    """`op(*inputs, mask=, lengths=)`, with each phase of each (C,T) sequence as a sequence of its own."""
    batch, _, frames = inputs[0].shape
    if mask is None and (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        # A graph must serve any length, so it pads all phases to one size.
        lengths = torch.ones_like(inputs[0][:, 0], dtype=torch.int64).sum(1) if lengths is None else lengths
        steps, longer = (frames + dilation - 1) // dilation, 0
        inputs = [F.pad(x, (0, steps * dilation - frames)) for x in inputs]
    else:
        dilation = min(dilation, frames)
        steps, longer = frames // dilation, frames % dilation  # the first phases have one more frame
    inputs = [clear_padding(x, lengths) for x in inputs]  # a phase that is all padding keeps one frame

    def run(first: int, count: int, size: int) -> Tensor:
        """(B,C,steps+1,count) for some phases of one size."""

        def folded(x: Tensor) -> Tensor:
            return x[..., first:].unfold(2, count, dilation)[:, :, :size].permute(0, 3, 1, 2).flatten(0, 1)

        own_mask, own_lengths = None if mask is None else folded(mask[:, None]), None
        if lengths is not None:
            ahead = lengths[:, None] - torch.arange(first, first + count, device=lengths.device)
            own_lengths = ((ahead + dilation - 1) // dilation).clamp(min=1).flatten()
        result = op(*map(folded, inputs), mask=own_mask, lengths=own_lengths)
        return F.pad(result.unflatten(0, (batch, count)).permute(0, 2, 3, 1), (0, 0, 0, steps + 1 - size))

    parts = [run(0, longer, steps + 1)] if longer else []
    result = torch.cat([*parts, run(longer, dilation - longer, steps)], 3).flatten(2)[..., :frames]
    return clear_padding(result, lengths).contiguous()
