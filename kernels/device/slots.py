"""A stage's own buffers. A slot is one (B*T, padded width) matrix of a buffer, with channels contiguous.

Tensor cores truncate float32 to TF32, which would double cuDNN's error, and rounding on each use
would send every operand through registers. So under TF32 a slot adds half of TF32's last place to
each value's bits. Truncation then rounds to nearest, and subtracting the offset restores the value.
"""

import triton
import triton.language as tl

from fastdil.kernels.device.frames import Batch, Rows


@triton.jit
def slot(ptr: tl.tensor, index: tl.tensor, batch: Batch, PITCH: tl.constexpr) -> tl.tensor:
    return ptr + batch.rows.to(tl.int64) * index * PITCH


@triton.jit
def activation_slot(
    saved_ptr: tl.tensor, scratch_ptr: tl.tensor, index: tl.tensor, batch: Batch, PITCH: tl.constexpr
) -> tl.tensor:
    """Index i is a saved slot, and index ~i a scratch one."""
    return slot(tl.where(index < 0, scratch_ptr, saved_ptr), tl.where(index < 0, ~index, index), batch, PITCH)


@triton.jit
def load_rows(ptr: tl.tensor, rows: Rows, columns: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    """Padded frames read as zero: their rows are never written."""
    return tl.load(ptr + rows.index.to(tl.int64)[:, None] * PITCH + columns[None, :], rows.valid[:, None], 0)


@triton.jit
def store_rows(
    ptr: tl.tensor, rows: Rows, columns: tl.tensor, values: tl.tensor, PITCH: tl.constexpr
) -> None:
    tl.store(ptr + rows.index.to(tl.int64)[:, None] * PITCH + columns[None, :], values, rows.valid[:, None])


@triton.jit
def _plus_half_a_place(x: tl.tensor) -> tl.tensor:
    # The carry would turn some NaNs into zero.
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True) + 0x1000, 0x7FC01000)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def operand(x: tl.tensor, DTYPE: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    """`x` as tensor cores must be given it."""
    x = x.to(DTYPE)
    if TILES.precision == "tf32":
        x = _plus_half_a_place(x)
    return x


@triton.jit
def load_slot(ptr: tl.tensor, rows: Rows, columns: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    values = load_rows(ptr, rows, columns, TILES.width.padded)
    if TILES.offset_slots:
        bits = values.to(tl.int32, bitcast=True)
        values = tl.where((bits & 0x7FFFF000) == 0, 0, bits - 0x1000).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_operand(ptr: tl.tensor, rows: Rows, columns: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    if TILES.precision == "tf32":
        values = load_rows(ptr, rows, columns, TILES.width.padded)
    else:
        values = load_slot(ptr, rows, columns, TILES)
    return values


@triton.jit
def store_slot(
    ptr: tl.tensor, rows: Rows, columns: tl.tensor, values: tl.tensor, TILES: tl.constexpr
) -> None:
    if TILES.offset_slots:
        values = _plus_half_a_place(values)
    store_rows(ptr, rows, columns, values, TILES.width.padded)
