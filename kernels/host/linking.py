"""Writes a script's launches out as one Python function, for inputs of one kind.

Walking the arguments' structs on every call would take longer than the launches do. For one kernel
with a tensor and a `Batch`, the function looks like this:

    def run(inputs, stream):
        i0, i1 = inputs["x"], inputs["batch"]
        if not (isinstance(i0, Tensor) and i0.dtype is float32 and type(i1) is Batch and ...):
            return False
        i0, i1 = i0.data_ptr(), (i1[0], i1[1], i1[2].data_ptr(), None)
        launcher(1, 1, 1, stream, function, metadata, None, None, None, i0, i1)
        return True
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Inputs = Mapping[str, Any]  # all that changes from call to call, by name
Linked = Callable[[Inputs, int], bool]  # takes the inputs and a stream; False for another kind


class Wide(int):
    """An integer that travels in 64 bits."""


class Tensors(tuple[Tensor, ...]):
    """One or more tensors of one dtype, which are quicker to pass than any other tuple."""


NUMBERS = (int, Wide, float)


@dataclass(frozen=True)
class Placeholder:
    name: str  # of an input


def link(launches: Sequence[tuple[Any, Sequence[Any], Sequence[Any]]], inputs: Inputs) -> Linked:
    """Each launch is a loaded kernel, its grid and its arguments."""
    names: dict[str, Any] = {"Tensor": Tensor}
    tests: list[str] = []
    used: dict[str, str] = {}  # the variable that holds each input

    def name(item: Any) -> str:
        if isinstance(item, Placeholder):
            return used.setdefault(item.name, f"i{len(used)}")
        names[key := f"c{len(names)}"] = item
        return key

    def lowered(path: str, example: Any) -> str:
        """The expression that the launcher takes for an input. Adds the tests of its kind."""
        if isinstance(example, Tensor):
            tests.append(f"isinstance({path}, Tensor) and {path}.dtype is {name(example.dtype)}")
            return f"{path}.data_ptr()"
        tests.append(f"{path} is None" if example is None else f"type({path}) is {name(type(example))}")
        if isinstance(example, Tensors):
            tests.append(f"len({path}) == {len(example)} and {path}[0].dtype is {name(example[0].dtype)}")
            return f"tuple(map(Tensor.data_ptr, {path}))"
        if isinstance(example, tuple):
            tests.extend([] if hasattr(example, "_fields") else [f"len({path}) == {len(example)}"])
            return "(" + "".join(f"{lowered(f'{path}[{i}]', item)}, " for i, item in enumerate(example)) + ")"
        if example is not None and type(example) not in NUMBERS:
            tests.append(f"{path} == {name(example)}")
        return path

    calls = []
    for kernel, grid, args in launches:
        launcher = name(kernel.run)  # loads the kernel, which sets `function`
        fixed = [
            "stream",
            name(kernel.function),
            name(kernel.packed_metadata),
            "None, None, None",
        ]  # no hooks
        calls.append(f"{launcher}({', '.join([*map(name, grid), *fixed, *map(name, args)])})")
    lowering = [f"{variable} = {lowered(variable, inputs[key])}" for key, variable in used.items()]
    lines = [f"{variable} = inputs[{key!r}]" for key, variable in used.items()]
    lines += [f"if not ({' and '.join(tests) or True}): return False", *lowering, *calls, "return True"]
    exec("\n    ".join(["def run(inputs, stream):", *lines]), names)
    return names.pop("run")
