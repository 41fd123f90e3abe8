"""Compiles and launches kernels at a fraction of the host time of `kernel[grid](...)`.

Triton specialises on the value of each integer and the alignment of each pointer, which costs time
on every launch and recompiles as lengths change. Here a kernel depends on types and constants alone:

- an `int` is 32 bits wide, a `Wide` 64, and neither is ever specialised;
- a tensor passed on its own is one of our buffers, aligned to 16 bytes;
- a tensor inside a tuple may be the caller's, and nothing is assumed of it;
- anything else (None, a bool, a frozen dataclass) is a compile-time constant.
"""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

Grid = tuple[int, int, int]
Launch = Callable[..., None]


class Wide(int):
    """An integer that travels in 64 bits."""


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    debug: bool = False  # keeps `tl.device_assert`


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
_NUMBERS = frozenset((int, Wide, float))
_loaded: dict[tuple[Any, ...], Any] = {}


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def lower(args: tuple[Any, ...], kinds: list[Any]) -> tuple[Any, ...]:
    """Replaces tensors by addresses, and appends to `kinds` all that compilation depends on."""
    values = []
    for arg in args:
        kind = type(arg)
        if kind in _NUMBERS:
            kinds.append(kind)
        elif issubclass(kind, tuple):
            kinds.append(len(arg))
            arg = lower(arg, kinds)
        elif issubclass(kind, Tensor):
            kinds.append(arg.dtype)
            arg = arg.data_ptr()
        else:
            kinds.append(arg)
        values.append(arg)
    return tuple(values)


def _with_constexpr_fields(constant: Any) -> Any:
    """Triton's compiler takes a plain integer in some places, but not in a shape."""
    if not is_dataclass(constant) or isinstance(constant, type):
        return constant
    fields = {name: tl.constexpr(_with_constexpr_fields(value)) for name, value in vars(constant).items()}
    return replace(constant, **fields)


def compile_kernel(kernel: Any, options: Options, args: tuple[Any, ...], target: GPUTarget | None) -> Any:
    """Compiles for `target`, or for the current device if that is None."""
    constants = {}

    def type_name(arg: Any, path: tuple[int, ...]) -> Any:
        if isinstance(arg, tuple):
            names = [type_name(item, (*path, index)) for index, item in enumerate(arg)]
            return getattr(arg, "_make", tuple)(names)
        if isinstance(arg, Tensor) or type(arg) in _NUMBERS:
            return _TYPE_NAMES[arg.dtype if isinstance(arg, Tensor) else type(arg)]
        constants[path] = _with_constexpr_fields(arg)
        return "constexpr"

    signature = dict(zip(kernel.arg_names, type_name(args, ()), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, arg in enumerate(args) if isinstance(arg, Tensor)}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target, {**options._asdict(), "sanitize_overflow": False})


class Queue:
    """Launches on one device's current stream. That device must be the current one."""

    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.stream = None if interpreting() else torch._C._cuda_getCurrentRawStream(device.index)

    def bind(self, kernel: Any, options: Options, grid: Grid, *fixed: Any) -> Launch:
        """A launch of `kernel` whose last arguments are `fixed`. Only numbers may come before them."""
        if self.stream is None:
            return lambda *leading: kernel[grid](*leading, *fixed)
        kinds = [kernel.fn, options, self.index]
        values = lower(fixed, kinds)
        key = tuple(kinds)

        def launch(*leading: Any) -> None:
            loaded = _loaded.get(key)
            if loaded is None:
                # Naming `fixed` here also keeps its tensors alive while their addresses are in use.
                compiled = compile_kernel(kernel, options, (*leading, *fixed), None)
                loaded = _loaded[key] = (compiled.run, compiled.function, compiled.packed_metadata, compiled)
            run, function, metadata, _ = loaded
            run(*grid, self.stream, function, metadata, None, None, None, *leading, *values)

        return launch

    def launch(self, kernel: Any, options: Options, grid: Grid, *args: Any) -> None:
        self.bind(kernel, options, grid, *args)()
