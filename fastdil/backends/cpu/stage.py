"""A stage on the C++ kernels: on whole sequences, or on their chunks."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil.backends.cpu import extension, structs
from fastdil.backends.cpu.structs import address, batch_of, strided
from fastdil.operators import allocate_outputs, named_outputs
from fastdil.spec import Kept, Stage, StageCall, StageGradients, StageOutputs, parameter_table

_ROW_ALIGNMENT, _GATES_PER_WORD = 16, 64
_LONGEST_DILATION = 2**40  # beyond any sequence


def _padded(width: int) -> int:
    return -(-width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _saved_activations(stage: Stage, inputs: int, width: int) -> tuple[int, int]:
    """The first that is saved, and how many. csrc/stage.cpp has an example.

    The first and the last are left out where the backward pass can get them for one small product.
    A residual stage that has to save its first runs one layer again instead of saving one more.
    """
    first, depth = 0 if stage.project_in and inputs > width else 1, len(stage.dropout)
    if stage.form == "residual":
        return first, max(depth - 1, 1 - first)
    return first, (depth + 1 if stage.project_out else depth) - first


def allocate_saved(call: StageCall) -> list[Tensor]:
    stage, x, (batch, inputs, frames), width = call.stage, call.x, call.x.shape, call.width
    _, count = _saved_activations(stage, inputs, width)
    saved = [x.new_empty((count, batch * frames, _padded(width)), dtype=torch.float32)]
    if stage.form == "official":
        words = -(-width // _GATES_PER_WORD)
        saved.append(x.new_empty((stage.depth, batch * frames, words), dtype=torch.int64))
    return saved


@lru_cache(256)
def _constant_fields(stage: Stage, inputs: int, width: int, classes: int) -> Any:
    rows: defaultdict[str, bytes] = defaultdict(bytes)
    for conv in parameter_table(stage, inputs, width, classes).convs:
        rows[conv.role] += bytes(structs.from_fields(structs.TableRow, conv))
    return structs.from_fields(
        structs.StageCall,
        stage,
        form=structs.FORMS[stage.form],
        depth=stage.depth,
        anchor=stage.anchor,
        inputs=inputs,
        width=width,
        classes=classes,
        dilations=array("q", [min(dilation, _LONGEST_DILATION) for dilation in stage.dilations]).tobytes(),
        dropout=array("d", stage.dropout).tobytes(),
        table=structs.ParameterTable(**rows),
    )


def _model_fields(stage: Stage, parameters: Sequence[Tensor]) -> Any:
    """All of a call that does not depend on its input."""
    if type(stage.dilations) is not tuple or type(stage.dropout) is not tuple:
        stage = stage._replace(dilations=tuple(stage.dilations), dropout=tuple(stage.dropout))
    width, inputs, _ = parameters[0].shape
    fields = structs.copy_of(_constant_fields(stage, inputs, width, parameters[-1].numel()))
    fields.parameters = array("Q", map(Tensor.data_ptr, parameters)).tobytes()
    fields.parameter_dtype = structs.DTYPES[parameters[0].dtype]
    return fields


def _run(fields: Any, call: StageCall, ends: StageOutputs, saved: Sequence[Tensor] = ()) -> None:
    fields.batch, fields.x = batch_of(call.x, call.lengths, call.mask), strided(call.x)
    fields.logits, fields.features = strided(ends.logits), strided(ends.features)
    if call.seed is not None:
        fields.seed = call.seed.item()
    if saved:
        first, count = _saved_activations(call.stage, fields.inputs, fields.width)
        gates = address(saved[1] if len(saved) > 1 else None)
        fields.saved = structs.Saved(activations=address(saved[0]), first=first, count=count, gates=gates)
    extension.run("stage", fields)


def stage_forward(
    call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None = None
) -> None:
    extension.prefer_huge_pages(*outputs, *saved)
    _run(_model_fields(call.stage, call.parameters), call, outputs, saved)


def stage_backward(
    call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients
) -> None:
    extension.prefer_huge_pages(grads.x, grads.parameters)
    fields = _model_fields(call.stage, call.parameters)
    fields.is_backward, fields.x_gradient = True, strided(grads.x)
    fields.flat_gradient, fields.wanted = address(grads.parameters), bytes(grads.wanted)
    _run(fields, call, incoming, saved)


class ChunkedStage:
    """A causal stage that takes its sequences in chunks, and keeps each layer's last inputs between them.

    It reads the memory that the parameters have now, which is contiguous. A chunk is not checked.
    `reaches` is how many frames back each layer reads.
    """

    def __init__(
        self, stage: Stage, parameters: Sequence[Tensor], batch: int, reaches: Sequence[int]
    ) -> None:
        self.stage, self.frames, self._batch, self._reaches = stage, 0, batch, reaches
        self.use(parameters)
        shape = (batch * sum(reaches), _padded(parameters[0].shape[0]))
        self._history = parameters[0].new_empty(shape, dtype=torch.float32)

    @property
    def rings(self) -> list[Tensor]:
        """For each layer, a (B,reach,padded width) view of its last inputs."""
        parts = self._history.split([self._batch * reach for reach in self._reaches])
        return [part.unflatten(0, (self._batch, len(part) // self._batch)) for part in parts]

    def use(self, parameters: Sequence[Tensor]) -> None:
        """Changes to others of the same shapes and dtype."""
        self._parameters = [parameter.detach() for parameter in parameters]  # keeps the memory alive
        self._fields = _model_fields(self.stage, parameters)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fields": None}  # they hold addresses

    def __call__(self, x: Tensor) -> StageOutputs:
        if self._fields is None:
            self.use(self._parameters)
        call = StageCall(self.stage, x, self._parameters, None, None, None, x.dtype)
        outputs = named_outputs(self.stage, allocate_outputs(call))
        self._fields.past = structs.Past(rows=self._history.data_ptr(), frames=self.frames)
        _run(self._fields, call, outputs)
        self.frames += x.shape[2]
        return outputs
