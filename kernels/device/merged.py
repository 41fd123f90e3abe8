"""A lone layer mostly waits for the host's launches, so its independent steps share a launch.

Grid: the row tiles, and then the programs of the other step. The width is one block.
"""

import triton
import triton.language as tl

from fastdil.kernels.device import frames
from fastdil.kernels.device.frames import Batch, View
from fastdil.kernels.device.packing import Packed, pack_layer
from fastdil.kernels.device.slots import load_slot, store_slot
from fastdil.kernels.device.weight_grads import Region, add_region


@triton.jit
def pack_and_enter_kernel(
    x: View,
    activations_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    transposes_start: tl.tensor,
    biases_ptr: tl.tensor,
    parameters: tl.tuple,
    row_tiles: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    job = tl.program_id(0) - row_tiles
    if job < 0:
        rows, columns = frames.tile_rows(batch, tl.program_id(0), TILES.rows), tl.arange(0, TILES.width.block)
        frames.assert_lengths(batch, rows)
        store_slot(activations_ptr, rows, columns, frames.load_view(x, rows, columns), TILES)
    else:
        packed = Packed(weights_ptr, transposes_start.to(tl.int64) * TILES.width.padded)
        pack_layer(packed, biases_ptr, parameters, 0, job, FORM, TILES)


@triton.jit
def leave_and_add_kernel(
    grad_x: View,
    scratch_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    layer_region: Region,
    row_tiles: tl.tensor,
    batch: Batch,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    block = tl.program_id(0) - row_tiles
    if block < 0:
        rows, columns = frames.tile_rows(batch, tl.program_id(0), TILES.rows), tl.arange(0, TILES.width.block)
        frames.store_view(grad_x, batch, rows, columns, load_slot(scratch_ptr, rows, columns, TILES))
    else:
        add_region(flat_ptr, partials_ptr, layer_region, block, FORM, TILES.width.size)
