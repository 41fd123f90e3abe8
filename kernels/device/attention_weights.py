"""Packs the six convolutions of ASFormer's layers, and sums their gradients as weight_grads.py does."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range, pick
from fastdil.kernels.device.attention_grads import working_slots_of
from fastdil.kernels.device.attention_layers import Job, attended_slot, working_slot
from fastdil.kernels.device.frames import Batch
from fastdil.kernels.device.layers import LayerArgs, Memory, tap_shift
from fastdil.kernels.device.matrices import Matrix, load_vector
from fastdil.kernels.device.packing import Packed, pack_matrix, pack_projections
from fastdil.kernels.device.slots import activation_slot, slot
from fastdil.kernels.device.weight_grads import Region, column_sums, frame_sums, own_copy


class Destination(NamedTuple):
    """Where a layer is packed to."""

    matrices: Any
    biases: Any
    first: Any  # the place of its first parameter


@triton.jit
def _pack_linear(
    number: tl.tensor, to: Destination, parameters: tl.tuple, LINEAR: tl.constexpr, LAYER: tl.constexpr
) -> tl.tensor:
    """Packs block `number` if it is this convolution's. Returns `number` less this convolution's blocks."""
    OUTPUTS: tl.constexpr = LINEAR.outputs.width
    INPUTS: tl.constexpr = LINEAR.inputs.width
    if (number >= 0) & (number < LINEAR.blocks):
        tap, block = number // (OUTPUTS.blocks * INPUTS.blocks), number % (OUTPUTS.blocks * INPUTS.blocks)
        weight_ptr = pick(parameters, to.first + LINEAR.place.weight)
        start = LINEAR.start * LAYER.tiles.width.padded + tap * (OUTPUTS.padded * INPUTS.padded)
        packed = Packed(to.matrices.ptr + start, to.matrices.to_transpose)
        source = Matrix(weight_ptr + tap, INPUTS.size * LINEAR.taps, LINEAR.taps)
        pack_matrix(packed, source, block, OUTPUTS, INPUTS, LAYER.tiles)
        if number < OUTPUTS.blocks:
            outputs = block_range(number, OUTPUTS.block)
            bias = load_vector(pick(parameters, to.first + LINEAR.place.bias), outputs, OUTPUTS.size)
            tl.store(to.biases + LINEAR.bias + outputs, bias)
    return number - LINEAR.blocks


@triton.jit
def attention_pack_kernel(
    weights_ptr: tl.tensor,
    transposes_start: tl.tensor,
    layer_rows: tl.tensor,
    biases_ptr: tl.tensor,
    parameters: tl.tuple,
    INPUT: tl.constexpr,
    OUTPUT: tl.constexpr,
    LAYER: tl.constexpr,
) -> None:
    """Grid: the blocks of each packed matrix."""
    WIDTH: tl.constexpr = LAYER.tiles.width
    number, packed = pack_projections(weights_ptr, transposes_start, parameters, INPUT, OUTPUT, WIDTH)
    if number >= 0:
        layer, number = number // LAYER.blocks, number % LAYER.blocks
        to = Destination(
            Packed(packed.ptr + layer.to(tl.int64) * layer_rows * WIDTH.padded, packed.to_transpose),
            biases_ptr + layer * LAYER.biases,
            (0 if INPUT is None else INPUT.place.following) + layer * LAYER.mix.place.following,
        )
        number = _pack_linear(number, to, parameters, LAYER.dilated, LAYER)
        number = _pack_linear(number, to, parameters, LAYER.queries, LAYER)
        number = _pack_linear(number, to, parameters, LAYER.keys, LAYER)
        number = _pack_linear(number, to, parameters, LAYER.values, LAYER)
        number = _pack_linear(number, to, parameters, LAYER.merge, LAYER)
        _pack_linear(number, to, parameters, LAYER.mix, LAYER)


@triton.jit
def _linear_grad(
    number: tl.tensor,
    job: Job,
    copy_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    LINEAR: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """Sums tile `number` if it is this convolution's. Returns `number` less this convolution's tiles."""
    OUTPUTS: tl.constexpr = LINEAR.grad_outputs
    INPUTS: tl.constexpr = LINEAR.grad_inputs
    DOWN: tl.constexpr = OUTPUTS.width.padded // OUTPUTS.step
    ACROSS: tl.constexpr = INPUTS.width.padded // INPUTS.columns
    if (number >= 0) & (number < LINEAR.grad_jobs):
        tap, outputs = number // (DOWN * ACROSS), block_range(number % DOWN, OUTPUTS.step)
        if tap < LINEAR.taps:
            inputs, dilation = block_range(number // DOWN % ACROSS, INPUTS.columns), job.layer.dilation_1
            shift = tap_shift(tap, dilation, dilation, job.batch, LAYER.form) if LINEAR.taps > 1 else 0
            total = frame_sums(grad_ptr, outputs, x_ptr, inputs, shift, job.batch, False, OUTPUTS, INPUTS)
            row_starts = LINEAR.place.offset + (tap * OUTPUTS.width.size + outputs) * INPUTS.width.size
            inside = (outputs < OUTPUTS.width.size)[:, None] & (inputs < INPUTS.width.size)[None, :]
            tl.store(copy_ptr + row_starts[:, None] + inputs[None, :], total, inside)
        else:
            sums = column_sums(grad_ptr, job.batch, outputs, OUTPUTS)
            tl.store(copy_ptr + LINEAR.place.bias_offset + outputs, sums, outputs < OUTPUTS.width.size)
    return number - LINEAR.grad_jobs


@triton.jit
def attention_weight_grad_kernel(
    first: LayerArgs,
    last: LayerArgs,
    region: Region,
    partials_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    working_ptr: tl.tensor,
    context_ptr: tl.tensor,
    batch: Batch,
    LAYER: tl.constexpr,
) -> None:
    """Grid: (the tiles of each weight and bias in turn, one or both layers of a pair, splits)."""
    SLOTS: tl.constexpr = LAYER.slots
    PADDED: tl.constexpr = LAYER.tiles.width.padded
    layer = first
    if tl.program_id(1) > 0:
        layer = last
    own_ptr = working_slots_of(working_ptr, layer.index, batch, LAYER)
    job = Job(Memory(None, None, None, hidden_ptr, None), layer, own_ptr, batch, None)
    copy_ptr = own_copy(partials_ptr, region) + layer.index.to(tl.int64) * LAYER.mix.place.end
    x_ptr = activation_slot(activations_ptr, scratch_ptr, layer.source, batch, PADDED)
    normed_ptr = working_slot(job, SLOTS.normed)
    valued_ptr = normed_ptr if context_ptr is None else context_ptr
    attended_ptr, mixed_ptr = attended_slot(job, LAYER), working_slot(job, SLOTS.mixed)

    n = tl.program_id(0)
    n = _linear_grad(
        n, job, copy_ptr, slot(scratch_ptr, layer.grads, batch, PADDED), x_ptr, LAYER.dilated, LAYER
    )
    n = _linear_grad(n, job, copy_ptr, working_slot(job, SLOTS.query_grad), normed_ptr, LAYER.queries, LAYER)
    n = _linear_grad(n, job, copy_ptr, working_slot(job, SLOTS.key_grad), normed_ptr, LAYER.keys, LAYER)
    n = _linear_grad(n, job, copy_ptr, working_slot(job, SLOTS.value_grad), valued_ptr, LAYER.values, LAYER)
    n = _linear_grad(n, job, copy_ptr, working_slot(job, SLOTS.merged_grad), attended_ptr, LAYER.merge, LAYER)
    _linear_grad(n, job, copy_ptr, working_slot(job, SLOTS.update_grad), mixed_ptr, LAYER.mix, LAYER)
