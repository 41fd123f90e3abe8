"""The CPU back end: hands the addresses and strides of tensors to the C++ kernels in csrc/."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from operator import attrgetter, mul
from struct import pack
from typing import Any

import torch
from torch import Tensor

from fastdil import torch_private
from fastdil.checks import check_choice
from fastdil.spec import Kept, LossCall, Stage, StageCall, StageGradients, StageOutputs

_EXTENSION = "fastdil.backends._cpu"
_extension: Any = import_module(_EXTENSION) if find_spec(_EXTENSION) else None

# As in csrc/api.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_FORMS = {"residual": 0, "official": 1, "paper": 2}
_ROW_ALIGNMENT, _GATES_PER_WORD = 16, 64
_NOTHING_SAVED, _NO_PAST = (0, 0, 0, 0), (0, 0)

_chosen: str | None = None
_parallel_for = cache(torch_private.parallel_for_address)


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that the kernels can use on this machine, best first. Empty without the extension."""
    return _extension.instruction_sets() if _extension else ()


def instruction_set() -> str:
    """The one in use: the best, unless `use_instruction_set` or the variable FASTDIL_ISA names another."""
    return _chosen or _default_instruction_set()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs the CPU kernels of every thread on one of `instruction_sets()`."""
    global _chosen
    check_choice("name", name, instruction_sets())
    previous, _chosen = _chosen, name
    try:
        yield
    finally:
        _chosen = previous


@cache
def _default_instruction_set() -> str:
    if not _extension:
        raise RuntimeError("the C++ extension is not built")
    name = os.environ.get("FASTDIL_ISA") or instruction_sets()[0]
    check_choice("FASTDIL_ISA", name, instruction_sets())
    return name


@cache
def refusal(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"its kernels take CPU tensors, not {device.type} ones"
    return None if _extension else "the C++ extension is not built"


def allocate_saved(call: StageCall) -> list[Tensor]:
    rows, width = call.x.shape[0] * call.x.shape[2], call.width
    saved = [call.x.new_empty((_saved_activations(call)[1], rows, _padded(width)), dtype=torch.float32)]
    if call.stage.form == "official":
        words = -(-width // _GATES_PER_WORD)
        saved.append(call.x.new_empty((call.stage.depth, rows, words), dtype=torch.int64))
    return saved


def _padded(width: int) -> int:
    return -(-width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _saved_activations(call: StageCall) -> tuple[int, int]:
    """The first that is saved, and how many. Activation l is the input of layer l.

    The first and the last are left out where the backward pass can get them for one small product.
    A residual stage that has to save its first runs one layer again instead of saving one more.
    """
    stage = call.stage
    first = 0 if stage.project_in and call.parameters[0].shape[1] > call.width else 1
    if stage.form == "residual":
        return first, max(stage.depth - 1, 1 - first)
    return first, (stage.depth + 1 if stage.project_out else stage.depth) - first


def stage_forward(
    call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None = None
) -> None:
    _prefer_huge_pages(*outputs, *saved)
    _run_stage(call, outputs, saved)


def stage_backward(
    call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients
) -> None:
    _prefer_huge_pages(grads.x, grads.parameters)
    addresses = [0] * len(call.parameters)
    if grads.parameters is not None:
        starts = accumulate(map(attrgetter("nbytes"), call.parameters), initial=grads.parameters.data_ptr())
        addresses = list(map(mul, starts, grads.wanted))
    _run_stage(call, incoming, saved, pack("Q" * len(addresses), *addresses), grads.x)


class ChunkedStage:
    """A causal stage that takes its sequences in chunks, and keeps each layer's last inputs between them.

    It reads the memory that the parameters have now, which is contiguous. A chunk is not checked.
    `reaches` is how many frames back each layer reads.
    """

    def __init__(
        self, stage: Stage, parameters: Sequence[Tensor], batch: int, reaches: Sequence[int]
    ) -> None:
        self.stage, self.frames = stage, 0
        self.use(parameters)
        shape = (batch * sum(reaches), _padded(parameters[0].shape[0]))
        self._history = parameters[0].new_empty(shape, dtype=torch.float32)

    def use(self, parameters: Sequence[Tensor]) -> None:
        """Changes to others of the same shapes and dtype."""
        self._parameters = [parameter.detach() for parameter in parameters]  # keeps the memory alive
        self._description = _describe(self.stage, parameters, self.stage.dilations, None)

    def __call__(self, x: Tensor) -> StageOutputs:
        stage, (batch, _, frames) = self.stage, x.shape
        has_features = stage.return_features or not stage.project_out
        logits = x.new_empty(batch, len(self._parameters[-1]), frames) if stage.project_out else None
        features = x.new_empty(batch, len(self._parameters[0]), frames) if has_features else None
        tensors = _strided(x), _strided(logits), _strided(features)
        past = self._history.data_ptr(), self.frames
        _extension.stage(
            _runtime(), *self._description, (batch, frames, 0, 0), *tensors, _NOTHING_SAVED, past, None, None
        )
        self.frames += frames
        return StageOutputs(logits, features)


def _describe(
    stage: Stage, parameters: Sequence[Tensor], dilations: Sequence[int], seed: Tensor | None
) -> tuple[Any, ...]:
    width, inputs, _ = parameters[0].shape
    return (
        (_FORMS[stage.form], stage.depth, stage.kernel_size, stage.anchor),
        (stage.causal, stage.replicate, stage.softmax, stage.project_in, stage.project_out),
        (inputs, width, parameters[-1].numel()),
        (
            pack("q" * len(dilations), *dilations),
            pack("d" * stage.depth, *stage.dropout),
            0 if seed is None else seed.item(),
        ),
        (pack("Q" * len(parameters), *map(Tensor.data_ptr, parameters)), _DTYPES[parameters[0].dtype]),
    )


def _run_stage(
    call: StageCall,
    ends: StageOutputs,
    saved: Sequence[Tensor],
    parameter_gradients: bytes | None = None,
    x_gradient: Tensor | None = None,
) -> None:
    batch, _, frames = call.x.shape
    # From T on, every dilation reads the same padding.
    dilations = [dilation if dilation < frames else frames for dilation in call.stage.dilations]
    gates = saved[1].data_ptr() if len(saved) > 1 else 0
    _extension.stage(
        _runtime(),
        *_describe(call.stage, call.parameters, dilations, call.seed),
        (batch, frames, _address(call.lengths), _address(call.mask)),
        _strided(call.x),
        _strided(ends.logits),
        _strided(ends.features),
        (saved[0].data_ptr(), *_saved_activations(call), gates) if saved else _NOTHING_SAVED,
        _NO_PAST,
        parameter_gradients,
        _strided(x_gradient),
    )


def loss_forward(call: LossCall, loss: Tensor, scales: Tensor) -> None:
    _run_loss(call, scales, loss, None)


def loss_backward(call: LossCall, scales: Tensor, incoming: Tensor, grad: Tensor) -> None:
    _prefer_huge_pages(grad)
    _run_loss(call, scales, incoming.float(), grad)


def _run_loss(call: LossCall, scales: Tensor, loss: Tensor, gradient: Tensor | None) -> None:
    stages, batch, classes, frames = call.logits.shape
    _extension.loss(
        _runtime(),
        call.loss,
        (stages, classes),
        (batch, frames, _address(call.lengths), _address(call.mask)),
        _strided(call.logits),
        _address(call.target),
        _address(call.weight),
        scales.data_ptr(),
        loss.data_ptr(),
        _strided(gradient),
    )


def _prefer_huge_pages(*fresh: Tensor | None) -> None:
    for tensor in fresh:
        if tensor is not None:
            _extension.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _strided(tensor: Tensor | None) -> tuple[int, int, tuple[int, ...]] | None:
    if tensor is None:
        return None
    return tensor.data_ptr(), _DTYPES[tensor.dtype], (0, *tensor.stride())[-4:]


def _runtime() -> tuple[Any, ...]:
    rank = instruction_sets().index(instruction_set())
    return rank, _parallel_for(), torch.get_num_threads(), _allocate


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
