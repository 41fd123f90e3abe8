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
from fastdil.kernels.host.shapes import Buffers, StageShape, allocate, ceil_div, shape_of, tiles
from fastdil.spec import StageCall, StageGradients, StageOutputs

fixed_types(Region)
_forward_schedule, _backward_schedule = lru_cache(256)(Forward), lru_cache(256)(Backward)


def schedule(kind: Any, shape: StageShape, device: torch.device, *options: Any) -> Any:
    gpu = chip.of(device)
    return kind(
        shape,
        tiles(shape.width.size, shape.dtype, chip.convolutions_use_tf32(device), gpu.hopper),
        gpu,
        *options,
    )


def _run(work: Schedule, call: StageCall, outputs: StageOutputs, buffers: Any, **own: Any) -> None:
    batch = batch_of(call.x, call.lengths, call.mask, work.shape.form.size)
    inputs = Inputs(
        row_tiles=ceil_div(batch.rows, work.tiles.rows),
        sequences=call.x.shape[0],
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
    work = schedule(_forward_schedule, shape_of(call), call.x.device, bool(saved))
    buffers = Buffers(*saved) if saved else allocate(work.shape, call.x, save=False)
    run_forward(work, call, outputs, buffers, bool(saved))


def run_forward(
    work: Forward, call: StageCall, outputs: StageOutputs, buffers: Any, save: bool, **own: Any
) -> None:
    slots, parameters, table = buffers.activations, Tensors(call.parameters), work.shape.table
    _run(
        work,
        call,
        outputs,
        buffers,
        scratch=slots.new_empty((2, *slots.shape[1:])) if save else slots,
        parameters=parameters,
        input_bias=(parameters[table.input.bias],) if table.input else NO_BIAS,
        class_bias=(parameters[table.output.bias],) if table.output else NO_BIAS,
        **own,
    )


def backward(call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients) -> None:
    wanted = grads.x is not None, tuple(grads.wanted)
    work = schedule(_backward_schedule, shape_of(call), call.x.device, *wanted)
    run_backward(work, call, incoming, grads, Buffers(*saved))


def run_backward(
    work: Backward, call: StageCall, incoming: StageOutputs, grads: StageGradients, buffers: Any, **own: Any
) -> None:
    form, sequences = work.shape.form, call.x.shape[0]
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
        edges=empty((sequences, form.taps, padded), dtype=torch.float32) if form.replicate else None,
        flat=grads.parameters,
        partials=empty(used, dtype=torch.float32),
        layer_region=layers,
        input_region=inputs,
        class_region=classes,
        layer_splits=layers.splits,
        input_splits=inputs.splits,
        class_splits=classes.splits,
        **own,
    )
