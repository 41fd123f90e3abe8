"""The instance norm's sums over frames. Each tile leaves its own, and a small launch adds them in order.

All of these buffers hold pairs of float32 rows of the padded width.
"""

import triton
import triton.language as tl

from fastdil.kernels.device.arithmetic import block_range
from fastdil.kernels.device.frames import Batch, Rows
from fastdil.kernels.device.windows import Tile, sequence_length
from fastdil.spec import NORM_EPSILON

COLUMNS = tl.constexpr(16)  # few, so that this short launch spreads over more programs
_PAIRS = tl.constexpr(128)  # added at a time
_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def pair(ptr: tl.tensor, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return ptr + index.to(tl.int64) * (2 * TILES.width.padded)


@triton.jit
def store_pair(
    ptr: tl.tensor, columns: tl.tensor, first: tl.tensor, second: tl.tensor, TILES: tl.constexpr
) -> None:
    tl.store(ptr + columns, first)
    tl.store(ptr + TILES.width.padded + columns, second)


@triton.jit
def load_pair(ptr: tl.tensor, columns: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    return tl.load(ptr + columns)[None, :], tl.load(ptr + TILES.width.padded + columns)[None, :]


@triton.jit
def statistics_of(
    statistics_ptr: tl.tensor, layer: tl.tensor, batch: Batch, sequence: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    return pair(statistics_ptr, layer.to(tl.int64) * (batch.rows // batch.frames) + sequence, TILES)


@triton.jit
def store_moments(
    tile_sums_ptr: tl.tensor, tile: Tile, rows: Rows, columns: tl.tensor, x: tl.tensor, TILES: tl.constexpr
) -> None:
    """Stores the tile's mean and squared deviations. A sum of raw squares would lose digits."""
    count = tl.minimum(tile.length - tile.start, TILES.rows)
    mean = tl.sum(tl.where(rows.valid[:, None], x, 0.0), 0) / count
    centred = tl.where(rows.valid[:, None], x - mean[None, :], 0.0)
    store_pair(
        pair(tile_sums_ptr, tl.program_id(0), TILES), columns, mean, tl.sum(centred * centred, 0), TILES
    )


@triton.jit
def _load_pairs(
    ptr: tl.tensor, indices: tl.tensor, count: tl.tensor, columns: tl.tensor, TILES: tl.constexpr
) -> tl.tuple:
    pointers, inside = pair(ptr, indices, TILES)[:, None] + columns[None, :], (indices < count)[:, None]
    return tl.load(pointers, inside, 0.0), tl.load(pointers + TILES.width.padded, inside, 0.0)


@triton.jit
def norm_fwd_kernel(
    layer: tl.tensor, tile_sums_ptr: tl.tensor, statistics_ptr: tl.tensor, batch: Batch, TILES: tl.constexpr
) -> None:
    """Merges the tiles' moments, by the rule of Chan, Golub and LeVeque. Grid: (sequences, COLUMNS)."""
    sequence, columns = tl.program_id(0), block_range(tl.program_id(1), COLUMNS)
    length = sequence_length(batch, sequence)
    tiles = tl.cdiv(length, TILES.rows)
    tile_sums_ptr = pair(tile_sums_ptr, sequence * tl.cdiv(batch.frames, TILES.rows), TILES)
    mean, squares = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, tiles, _PAIRS):
        indices, done = start + tl.arange(0, _PAIRS), start * TILES.rows
        means, own_squares = _load_pairs(tile_sums_ptr, indices, tiles, columns, TILES)
        counts = tl.minimum(tl.maximum(length - indices * TILES.rows, 0), TILES.rows)[:, None]
        merged = mean + tl.sum((means - mean[None, :]) * counts, 0) / tl.minimum(
            done + _PAIRS * TILES.rows, length
        )
        apart, moved = means - merged[None, :], merged - mean
        squares += tl.sum(own_squares + apart * apart * counts, 0) + moved * moved * done
        mean = merged
    # A sequence of one frame always normalises to zero, so its gradient is exactly zero.
    factor = tl.where(length > 1, 1.0 / tl.sqrt_rn(squares / length + _EPSILON), 0.0)
    store_pair(statistics_of(statistics_ptr, layer, batch, sequence, TILES), columns, mean, factor, TILES)


@triton.jit
def norm_bwd_kernel(
    parts: tl.tensor, tile_sums_ptr: tl.tensor, means_ptr: tl.tensor, batch: Batch, TILES: tl.constexpr
) -> None:
    """Averages g and g * normed, where g is the norm's gradient. Each tile has left `parts` sums of both.

    Grid: (sequences, COLUMNS).
    """
    sequence, columns = tl.program_id(0), block_range(tl.program_id(1), COLUMNS)
    length = sequence_length(batch, sequence)
    count = tl.cdiv(length, TILES.rows) * parts
    tile_sums_ptr = pair(
        tile_sums_ptr, sequence.to(tl.int64) * tl.cdiv(batch.frames, TILES.rows) * parts, TILES
    )
    first, second = tl.zeros((_PAIRS, COLUMNS), tl.float32), tl.zeros((_PAIRS, COLUMNS), tl.float32)
    for start in tl.range(0, count, _PAIRS, loop_unroll_factor=3):
        firsts, seconds = _load_pairs(tile_sums_ptr, start + tl.arange(0, _PAIRS), count, columns, TILES)
        first, second = first + firsts, second + seconds
    store_pair(
        pair(means_ptr, sequence, TILES),
        columns,
        tl.sum(first, 0) / length,
        tl.sum(second, 0) / length,
        TILES,
    )
