"""Runs an attention stage: adds its own buffers to those of stage.py."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.host import stage
from fastdil.kernels.host.arguments import view_of
from fastdil.kernels.host.attention_schedules import AttentionBackward, AttentionForward
from fastdil.kernels.host.attention_shapes import AttentionLayer, Buffers, allocate, sequence_tiles, shape_of
from fastdil.kernels.host.windows import check_frames
from fastdil.spec import Kept, StageCall, StageGradients, StageOutputs

_forward_schedule, _backward_schedule = lru_cache(256)(AttentionForward), lru_cache(256)(AttentionBackward)


def _inputs(
    call: StageCall, cut: AttentionLayer, slots: Tensor, work_columns: int, parts: int
) -> dict[str, Any]:
    """`parts` is how many pairs of sums each tile leaves for the norm."""
    check_frames(call.x)
    (_, rows, padded), tiles = slots.shape, sequence_tiles(call.x, cut.head)
    return {
        "sequence_tiles": tiles,
        "working": slots.new_empty(rows * work_columns),
        "tile_sums": slots.new_empty((tiles, parts, 2, padded), dtype=torch.float32),
        "context_view": view_of(call.context),
        "context": None if call.context is None else slots.new_empty((rows, padded)),
    }


def forward(call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None) -> None:
    shape, save = shape_of(call), bool(saved)
    buffers = Buffers(*saved) if save else allocate(shape, call.x, save=False)
    work = stage.schedule(_forward_schedule, shape, call, call.context is not None, save)
    columns = (
        work.cut.slots.normed if work.cut.tiles.step == shape.width.padded else work.cut.slots.update_grad
    )
    stage.run_forward(
        work, call, outputs, buffers, save, kept, **_inputs(call, work.cut, buffers.activations, columns, 1)
    )


def backward(call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients) -> None:
    shape, buffers = shape_of(call), Buffers(*saved)
    wanted = grads.context is not None, grads.x is not None, tuple(grads.wanted)
    work = stage.schedule(_backward_schedule, shape, call, call.context is not None, *wanted)
    slots, columns = buffers.activations, min(shape.depth, 2) * work.cut.slots.end
    stage.run_backward(
        work,
        call,
        incoming,
        grads,
        buffers,
        **_inputs(call, work.cut, slots, columns, work.parts),
        grad_context_view=view_of(grads.context),
        grad_context=None if grads.context is None else slots.new_empty(slots.shape[1:]),
        means=torch.empty_like(buffers.statistics[0]),
        deltas=torch.empty_like(buffers.normalisers[0]),
    )
