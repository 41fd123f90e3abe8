"""The compiled extension: its instruction sets, and how one of its kernels is called."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fastdil import torch_private
from fastdil.backends.cpu import cores, structs
from fastdil.checks import check_choice

_EXTENSION = "fastdil.backends._cpu"
_extension: Any = import_module(_EXTENSION) if find_spec(_EXTENSION) else None

_KERNEL_SETS: tuple[str, ...] = _extension.instruction_sets() if _extension else ()
# Only in a build inside the source tree: it rounds as AVX512-BF16 does, slowly, on any processor.
EMULATED_BFLOAT16 = "emulated_bf16"

_chosen: str | None = None


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that the kernels can use on this machine, best first. Empty without the extension."""
    return tuple(name for name in _KERNEL_SETS if not name.endswith("_bf16"))


def instruction_set() -> str:
    """The one in use: the best, unless `use_instruction_set` or the variable FASTDIL_ISA names another."""
    return _chosen or _default_instruction_set()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs the CPU kernels of every thread on one of `instruction_sets()`."""
    global _chosen
    _check_name("name", name)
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
    _check_name("FASTDIL_ISA", name)
    return name


def _check_name(what: str, name: str) -> None:
    if name != EMULATED_BFLOAT16 or name not in _KERNEL_SETS:
        check_choice(what, name, instruction_sets())


def kernel_set(precision: str) -> str:
    """The compiled kernels that serve a call. Only those whose name ends in `_bf16` multiply in bfloat16."""
    name = instruction_set()
    if precision != "bfloat16":
        return _KERNEL_SETS[0] if name == EMULATED_BFLOAT16 else name
    return f"{name}_bf16" if f"{name}_bf16" in _KERNEL_SETS else name


@cache
def refusal(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"its kernels take CPU tensors, not {device.type} ones"
    return None if _extension else "the C++ extension is not built"


def run(kernel: str, fields: Any, precision: str = "float32") -> bool:
    """False if a stage has to be run again with `is_direct`."""
    working, threads = cores.threads_for_call()
    rank, fields.threads = _runtime(kernel_set(precision), working)
    with cores.smaller_team(working, threads) if working < threads else nullcontext():
        return getattr(_extension, kernel)(bytes(fields), rank, _allocate)


@cache
def _runtime(kernels: str, count: int) -> tuple[int, Any]:
    return _KERNEL_SETS.index(kernels), structs.Threads(torch_private.parallel_for_address(), count)


def new_kept() -> tuple[int, object]:
    """The address of an empty `Kept`, and the object that frees it."""
    return _extension.new_kept()


def take_paths() -> set[str]:
    """The special ways of computing that have run, on any thread, since this was last called."""
    bits = _extension.take_paths()
    return {name for bit, name in enumerate(structs.PATHS) if bits >> bit & 1}


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def prefer_huge_pages(*fresh: Tensor | None) -> None:
    for tensor in fresh:
        if tensor is not None:
            _extension.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
