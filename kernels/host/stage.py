"""Runs a stage: allocates what its schedule needs, and hands it this call's tensors and sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.device.weight_grads import Region
from fastdil.kernels.host import chip
from fastdil.kernels.host.arguments import batch_of, view_of
from fastdil.kernels.host.backward import Backward
from fastdil.kernels.host.forward import Forward
from fastdil.kernels.host.launch import Tensors, Wide, fixed_types
from fastdil.kernels.host.schedule import NO_BIAS, Inputs, Schedule
from fastdil.kernels.host.shapes import Buffers, allocate, ceil_div, shape_of, tiles
from fastdil.spec import StageCall, StageGradients, StageOutputs

fixed_types(Region)
_forward_schedule, _backward_schedule = lru_cache(256)(Forward), lru_cache(256)(Backward)


def _schedule(kind: Any, call: StageCall, *options: Any) -> Any:
    shape, device = shape_of(call), call.x.device
    gpu = chip.of(device)
    return kind(
        shape,
        tiles(shape.width.size, call.dtype, chip.convolutions_use_tf32(device), gpu.hopper),
        gpu,
        *options,
    )


def _run(work: Schedule, call: StageCall, outputs: StageOutputs, buffers: Buffers, **own: Any) -> None:
    batch = batch_of(call.x, call.lengths, call.mask, call.stage.kernel_size)
    inputs = Inputs(
        row_tiles=ceil_div(batch.rows, work.tiles.rows),
        batch=batch,
        input_batch=batch if call.mask is None or call.stage.softmax else batch._replace(mask=None),
        seed=(call.seed,),
        x=view_of(call.x),
        logits=view_of(outputs.logits),
        features=view_of(outputs.features),
        **buffers._asdict(),
        **own,
    )
    work.program.run(call.x.device, inputs)


def forward(call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor]) -> None:
    work = _schedule(_forward_schedule, call, bool(saved))
    buffers = Buffers(*saved) if saved else allocate(work.shape, call.x, save=False)
    slots, parameters, table = buffers.activations, Tensors(call.parameters), work.shape.table
    _run(
        work,
        call,
        outputs,
        buffers,
        scratch=slots.new_empty((2, *slots.shape[1:])) if saved else slots,
        parameters=parameters,
        input_bias=(parameters[table.input.bias],) if table.input else NO_BIAS,
        class_bias=(parameters[table.output.bias],) if table.output else NO_BIAS,
    )


def backward(call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients) -> None:
    work = _schedule(_backward_schedule, call, grads.x is not None, tuple(grads.wanted))
    form, buffers, sequences = work.shape.form, Buffers(*saved), call.x.shape[0]
    empty, (_, rows, padded) = buffers.activations.new_empty, buffers.activations.shape
    regions, used, row_tiles = [], 0, ceil_div(rows, work.tiles.rows)
    for start, size, most_splits, least_tiles in work.regions:
        regions.append(Region(start, size, Wide(used), min(most_splits, ceil_div(row_tiles, least_tiles))))
        used += size * regions[-1].splits
    layers, inputs, classes = regions
    _run(
        work,
        call,
        incoming,
        buffers,
        scratch=empty((work.scratch_slots, rows, padded)),
        parameters=Tensors(call.parameters) if form.folded else None,
        grad_x=view_of(grads.x),
        sequences=sequences,
        edges=empty((sequences, form.taps, padded), dtype=torch.float32) if form.replicate else None,
        flat=grads.parameters,
        partials=empty(used, dtype=torch.float32),
        layer_region=layers,
        input_region=inputs,
        class_region=classes,
        layer_splits=layers.splits,
        input_splits=inputs.splits,
        class_splits=classes.splits,
    )
