"""Runs a stack of DiffAct's layers as one program on the CPU kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdil import functional, operators
from fastdil.program import ABSENT, Builder, Shapes, cached_program, shapes_of
from fastdil.spec import Kept

Layers = tuple[tuple[int, int, float], ...]  # the kernel size, dilation and dropout rate of each


class Reading(NamedTuple):
    """What equals some untouched layers."""

    layers: Layers
    parameters: list[Any]  # of each layer's six convolutions, in the order of its `state_dict`


def run(
    reading: Reading, inputs: list[Tensor], lengths: Tensor | None, listed: tuple[int, ...], kept: Kept | None
) -> list[Tensor]:
    """The outputs of the listed layers. `inputs` holds x, and in a decoder x_cross."""
    (layers, parameters), x, low = reading, inputs[0], functional.autocast_dtype(inputs[0])
    widths, is_random = tuple([one.shape[1] for one in inputs]), any(rate for _, _, rate in layers)
    is_projected = kept is not None and len(inputs) == 2 and operators.are_plain(inputs)
    is_projected = is_projected and not any(one.requires_grad for one in inputs)
    program = _program(layers, widths, shapes_of(parameters), listed, is_projected)
    if is_projected and kept is not None:
        inputs = [x, *_projected(inputs[1], parameters, kept)]
    dtype = torch.promote_types(x.dtype, low or x.dtype)
    return functional.run_program(program, inputs, parameters, lengths, dtype, is_random, kept)


def _projected(x_cross: Tensor, parameters: Sequence[Tensor], kept: Kept) -> Sequence[Tensor]:
    """What `x_cross` adds to each layer's queries and keys, which is most of a decoder's work.

    Sampling passes the same features again and again, so a frozen decoder remembers the last ones.
    """
    kind = x_cross.shape, x_cross.dtype, functional.autocast_dtype(x_cross)
    values = x_cross.flatten()[:, None].view(torch.uint8).numpy()
    last_kind, last_values, parts = kept.get("x_cross", (None, bytearray(), ()))
    if kind != last_kind or last_values != np.ascontiguousarray(values).data:  # compares without a copy
        pairs = zip(parameters[2::12], parameters[4::12], strict=True)
        weights = torch.stack([weight[:, -x_cross.shape[1] :, 0] for pair in pairs for weight in pair])
        parts = torch.einsum("bdt,hcd->hbtc", x_cross, weights).contiguous().mT.unbind()
        kept["x_cross"] = kind, bytearray(values.tobytes()), parts
    return parts


@cached_program
def _program(
    layers: Layers, widths: tuple[int, ...], shapes: Shapes, listed: tuple[int, ...], is_projected: bool
) -> str:
    program, width = Builder(shapes), widths[0]
    x = program.step("read", width=width, tensor=0)
    x_cross = program.step("read", width=widths[1], tensor=1) if len(widths) > 1 else ABSENT
    for index, (taps, dilation, rate) in enumerate(layers):
        dilated = program.take_weight(width, width, taps)
        pair = [program.take_weight(sum(widths), width, 1) for _ in range(2)]  # for the queries and keys
        to_value, first, second = (program.take_weight(width, width, 1) for _ in range(3))
        own, parts = program.drop(x, rate), [ABSENT, ABSENT]
        if is_projected:
            parts = [program.step("read", width=width, tensor=2 * index + place) for place in (1, 2)]
        elif x_cross != ABSENT:  # each input meets its own columns of the weights, so they are never joined
            dropped = program.drop(x_cross, rate)
            parts = [program.convolve(dropped, weight, first_input=width, bias=ABSENT) for weight in pair]
        heads = [program.convolve(own, weight, part) for weight, part in zip(pair, parts, strict=True)]
        value, window = program.convolve(own, to_value), {"taps": taps, "dilation": dilation}
        scores = program.step("dots", *heads, width=taps, **window)
        shares = program.step("softmax", scores, factor=width**-0.5, **window)
        attended = program.step("blend", shares, value, width=width, **window)
        hidden = program.convolve(own, dilated, attended, dilation=dilation, padding=taps // 2 * dilation)
        hidden = program.step("normalise", hidden, program.step("statistics", hidden))
        x = program.convolve(program.activate(program.convolve(hidden, first), "relu"), second, x)
        if index in listed:
            program.step("write", x, tensor=listed.index(index))
    return program.finish()
