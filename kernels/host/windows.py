"""Describes a window to the kernels, and runs `functional.window_attention`."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fastdil.kernels.device import window_attention
from fastdil.kernels.device.windows import WindowArgs
from fastdil.kernels.host import chip, shapes
from fastdil.kernels.host.arguments import batch_of, view_of
from fastdil.kernels.host.attention_shapes import Head, head, sequence_tiles
from fastdil.kernels.host.launch import AT, Script, Tuning
from fastdil.spec import EXCLUDED_WEIGHT, Window, WindowCall

# A window of _LONGEST covers any sequence from any frame, and its bounds still fit 32 bits.
_LONGEST, _MOST_FRAMES = 2**29, 2**28
# Four warps are one wgmma, and each keeps its rows of the softmax to itself.
ATTENTION_OPTIONS = Tuning(4, 2)


def check_frames(x: Tensor) -> None:
    if x.shape[2] > _MOST_FRAMES:
        raise ValueError(
            f"the Triton back end attends over at most {_MOST_FRAMES} frames, got T={x.shape[2]}"
        )


@lru_cache(256)
def window_args(window: Window) -> WindowArgs:
    form, size = window.form, _LONGEST if window.form == "whole" else min(int(window.size), _LONGEST)
    if form == "paper":
        return WindowArgs(1, size // 2, size, size, 0.0, 0.0, -math.inf)
    reach = window.size // 2 if form == "official" else window.reach
    before, counted = min(int(reach), _LONGEST // 2), 0 if form == "whole" else window.size + 2 * reach
    included = 2 * size - 1 if form == "official" else size + 2 * before
    weights = EXCLUDED_WEIGHT, math.log2(EXCLUDED_WEIGHT)
    return WindowArgs(size, before, size + 2 * before, included, float(counted), *weights)


def is_aligned(window: WindowArgs, cut: Head) -> bool:
    return window.block % cut.rows == 0


@lru_cache(256)
def _script(cut: Head, aligned: bool, backward: bool) -> Script:
    script, key_blocks, value_blocks = Script(), cut.keys.width.blocks, cut.values.width.blocks
    tiles = AT.sequence_tiles
    script.add(window_attention.window_enter_kernel, Tuning(debug=True), (tiles, 3 + backward, 1), HEAD=cut)
    kernel = window_attention.window_bwd_kernel if backward else window_attention.window_fwd_kernel
    grid = (tiles, max(key_blocks, value_blocks), 3) if backward else (tiles, value_blocks, 1)
    script.add(kernel, ATTENTION_OPTIONS, grid, ALIGNED=aligned, HEAD=cut)
    return script


def run(
    call: WindowCall,
    result: Tensor,
    normalisers: Tensor,
    incoming: Tensor | None = None,
    grads: Sequence[Tensor] = (),
) -> None:
    """The forward pass or, given `incoming` and `grads`, the backward one."""
    query, value, window = call.query, call.value, window_args(call.window)
    check_frames(query)
    hopper = chip.of(query.device).hopper
    precision = shapes.tiles(query.shape[1], query.dtype, call.precision, hopper).precision
    cut = head(query.shape[1], value.shape[1], precision, hopper)
    batch = batch_of(query, call.lengths, call.mask)
    keys, values = (batch.rows, cut.keys.width.padded), (batch.rows, cut.values.width.padded)
    inputs = {
        "sequence_tiles": sequence_tiles(query, cut),
        "batch": batch,
        "window": window,
        "query": view_of(query),
        "key": view_of(call.key),
        "value": view_of(value),
        "result": view_of(result),
        "incoming": view_of(incoming),
        "query_slot": query.new_empty(keys),
        "key_slot": query.new_empty(keys),
        "value_slot": query.new_empty(values),
        "normalisers": normalisers,
        "incoming_slot": query.new_empty(values) if grads else None,
        "deltas": query.new_empty(batch.rows, dtype=torch.float32) if grads else None,
    }
    inputs.update(zip(("query_grad", "key_grad", "value_grad"), map(view_of, grads), strict=False))
    _script(cut, is_aligned(window, cut), bool(grads)).run(query.device, inputs)
