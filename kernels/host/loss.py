"""Runs the loss: two launches forward, one backward."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.device.loss import LossArgs, loss_bwd_kernel, loss_fwd_kernel, loss_total_kernel
from fastdil.kernels.host.arguments import batch_of, view_of
from fastdil.kernels.host.launch import AT, Script, Tuning, Wide
from fastdil.kernels.host.shapes import ceil_div
from fastdil.spec import LossCall

_ROWS = 32  # a warp takes 32 frames, so that its loads are whole lines; the four warps share the classes


@dataclass(frozen=True, eq=False)
class Terms:
    smooths: bool
    kl: bool
    both_frames: bool  # the earlier frame of a pair gets a gradient too
    rows: int = _ROWS


_terms = cache(Terms)

_FORWARD, _BACKWARD = Script(), Script()
_GRID = (AT.tiles, AT.stages, 1)
_FORWARD.add(loss_fwd_kernel, Tuning(debug=True), _GRID)
_FORWARD.add(loss_total_kernel, Tuning(), (1, 1, 1))
_BACKWARD.add(loss_bwd_kernel, Tuning(), _GRID)


def _run(script: Script, call: LossCall, **own: Any) -> None:
    spec, batch = call.loss, batch_of(call.logits, call.lengths, call.mask)
    smooths = spec.smoothing != 0
    inputs = {
        "tiles": ceil_div(batch.rows, _ROWS),
        "stages": call.logits.shape[0],
        "logits": view_of(call.logits.flatten(0, 1)),
        "args": LossArgs(call.target, call.weight, Wide(spec.ignore_index), float(spec.tau) ** 2),
        "batch": batch,
        "terms": _terms(smooths, spec.kl, smooths and not spec.detach_previous),
    }
    script.run(call.logits.device, inputs | own)


def forward(call: LossCall, loss: Tensor, scales: Tensor) -> None:
    stages, sequences, classes, frames = call.logits.shape
    sums = loss.new_empty(stages, ceil_div(sequences * frames, _ROWS), 4, dtype=torch.float32)
    smoothing = float(call.loss.smoothing) / (1 if call.loss.kl else classes)
    _run(_FORWARD, call, loss=loss, scales=scales, sums=sums, smoothing=smoothing)


def backward(call: LossCall, scales: Tensor, incoming: Tensor, grad: Tensor) -> None:
    _run(_BACKWARD, call, grad=view_of(grad.flatten(0, 1)), factors=(scales, incoming))
