"""The steps that compute a program's gradients."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from fastdil.program import ABSENT, Builder, Step


def with_narrow_copies(steps: Sequence[Step]) -> list[Step]:
    """Puts a copy in bfloat16 after every value. Like any step, one that nothing uses is not run."""
    result: list[Step] = []
    for step in steps:
        moved = step._replace(sources=[max(2 * source, ABSENT) for source in step.sources])
        result += moved, Step("narrow", [len(result)], step.width)
    return result


def with_gradient(forward: Sequence[Step], wanted: Sequence[bool], saves_narrow: bool) -> list[Step]:
    """`forward`, and then steps that read the gradients of its outputs and write those of its inputs.

    `forward` has narrow copies. `wanted` says of each input, and then each parameter, if its gradient is.
    """
    program, inputs = Builder(steps=forward), sum(step.kind == "read" for step in forward)
    needs = {ABSENT: False}  # whether a value depends on anything wanted
    grads: dict[int, int] = {}

    def is_wanted(parameter: int) -> bool:
        return parameter != ABSENT and wanted[inputs + parameter]

    def give(value: int, grad: int) -> None:
        if needs[value]:
            grads[value] = program.step("add", grads[value], grad) if value in grads else grad

    @cache
    def recalled(value: int) -> int:
        """A value of the forward pass. An input may be dropped for every layer, so that is done again."""
        kind, sources, *_ = step = forward[value]
        if kind == "drop" and forward[sources[0]].kind == "read":
            return program.step(kind, recalled(sources[0]), sources[1], factor=step.factor)
        return program.step("widen", value + 1) if saves_narrow else value

    for index, step in enumerate(forward):
        own = step.kind == "convolve" and (is_wanted(step.tensor) or is_wanted(step.bias))
        needs[index] = (
            wanted[step.tensor] if step.kind == "read" else own or any(map(needs.get, step.sources))
        )

    for index, step in reversed(list(enumerate(forward))):
        a, b, *_ = *step.sources, ABSENT, ABSENT
        grad = grads.get(index, ABSENT)
        fields: dict[str, Any] = dict(zip(Step._fields[3:], step[3:], strict=True))
        match step.kind:
            case "write":
                give(a, program.step("read", width=step.width, tensor=step.tensor))
            case _ if grad == ABSENT:
                pass
            case "read":
                program.step("write", grad, tensor=sum(wanted[: step.tensor]))
            case "add":
                give(a, grad)
                give(b, grad)
            case "convolve":
                give(b, grad)
                sources = grad, grads.pop(a, ABSENT), recalled(a) if is_wanted(step.tensor) else ABSENT
                if needs[a] or is_wanted(step.tensor) or is_wanted(step.bias):
                    give(a, program.step("convolve_back", *sources, width=program.width(a), **fields))
            case "rectify":
                give(a, program.step("rectify_gradient", grad, index - 2, **fields))
            case "gelu":
                give(a, program.step("gelu_gradient", grad, recalled(a)))
            case "drop":
                give(a, program.step("drop", grad, b, **fields))
            case "normalise":
                means = program.step("means", grad, recalled(index))
                give(a, program.step("normalise_gradient", grad, recalled(index), b, means))
            case "dots":
                give(a, program.step("blend", grad, recalled(b), width=program.width(a), **fields))
                give(b, program.step("spread", grad, recalled(a), width=program.width(b), **fields))
            case "softmax":
                give(a, program.step("softmax_gradient", grad, recalled(index), **fields))
            case "blend":
                give(a, program.step("dots", grad, recalled(b), width=step.taps, **fields))
                give(b, program.step("spread", recalled(a), grad, width=step.width, **fields))
    return program.steps
