"""The interface of a back end, and the choice of one for each call."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastdil import torch_private
from fastdil.checks import check_choice
from fastdil.spec import (
    KERNEL_DTYPES,
    Kept,
    LossCall,
    StageCall,
    StageGradients,
    StageOutputs,
    WindowCall,
)

_MODULES = {"cpu": "fastdil.backends.cpu", "triton": "fastdil.kernels.backend"}
_DEFAULT_FOR_DEVICE = {"cpu": "cpu", "cuda": "triton"}


class Backend(Protocol):
    """A module of kernels. It fills the outputs it is given, which are contiguous, and no input."""

    def refusal(self, device: torch.device) -> str | None:
        """Why it cannot serve tensors on this device, or None."""

    def allocate_saved(self, call: StageCall) -> list[Tensor]:
        """Empty buffers for what backward needs. B and T may be symbolic: never branch on them."""

    def stage_forward(
        self, call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None = None
    ) -> None:
        """`saved` is empty when no backward pass will follow.

        `kept` comes back with every call of the same spec and parameters, from any thread.
        """

    def stage_backward(
        self, call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients
    ) -> None:
        """`incoming` has any strides, and one tensor at least. `saved` must stay as it is."""

    def window_forward(self, call: WindowCall, result: Tensor, normalisers: Tensor) -> None:
        """`normalisers` is (B*T,2) float32, for whatever the backward pass needs of each softmax."""

    def window_backward(
        self, call: WindowCall, result: Tensor, normalisers: Tensor, incoming: Tensor, grads: Sequence[Tensor]
    ) -> None:
        """Writes the gradients of the query, the key and the value. `incoming` has any strides."""

    def loss_forward(self, call: LossCall, loss: Tensor, scales: Tensor) -> None:
        """Writes the float32 loss, and in `scales` (2,) the factor on each term's sum."""

    def loss_backward(self, call: LossCall, scales: Tensor, incoming: Tensor, grad: Tensor) -> None:
        """Writes the gradient of the logits, given the loss's own."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()
_unusual_choices = WeakIdKeyDictionary()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls on `"auto"`, `"cpu"`, `"triton"` or `"reference"`.

    A named back end that cannot serve a call raises, with the reason. `"auto"` runs the reference
    only where no kernel applies. A backward pass runs on the back end of its forward pass.
    """
    check_choice("name", name, ("auto", *_MODULES, "reference"))
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def chosen() -> str:
    """What `use_backend` has chosen for this thread."""
    return _choice.name


@cache
def load(name: str) -> Backend:
    return cast(Backend, import_module(_MODULES[name]))


def device_type(x: Tensor) -> str:
    """`x.device.type`, which formats a new string each time."""
    return "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type


def select(x: Tensor, *constants: Tensor | None, owner: Tensor | None = None) -> str:
    """The back end for input `x`. The kernels give no gradient for `constants`.

    `owner` is a parameter by which a checkpointed call is known when it runs again.
    """
    name, usual = _choice.name, _DEFAULT_FOR_DEVICE.get(device_type(x))
    if owner is not None and not torch.compiler.is_compiling():
        name = _repeated_choice(name, usual, owner)
    if name == "reference" or (name == "auto" and _is_counting_flops()):
        return "reference"
    candidate = (usual or "cpu") if name == "auto" else name
    reason = _common_refusal(x, constants) or _device_refusal(
        candidate, x.device, name == "auto" and usual is not None
    )
    if reason is None:
        return candidate
    if name == "auto":
        return "reference"
    raise RuntimeError(f"the {name!r} back end cannot serve this call: {reason}")


def _is_counting_flops() -> bool:
    """`FlopCounterMode` knows only torch's own operators, and would count a kernel as no work."""
    return not torch.compiler.is_compiling() and torch_private.is_counting_flops()


def _repeated_choice(name: str, usual: str | None, owner: Tensor) -> str:
    """Checkpointing runs a call again during backward, on any thread, and needs the same dropout masks."""
    is_usual = name in ("auto", usual)
    if is_usual and not _unusual_choices:
        return name
    if torch_private.is_in_backward_pass():
        return _unusual_choices.get(owner, name)
    if is_usual:
        _unusual_choices.pop(owner, None)
    else:
        _unusual_choices[owner] = name
    return name


def _common_refusal(x: Tensor, constants: Sequence[Tensor | None]) -> str | None:
    if x.dtype not in KERNEL_DTYPES:
        return f"its kernels take float32, bfloat16 and float16, not {x.dtype}"
    if torch_private.is_exporting():
        return "an exported graph holds standard operators only"
    if x.numel() == 0:
        return "the batch is empty"
    if torch_private.is_in_forward_mode() or torch_private.is_under_torch_func():
        return 'torch.func and forward-mode gradients need use_backend("auto") or "reference"'
    for constant in constants:
        if constant is not None and constant.requires_grad and torch.is_grad_enabled():
            return "its kernels give no gradient for a mask or for class weights"
    return None


@torch_private.constant_when_compiled
def _device_refusal(name: str, device: torch.device, falls_back: bool) -> str | None:
    reason = load(name).refusal(device)
    if reason is not None and falls_back:
        warn_once(f"fastdil runs {device} tensors in plain PyTorch, not on its {name!r} back end: {reason}")
    return reason


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
