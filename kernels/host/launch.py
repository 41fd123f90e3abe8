"""Compiles and launches kernels at a fraction of the host time of `kernel[grid](...)`.

A pass is written down once as a `Script`, with placeholders for what changes between calls.

Triton specialises on the value of each integer and the alignment of each pointer, which costs time
on every launch and recompiles as lengths change. Here a kernel depends on types and constants alone:

- an `int` is 32 bits wide, a `Wide` 64, and neither is ever specialised;
- a tensor passed on its own is one of our buffers, aligned to 16 bytes;
- a tensor inside a tuple may be the caller's, and nothing is assumed of it;
- anything else (None, a bool, a frozen dataclass) is a compile-time constant.
"""

import os
import shutil
from dataclasses import is_dataclass, replace
from threading import Lock
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastdil import torch_private
from fastdil.kernels.host.linking import NUMBERS, Inputs, Linked, Placeholder, link
from fastdil.kernels.host.linking import Tensors as Tensors
from fastdil.kernels.host.linking import Wide as Wide


class Tuning(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    debug: bool = False  # keeps `tl.device_assert`
    maxnreg: int | None = None  # without it, the assembler may spill registers to fit one more program


class _Placeholders:
    def __getattr__(self, name: str) -> Any:
        return Placeholder(name)


AT = _Placeholders()  # `AT.x` stands for a call's input "x"

_TYPE_NAMES = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    int: "i32",
    Wide: "i64",
    float: "fp32",
}
compiled_kernels: dict[tuple[Any, ...], Any] = {}
_LINKING = Lock()  # Triton shows a kernel as loaded while another thread is still loading it
INTERPRETED = bool(triton.knobs.runtime.interpret)  # fixed as the kernels are defined


def _kind(arg: Any) -> Any:
    """All that compilation depends on."""
    if isinstance(arg, tuple):
        return tuple(map(_kind, arg))
    return arg.dtype if isinstance(arg, Tensor) else type(arg) if type(arg) in NUMBERS else arg


def _with_constexpr_fields(constant: Any) -> Any:
    """Triton's compiler takes a plain integer in some places, but not in a shape."""
    if not is_dataclass(constant) or isinstance(constant, type):
        return constant
    fields = {name: tl.constexpr(_with_constexpr_fields(value)) for name, value in vars(constant).items()}
    return replace(constant, **fields)


class Launch(NamedTuple):
    kernel: Any
    options: Tuning
    grid: tuple[Any, ...]
    args: tuple[Any, ...]

    def given(self, inputs: Inputs) -> "Launch":
        grid, args = (
            tuple(inputs[item.name] if isinstance(item, Placeholder) else item for item in items)
            for items in (self.grid, self.args)
        )
        return self._replace(grid=grid, args=args)

    def key(self) -> tuple[Any, ...]:
        """Launches with equal keys run the same compiled kernel."""
        return self.kernel.fn, self.options, _kind(self.args)

    def compile(self, target: GPUTarget | None = None) -> Any:
        """Compiles for `target`, by default the current device."""
        constants = {}

        def type_name(arg: Any, path: tuple[int, ...]) -> Any:
            if isinstance(arg, tuple):
                names = [type_name(item, (*path, index)) for index, item in enumerate(arg)]
                return getattr(arg, "_make", tuple)(names)
            if isinstance(arg, Tensor) or type(arg) in NUMBERS:
                return _TYPE_NAMES[arg.dtype if isinstance(arg, Tensor) else type(arg)]
            constants[path] = _with_constexpr_fields(arg)
            return "constexpr"

        signature = dict(zip(self.kernel.arg_names, type_name(self.args, ()), strict=True))
        buffers = [index for index, arg in enumerate(self.args) if isinstance(arg, Tensor)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in buffers}
        source = ASTSource(self.kernel, signature, constants, aligned)
        return triton.compile(source, target, {**self.options._asdict(), "sanitize_overflow": False})


class Script:
    """Launches in order."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._linked: dict[int, tuple[Linked, ...]] = {}  # by device, for each kind of inputs

    def add(self, kernel: Any, options: Tuning, grid: tuple[Any, Any, Any], **given: Any) -> None:
        """An argument that is not given is the input of its name, in lower case and less any `_ptr`.

        A placeholder may stand for a size of the grid or a whole argument, but not for part of one.
        """
        args = tuple(
            given.get(name, Placeholder(name.lower().removesuffix("_ptr"))) for name in kernel.arg_names
        )
        self.launches.append(Launch(kernel, options, grid, args))

    def run(self, device: torch.device, inputs: Inputs) -> None:
        """Launches everything on the current stream of `device`."""
        if INTERPRETED:
            for launch in self.launches:
                kernel, _, grid, args = launch.given(inputs)
                kernel[grid](*args)
            return
        index = device.index
        with torch_private.cuda_device_guard(index):
            stream = torch_private.raw_cuda_stream(index)
            for linked in self._linked.get(index, ()):
                if linked(inputs, stream):
                    return
            with _LINKING:
                launches = [
                    (_compiled(each.given(inputs), index), each.grid, each.args) for each in self.launches
                ]
                linked = link(launches, inputs)
                self._linked[index] = (linked, *self._linked.get(index, ()))
            if not linked(inputs, stream):
                raise TypeError("a launch takes a constant that is not equal to itself")


def _compiled(launch: Launch, device_index: int) -> Any:
    key = (device_index, launch.key())
    if key not in compiled_kernels:
        compiled_kernels[key] = launch.compile()
    return compiled_kernels[key]


def missing_tool() -> str | None:
    """Triton builds its launchers at run time. Returns why it cannot, or None."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not triton.knobs.build.impl and not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and found no {' or '.join(compilers)}: install one, or set CC"
    try:
        triton.runtime.driver.active.utils  # noqa: B018
    except Exception as error:
        return f"Triton cannot build its launcher, which needs Python's headers and libcuda.so.1: {error}"
    return None
