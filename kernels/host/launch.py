"""Compiles and launches kernels at a fraction of the host time of `kernel[grid](...)`.

A pass is written down once as a `Program`, with placeholders for what changes between calls.

Triton specialises on the value of each integer and the alignment of each pointer, which costs time
on every launch and recompiles as lengths change. Here a kernel depends on types and constants alone:

- an `int` is 32 bits wide, a `Wide` 64, and neither is ever specialised;
- a tensor passed on its own is one of our buffers, aligned to 16 bytes;
- a tensor inside a tuple may be the caller's, and nothing is assumed of it;
- anything else (None, a bool, a frozen dataclass) is a compile-time constant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastdil import torch_private

_Struct = TypeVar("_Struct", bound=type)


class Wide(int):
    """An integer that travels in 64 bits."""


class Tensors(tuple[Tensor, ...]):
    """One or more tensors of one dtype, which are quicker to pass than any other tuple."""


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    debug: bool = False  # keeps `tl.device_assert`


@dataclass(frozen=True)
class Placeholder:
    index: int


def fixed_types(struct: _Struct) -> _Struct:
    """Marks a NamedTuple that never holds a tensor and never varies its types, so needs no inspection."""
    _BY_TYPE.add(struct)
    return struct


def placeholders(inputs: Any) -> Any:
    """An instance of the NamedTuple class `inputs` in which each field is the placeholder for that field."""
    return inputs._make(map(Placeholder, range(len(inputs._fields))))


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
_BY_TYPE = {*_NUMBERS, type(None)}  # their types say all there is to say of them
compiled_kernels: dict[tuple[Any, ...], Any] = {}
INTERPRETED = bool(triton.knobs.runtime.interpret)  # fixed as the kernels are defined


def _lowered(args: Sequence[Any], kinds: list[Any]) -> tuple[Any, ...]:
    """Replaces tensors by addresses, and appends to `kinds` all that compilation depends on."""
    values = list(args)
    for index, arg in enumerate(args):
        kind: Any = type(arg)
        if kind in _BY_TYPE:
            pass
        elif kind is Tensor or (not issubclass(kind, tuple) and issubclass(kind, Tensor)):
            kind, values[index] = arg.dtype, arg.data_ptr()
        elif kind is Tensors:
            kind, values[index] = (len(arg), arg[0].dtype), tuple(map(Tensor.data_ptr, arg))
        elif issubclass(kind, tuple):
            kind, values[index] = len(arg), _lowered(arg, kinds)
        else:
            kind = arg
        kinds.append(kind)
    return tuple(values)


def _with_constexpr_fields(constant: Any) -> Any:
    """Triton's compiler takes a plain integer in some places, but not in a shape."""
    if not is_dataclass(constant) or isinstance(constant, type):
        return constant
    fields = {name: tl.constexpr(_with_constexpr_fields(value)) for name, value in vars(constant).items()}
    return replace(constant, **fields)


class Launch(NamedTuple):
    kernel: Any
    options: Options
    grid: tuple[Any, ...]
    args: tuple[Any, ...]

    def given(self, inputs: Sequence[Any]) -> "Launch":
        grid, args = (
            tuple(inputs[item.index] if isinstance(item, Placeholder) else item for item in items)
            for items in (self.grid, self.args)
        )
        return self._replace(grid=grid, args=args)

    def key(self) -> tuple[Any, ...]:
        """Launches with equal keys run the same compiled kernel."""
        kinds = [self.kernel.fn, self.options]
        _lowered(self.args, kinds)
        return tuple(kinds)

    def compile(self, target: GPUTarget | None = None) -> Any:
        """Compiles for `target`, by default the current device."""
        constants = {}

        def type_name(arg: Any, path: tuple[int, ...]) -> Any:
            if isinstance(arg, tuple):
                names = [type_name(item, (*path, index)) for index, item in enumerate(arg)]
                return getattr(arg, "_make", tuple)(names)
            if isinstance(arg, Tensor) or type(arg) in _NUMBERS:
                return _TYPE_NAMES[arg.dtype if isinstance(arg, Tensor) else type(arg)]
            constants[path] = _with_constexpr_fields(arg)
            return "constexpr"

        signature = dict(zip(self.kernel.arg_names, type_name(self.args, ()), strict=True))
        buffers = [index for index, arg in enumerate(self.args) if isinstance(arg, Tensor)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in buffers}
        source = ASTSource(self.kernel, signature, constants, aligned)
        return triton.compile(source, target, {**self.options._asdict(), "sanitize_overflow": False})


class _Linked(NamedTuple):
    """Each launch picks its arguments out of one table: the inputs, the stream, then `constants`."""

    constants: list[Any]
    launches: list[tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]]


class Program:
    """Launches in order. `inputs` is a NamedTuple class with a field for each thing that a call supplies."""

    def __init__(self, inputs: Any) -> None:
        self.at = placeholders(inputs)
        self.launches: list[Launch] = []
        self._linked: dict[tuple[Any, ...], _Linked] = {}

    def add(self, kernel: Any, options: Options, grid: tuple[Any, Any, Any], **given: Any) -> None:
        """An argument that is not given is the input of its name, in lower case and less any `_ptr`.

        A placeholder may stand for a size of the grid or a whole argument, but not for part of one.
        """
        args = tuple(
            given[name] if name in given else getattr(self.at, name.lower().removesuffix("_ptr"))
            for name in kernel.arg_names
        )
        self.launches.append(Launch(kernel, options, grid, args))

    def run(self, device: torch.device, inputs: Sequence[Any]) -> None:
        """Launches everything on the current stream of `device`."""
        if INTERPRETED:
            for launch in self.launches:
                kernel, _, grid, args = launch.given(inputs)
                kernel[grid](*args)
            return
        kinds = [device.index]
        values = _lowered(inputs, kinds)
        key = tuple(kinds)
        with torch_private.CudaDeviceGuard(device.index):
            linked = self._linked.get(key)
            if linked is None:
                linked = self._linked[key] = self._link(device, inputs)
            table = (*values, torch_private.raw_cuda_stream(device.index), *linked.constants)
            for run, arguments in linked.launches:
                run(*arguments(table))

    def _link(self, device: torch.device, inputs: Sequence[Any]) -> _Linked:
        linked, stream = _Linked([], []), Placeholder(len(inputs))

        def position(item: Any) -> int:
            if isinstance(item, Placeholder):
                return item.index
            linked.constants.append(item)
            return len(inputs) + len(linked.constants)

        for launch in self.launches:
            example = launch.given(inputs)
            key = (device.index, example.key())
            if key not in compiled_kernels:
                compiled_kernels.setdefault(key, example.compile())
            compiled = compiled_kernels[key]
            run = compiled.run  # loads the kernel, which sets `function`
            hooks = (None, None, None)
            items = (*launch.grid, stream, compiled.function, compiled.packed_metadata, *hooks, *launch.args)
            linked.launches.append((run, itemgetter(*map(position, items))))
        return linked
