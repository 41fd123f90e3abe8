"""Where and how a command computes: `--device`, `--backend` and `--precision`."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from fastdil import backends
from fastdil.choices import check_choice
from fastdil.workflow.reporting import InputError


def choose_device(name: str) -> torch.device:
    """`"auto"` is this process's GPU, if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not available: {str(error).splitlines()[0][:200]}") from None
    return device


@contextmanager
def computing_on(device: torch.device, backend: str = "auto") -> Iterator[None]:
    """Selects the back end, and makes cuDNN give the same bits each time. Both are restored at the end.

    `"auto"` leaves a caller's own `use_backend` in force.
    """
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        try:
            stack.enter_context(backends.use_backend(backends.chosen() if backend == "auto" else backend))
        except ValueError as error:
            raise InputError(f"--backend: {error}") from None
        if backend not in ("auto", "reference") and (reason := backends.load(backend).refusal(device)):
            raise InputError(f"--backend {backend} cannot run on {device}: {reason}")
        for flag, value in (("deterministic", True), ("benchmark", False)):
            stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        yield


def in_precision(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Goes around a model's forward pass."""
    check_choice("--precision", precision, ("float32", "bfloat16"), InputError)
    return torch.autocast(device.type, torch.bfloat16) if precision == "bfloat16" else nullcontext()
