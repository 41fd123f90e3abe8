"""Cuts a program into passes over the frames, and finds a place in memory for each of its values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fastdil.backends.cpu import structs
from fastdil.backends.cpu.gradient import with_gradient, with_narrow_copies
from fastdil.program import ABSENT, Step, steps_of

_BITS = ("signs", "draw", "draw_channels")
_SUMS = ("statistics", "means")  # over each sequence
_IN_PLACE = ("add", "rectify", "rectify_gradient", "gelu", "gelu_gradient", "drop")
_CONVOLUTIONS, _MOST_CONVOLUTIONS = ("convolve", "convolve_back"), 8  # in a pass, as in csrc/program.cpp
# The sources that a step with several taps reads at other frames than its own.
_DISTANT = {"convolve": (0,), "convolve_back": (0,), "dots": (1,), "blend": (1,), "spread": (0, 1)}


class Schedule(NamedTuple):
    """One direction of a program."""

    fields: Any  # a structs.ProgramCall, with all that does not depend on the tensors
    widths: list[int]  # of the outputs


@lru_cache(256)
def schedules(program: str, wanted: tuple[bool, ...], precision: str) -> list[Schedule]:
    """Forward and backward. `wanted` is as for `with_gradient`, or empty for inference."""
    forward = with_narrow_copies(steps_of(program))
    steps = with_gradient(forward, wanted, precision == "bfloat16") if wanted else forward
    last_use: dict[int, int] = {}
    needed: list[int] = []
    for index in reversed(range(len(steps))):
        if index in last_use or steps[index].kind in ("write", "convolve_back"):
            needed.insert(0, index)
            for source in steps[index].sources:
                last_use.setdefault(source, index)
    memory = _Memory(steps, last_use)
    results: list[Schedule] = []
    for half in [i for i in needed if i < len(forward)], [i for i in needed if i >= len(forward)]:
        memory.forget_unsaved()
        table = [step for members in _passes(steps, half) for step in memory.place(members, half[-1])]
        fields = structs.ProgramCall(is_backward=bool(results), count=len(table), steps=b"".join(table))
        fields.strides[:] = [memory.strides[home] for home in structs.HOMES[:-1]]
        writes = sorted((steps[i].tensor, steps[i].width) for i in half if steps[i].kind == "write")
        results.append(Schedule(fields, [width for _, width in writes]))
    return results


def _blocks_for(step: Step) -> str | None:
    """What a step asks of the blocks of its pass."""
    if step.kind in _CONVOLUTIONS:
        return "tiles" if step.taps > 1 else "consecutive"
    return "consecutive" if step.kind in ("read", "write") else None


def _passes(steps: Sequence[Step], indices: Sequence[int]) -> Iterator[list[int]]:
    """Each is as long as it can be: no step may read other frames of a value that its own pass makes."""
    members: list[int] = []
    for index in indices:
        step, earlier = steps[index], [steps[i] for i in members]
        blocks = list(filter(None, map(_blocks_for, [*earlier, step])))
        if members and (
            (step.taps > 1 and any(step.sources[i] in members for i in _DISTANT.get(step.kind, ())))
            or ("tiles" in blocks and len(blocks) > 1)
            or sum(one.kind in _CONVOLUTIONS for one in [*earlier, step]) > _MOST_CONVOLUTIONS
            or step.kind in _SUMS
            or earlier[0].kind in _SUMS
        ):
            yield members
            members = []
        members.append(index)
    if members:
        yield members


def _overwritable(step: Step) -> set[int]:
    """The sources whose memory the result may take. A convolution can only sum into its addend."""
    if step.kind in _CONVOLUTIONS:
        return {step.sources[1]} - set(step.sources[::2])
    return set(step.sources) if step.kind in _IN_PLACE else set()


class _Memory:
    """Places values, each where one of its size has been that is no longer needed, if possible."""

    def __init__(self, steps: Sequence[Step], last_use: dict[int, int]) -> None:
        self._steps, self._last_use = steps, last_use
        self._places = {ABSENT: structs.Place(structs.HOMES.index("nowhere"))}
        self.strides = dict.fromkeys(structs.HOMES, 0)  # the sum in each home

    def forget_unsaved(self) -> None:
        self._free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # offsets, by home and stride
        self.strides |= {"block": 0, "rows": 0, "sequences": 0}

    def place(self, members: Sequence[int], last_of_direction: int) -> Iterator[bytes]:
        """The steps of a pass, as structs. What other passes made stays until its end: it may run twice."""
        for index in members:
            step, use = self._steps[index], self._last_use.get(index)
            home = "sequences" if step.kind in _SUMS else "block" if use in members else "rows"
            home = "nowhere" if use is None else f"saved_{home}" if use > last_of_direction else home
            ending = {one for one in step.sources if self._last_use[one] == index}
            self._release(ending & _overwritable(step), "block")
            self._places[index] = result = self._take(home, step)
            self._release(ending - _overwritable(step), "block")
            sources = tuple(self._places[source] for source in (*step.sources, *[ABSENT] * 4)[:4])
            own = structs.STEP_KINDS.index(step.kind), index == members[0], result, sources, index
            yield bytes(structs.Step(*own, *step[3:]))
        self._release({value for value, use in self._last_use.items() if use in members}, "rows", "sequences")

    def _take(self, home: str, step: Step) -> Any:
        line = 8 if step.kind == "narrow" else 16  # the floats that 16 channels take
        stride = -(-step.width // 64) * 2 if step.kind in _BITS else -(-step.width // 16) * line
        place = structs.Place(structs.HOMES.index(home), step.width, stride, self.strides[home])
        if free := self._free[place.home, stride]:
            place.offset = free.pop()
        else:
            self.strides[home] += stride
        return place

    def _release(self, values: set[int], *homes: str) -> None:
        for place in map(self._places.__getitem__, sorted(values)):
            if structs.HOMES[place.home] in homes:
                self._free[place.home, place.stride].append(place.offset)
