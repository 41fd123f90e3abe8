"""A program on the C++ kernels."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fastdil.backends.cpu import extension, structs
from fastdil.backends.cpu.schedule import schedules
from fastdil.spec import Kept, ProgramCall


def allocate_program(call: ProgramCall, wanted: Sequence[bool], backward: bool) -> list[Tensor]:
    """The outputs, and last what the forward pass saves, or the parameters' gradients end to end."""
    fields, widths = schedules(call.program.steps, tuple(wanted), call.precision)[backward]
    x, (batch, _, frames) = call.inputs[0], call.inputs[0].shape
    outputs = [x.new_empty(batch, width, frames, dtype=call.dtype) for width in widths]
    if backward:
        return [*outputs, call.parameters[0].new_empty(sum(map(Tensor.numel, call.parameters)))]
    *_, rows, sequences = fields.strides  # csrc/program.cpp rounds the rows of each home up to 16
    floats = 16 * (1 + (batch * frames + 15) // 16 * rows + (2 * batch + 15) // 16 * sequences)
    # As integers, since it also holds bits, which a saved-tensor hook that rounds floats would spoil.
    return [*outputs, x.new_empty(floats if wanted else 0, dtype=torch.int32)]


def program_forward(
    call: ProgramCall, wanted: Sequence[bool], results: Sequence[Tensor], kept: Kept | None = None
) -> None:
    fields = _fields(call, wanted, results, backward=False)
    fields.saved = results[-1].data_ptr() if wanted else 0
    fields.seed = 0 if call.seed is None else call.seed.item()
    if kept is not None:
        key = extension.kernel_set(call.precision), call.program  # each set packs weights in its own way
        fields.kept, _ = kept.get(key) or kept.setdefault(key, extension.new_kept())
    extension.run("program", fields, call.precision)


def program_backward(
    call: ProgramCall, wanted: Sequence[bool], results: Sequence[Tensor], saved: Tensor
) -> None:
    fields, flat = _fields(call, wanted, results, backward=True), results[-1]
    starts = accumulate([parameter.nbytes for parameter in call.parameters], initial=flat.data_ptr())
    is_wanted = wanted[-len(call.parameters) :]
    addresses = [start if keep else 0 for start, keep in zip(starts, is_wanted, strict=False)]
    fields.saved, fields.gradients = saved.data_ptr(), array("Q", addresses).tobytes()
    extension.run("program", fields, call.precision)


def _fields(call: ProgramCall, wanted: Sequence[bool], results: Sequence[Tensor], backward: bool) -> Any:
    extension.prefer_huge_pages(*results)
    fields = structs.copy_of(schedules(call.program.steps, tuple(wanted), call.precision)[backward].fields)
    fields.parameters = array("Q", map(Tensor.data_ptr, call.parameters)).tobytes()
    fields.parameter_dtype = structs.DTYPES[call.parameters[0].dtype]
    fields.batch = structs.batch_of(call.inputs[0], call.lengths, None)
    fields.inputs = b"".join(map(bytes, map(structs.strided, call.inputs)))
    fields.outputs = b"".join(map(bytes, map(structs.strided, results[:-1])))
    return fields
