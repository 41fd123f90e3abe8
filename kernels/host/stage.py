"""Runs a stage: allocates what its schedule needs, and hands it this call's tensors and sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.host import chip
from fastdil.kernels.host.arguments import batch_of, view_of
from fastdil.kernels.host.backward import Backward
from fastdil.kernels.host.forward import Forward
from fastdil.kernels.host.launch import Tensors
from fastdil.kernels.host.schedule import NO_BIAS, Inputs, Schedule
from fastdil.kernels.host.shapes import Buffers, StageShape, allocate, ceil_div, shape_of, tiles
from fastdil.spec import Kept, StageCall, StageGradients, StageOutputs

_forward_schedule, _backward_schedule = lru_cache(256)(Forward), lru_cache(256)(Backward)


def schedule(kind: Any, shape: StageShape, call: StageCall, *options: Any) -> Any:
    gpu = chip.of(call.x.device)
    return kind(shape, tiles(shape.width.size, shape.dtype, call.precision, gpu.hopper), gpu, *options)


def _inputs(work: Schedule, call: StageCall, outputs: StageOutputs, buffers: Any, **own: Any) -> Inputs:
    batch = batch_of(call.x, call.lengths, call.mask, work.shape.form.size)
    row_tiles = ceil_div(batch.rows, work.tiles.rows)
    return Inputs(
        row_tiles=row_tiles,
        merged_programs=row_tiles + work.merged_jobs,
        sequences=batch.rows // batch.frames,
        batch=batch,
        input_batch=batch if call.mask is None or call.stage.softmax else batch._replace(mask=None),
        seed=(call.seed,),
        x=view_of(call.x),
        logits=view_of(outputs.logits),
        features=view_of(outputs.features),
        **buffers._asdict(),
        **own,
    )


def forward(call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None) -> None:
    work = schedule(_forward_schedule, shape_of(call), call, bool(saved))
    buffers = Buffers(*saved) if saved else allocate(work.shape, call.x, save=False)
    run_forward(work, call, outputs, buffers, bool(saved), kept)


def run_forward(
    work: Forward,
    call: StageCall,
    outputs: StageOutputs,
    buffers: Any,
    save: bool,
    kept: Kept | None = None,
    **own: Any,
) -> None:
    slots, parameters, table, device = buffers.activations, call.parameters, work.shape.table, call.x.device
    packed = None if kept is None else kept.get(work)
    inputs = _inputs(
        work,
        call,
        outputs,
        buffers._replace(**packed) if packed else buffers,
        scratch=slots.new_empty(2, slots.size(1), work.shape.width.padded) if save else slots,
        parameters=Tensors(parameters),
        input_bias=(parameters[table.input.bias],) if table.input else NO_BIAS,
        class_bias=(parameters[table.output.bias],) if table.output else NO_BIAS,
        **own,
    )
    (work.after_packing if packed else work.program).run(device, inputs)
    if kept is not None and not packed and chip.wait_unless_capturing(device):
        kept.setdefault(work, {"weights": buffers.weights, "biases": buffers.biases})


def backward(call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients) -> None:
    wanted = grads.x is not None, tuple(grads.wanted)
    work = schedule(_backward_schedule, shape_of(call), call, *wanted)
    run_backward(work, call, incoming, grads, Buffers(*saved))


def run_backward(
    work: Backward, call: StageCall, incoming: StageOutputs, grads: StageGradients, buffers: Any, **own: Any
) -> None:
    form, empty, (_, rows, padded) = work.shape.form, buffers.activations.new_empty, buffers.activations.shape
    (layers, first, classes), partials = work.regions_for(ceil_div(rows, work.tiles.rows))
    inputs = _inputs(
        work,
        call,
        incoming,
        buffers,
        scratch=empty(work.scratch_slots, rows, padded),
        parameters=Tensors(call.parameters) if form.folded else None,
        grad_x=view_of(grads.x),
        edges=empty(len(call.x), form.taps, padded, dtype=torch.float32) if form.replicate else None,
        flat=grads.parameters,
        partials=empty(partials, dtype=torch.float32),
        layer_region=layers,
        input_region=first,
        class_region=classes,
        layer_splits=layers.splits,
        input_splits=first.splits,
        class_splits=classes.splits,
        **own,
    )
    work.program.run(call.x.device, inputs)
