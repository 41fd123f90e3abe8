"""Runs a stage: allocates what its schedule needs, and hands it this call's tensors and sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels import device
from fastdil.kernels.backward import Backward
from fastdil.kernels.forward import Forward
from fastdil.kernels.frames import batch_of, view_of
from fastdil.kernels.launch import Tensors, Wide
from fastdil.kernels.plan import Buffers, Plan, Tiles, allocate, ceil_div, plan_of, tiles
from fastdil.kernels.weight_grads import Region
from fastdil.spec import StageCall, StageGradients, StageOutputs

_forward_schedule, _backward_schedule = lru_cache(256)(Forward), lru_cache(256)(Backward)


def _prepare(
    call: StageCall, outputs: StageOutputs
) -> tuple[tuple[Plan, Tiles, device.Chip], tuple[Any, ...]]:
    """What selects a schedule, and the first of its `schedule.Inputs`."""
    plan, x = plan_of(call), call.x
    chip = device.chip(x.device)
    cut = tiles(plan.width.size, call.dtype, device.convolutions_use_tf32(x.device), chip.hopper)
    batch = batch_of(x, call.lengths, call.mask, call.stage.kernel_size)
    input_batch = batch if call.mask is None or call.stage.softmax else batch._replace(mask=None)
    views = (view_of(x), view_of(outputs.logits), view_of(outputs.features))
    return (plan, cut, chip), (
        ceil_div(batch.rows, cut.rows),
        batch,
        input_batch,
        (call.seed,),
        *views,
    )


def forward(call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor]) -> None:
    shape, common = _prepare(call, outputs)
    buffers = Buffers(*saved) if saved else allocate(shape[0], call.x, save=False)
    slots, parameters = buffers.activations, Tensors(call.parameters)
    scratch = slots.new_empty((2, *slots.shape[1:])) if saved else slots
    inputs = (*common, *buffers, scratch, parameters, parameters[1:2], parameters[-1:])
    _forward_schedule(*shape, bool(saved)).program.run(call.x.device, inputs)


def backward(call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients) -> None:
    shape, common = _prepare(call, incoming)
    kinds, row_tiles, sequences = shape[0].layers, common[0], call.x.shape[0]
    work = _backward_schedule(*shape, grads.x is not None, tuple(grads.wanted))
    buffers = Buffers(*saved)
    _, rows, padded = buffers.activations.shape
    scratch = buffers.activations.new_empty((work.scratch_slots, rows, padded))
    edges = (
        scratch.new_empty((sequences, kinds.taps, padded), dtype=torch.float32) if kinds.replicate else None
    )

    regions, used = [], 0
    for start, size, most_splits, least_tiles in work.shares:
        regions.append(Region(start, size, Wide(used), min(most_splits, ceil_div(row_tiles, least_tiles))))
        used += size * regions[-1].splits
    partials = scratch.new_empty(used, dtype=torch.float32)
    parameters = Tensors(call.parameters) if kinds.folded else None
    own = (
        view_of(grads.x),
        sequences,
        edges,
        grads.parameters,
        partials,
        *regions,
        *(r.splits for r in regions),
    )
    work.program.run(call.x.device, (*common, *buffers, scratch, parameters, None, None, *own))
