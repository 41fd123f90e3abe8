"""Runs a stage: allocates what its schedule needs, and hands it this call's tensors and sizes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.host import attention_shapes, chip, shapes
from fastdil.kernels.host.arguments import batch_of, view_of
from fastdil.kernels.host.attention_schedules import AttentionBackward, AttentionForward
from fastdil.kernels.host.backward import Backward
from fastdil.kernels.host.forward import Forward
from fastdil.kernels.host.launch import Tensors
from fastdil.kernels.host.schedule import NO_BIAS, Schedule
from fastdil.kernels.host.shapes import StageShape, ceil_div, tiles
from fastdil.spec import AttentionStage, Kept, StageCall, StageGradients, StageOutputs

# For each kind of stage: the module with its shape and buffers, and the schedules of its two passes.
_DILATED: Any = shapes, lru_cache(256)(Forward), lru_cache(256)(Backward)
_ATTENDING: Any = attention_shapes, lru_cache(256)(AttentionForward), lru_cache(256)(AttentionBackward)


def _schedule(kind: Any, shape: StageShape, call: StageCall, *options: Any) -> Any:
    gpu = chip.of(call.x.device)
    return kind(shape, tiles(shape.width.size, shape.dtype, call.precision, gpu.hopper), gpu, *options)


def _inputs(work: Schedule, call: StageCall, outputs: StageOutputs, buffers: Any) -> dict[str, Any]:
    """Those of both passes. Backward, `outputs` are their gradients."""
    batch = batch_of(call.x, call.lengths, call.mask, work.shape.form.size)
    row_tiles = ceil_div(batch.rows, work.tiles.rows)
    return {
        "row_tiles": row_tiles,
        "merged_programs": row_tiles + work.merged_jobs,
        "sequences": batch.rows // batch.frames,
        "batch": batch,
        # The mask reaches the input projection only through the softmax before it.
        "input_batch": batch if call.mask is None or call.stage.softmax else batch._replace(mask=None),
        "seed": (call.seed,),
        "x": view_of(call.x),
        "logits": view_of(outputs.logits),
        "features": view_of(outputs.features),
        **buffers._asdict(),
    }


def forward(call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None) -> None:
    layout, kind, _ = _ATTENDING if isinstance(call.stage, AttentionStage) else _DILATED
    work = _schedule(kind, layout.shape_of(call), call, bool(saved))
    buffers = layout.Buffers(*saved) if saved else layout.allocate(work.shape, call.x, save=False)
    slots, parameters, table, device = buffers.activations, call.parameters, work.shape.table, call.x.device
    packed = None if kept is None else kept.get(work)
    inputs = _inputs(work, call, outputs, buffers) | work.own_inputs(call, buffers, None)
    inputs.update(
        packed or {},
        scratch=slots.new_empty(2, slots.size(1), work.shape.width.padded) if saved else slots,
        parameters=Tensors(parameters),
        input_bias=(parameters[table.input.bias],) if table.input else NO_BIAS,
        class_bias=(parameters[table.output.bias],) if table.output else NO_BIAS,
    )
    (work.after_packing if packed else work.script).run(device, inputs)
    if kept is not None and not packed and chip.wait_unless_capturing(device):
        kept.setdefault(work, {"weights": buffers.weights, "biases": buffers.biases})


def backward(call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients) -> None:
    layout, _, kind = _ATTENDING if isinstance(call.stage, AttentionStage) else _DILATED
    wanted = grads.x is not None, grads.context is not None, tuple(grads.wanted)
    work, buffers = _schedule(kind, layout.shape_of(call), call, *wanted), layout.Buffers(*saved)
    form, empty, (_, rows, padded) = work.shape.form, buffers.activations.new_empty, buffers.activations.shape
    (layers, first, classes), partials = work.regions_for(ceil_div(rows, work.tiles.rows))
    inputs = _inputs(work, call, incoming, buffers) | work.own_inputs(call, buffers, grads.context)
    inputs.update(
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
    )
    work.script.run(call.x.device, inputs)
