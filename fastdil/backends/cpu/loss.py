"""The loss on the C++ kernels."""

from typing import Any

from torch import Tensor

from fastdil.backends.cpu import extension, structs
from fastdil.backends.cpu.structs import address, batch_of, strided
from fastdil.spec import LossCall


def loss_forward(call: LossCall, loss: Tensor, scales: Tensor) -> None:
    _run(call, scales, loss)


def loss_backward(call: LossCall, scales: Tensor, incoming: Tensor, grad: Tensor) -> None:
    extension.prefer_huge_pages(grad)
    _run(call, scales, incoming.float(), is_backward=True, gradient=strided(grad))


def _run(call: LossCall, scales: Tensor, loss: Tensor, **more: Any) -> None:
    fields = structs.LossCall(**call.loss._asdict(), **more)
    fields.stages, _, fields.classes, _ = call.logits.shape
    fields.batch, fields.logits = batch_of(call.logits, call.lengths, call.mask), strided(call.logits)
    fields.target, fields.weight = address(call.target), address(call.weight)
    fields.scales, fields.loss = scales.data_ptr(), loss.data_ptr()
    extension.run("loss", fields)
