"""A stage on the C++ kernels: on whole sequences, or on their chunks."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fastdil import precision
from fastdil.backends.cpu import extension, structs
from fastdil.backends.cpu.structs import address, batch_of, strided
from fastdil.spec import (
    AnyStage,
    AttentionStage,
    Kept,
    Stage,
    StageCall,
    StageGradients,
    StageOutputs,
    parameter_table,
)

_ROW_ALIGNMENT, _GATES_PER_WORD = 16, 64


def _padded(width: int) -> int:
    return -(-width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _saved_activations(stage: AnyStage, inputs: int, width: int) -> tuple[int, int]:
    """Which activation is the first to be saved, and how many are. csrc/stage.cpp has an example.

    The backward pass projects the input again, unless that has more channels than the stage. It also
    rebuilds a residual stage's output. Where such a stage has to save its projected input, it makes up
    for that memory by computing its last layer's input again too.
    """
    first, depth = 0 if stage.project_in and inputs > width else 1, len(stage.dropout)
    if stage.form == "residual":
        return first, max(depth - 1, 1 - first)
    return first, (depth + 1 if stage.project_out else depth) - first


def _saved_dtype(call: StageCall) -> torch.dtype:
    return torch.bfloat16 if call.precision == "bfloat16" else torch.float32


def _saved_floats(call: StageCall) -> dict[str, int]:
    """The sizes of those fields of `Saved` that lie end to end in one buffer."""
    stage, (batch, inputs, frames), width = call.stage, call.x.shape, call.width
    _, count = _saved_activations(stage, inputs, width)
    row = _padded(width) * _saved_dtype(call).itemsize // 4
    sizes = {"was_direct": _ROW_ALIGNMENT, "activations": count * batch * frames * row}
    if isinstance(stage, AttentionStage):
        sequences = len(stage.dropout) * batch
        sizes["attended"] = sequences * frames * _padded(stage.value_width)
        sizes["statistics"] = sequences * 2 * _padded(width)
        sizes["normalisers"] = sequences * frames * 2
    return sizes


def allocate_saved(call: StageCall) -> list[Tensor]:
    stage, x = call.stage, call.x
    # Pairs of bfloat16 are labelled as integers, or a saved-tensor hook that rounds floats would spoil them.
    dtype = torch.float32 if _saved_dtype(call) == torch.float32 else torch.int32
    saved = [x.new_empty(sum(_saved_floats(call).values()), dtype=dtype)]
    if isinstance(stage, Stage) and stage.form == "official":
        words = -(-call.width // _GATES_PER_WORD)
        saved.append(x.new_empty((stage.depth, x.shape[0] * x.shape[2], words), dtype=torch.int64))
    return saved


def _saved_fields(call: StageCall, saved: Sequence[Tensor]) -> Any:
    fields, start = structs.Saved(gates=saved[1].data_ptr() if len(saved) > 1 else 0), saved[0].data_ptr()
    fields.first, fields.count = _saved_activations(call.stage, call.x.shape[1], call.width)
    fields.dtype = structs.DTYPES[_saved_dtype(call)]
    for name, floats in _saved_floats(call).items():
        setattr(fields, name, start)
        start += 4 * floats
    return fields


@lru_cache(256, typed=True)
def _constant_fields(stage: AnyStage, inputs: int, width: int, classes: int) -> Any:
    rows: defaultdict[str, bytes] = defaultdict(bytes)
    for conv in parameter_table(stage, inputs, width, classes).convs:
        rows[conv.role] += bytes(structs.from_fields(structs.TableRow, conv))
    if isinstance(stage, AttentionStage):
        attention = structs.from_fields(structs.AttentionFields, stage, form=structs.WINDOW_FORMS[stage.form])
        own = {"form": structs.FORMS["attention"], "kernel_size": 3, "anchor": 1, "attention": attention}
    else:
        own = {"form": structs.FORMS[stage.form], "anchor": stage.anchor}
    return structs.from_fields(
        structs.StageCall,
        stage,
        **own,
        depth=len(stage.dropout),
        inputs=inputs,
        width=width,
        classes=classes,
        dilations=array("q", [min(one, structs.LONGEST_WINDOW) for one in stage.dilations]).tobytes(),
        dropout=array("d", stage.dropout).tobytes(),
        table=structs.ParameterTable(**rows),
    )


def _model_fields(stage: AnyStage, parameters: Sequence[Tensor]) -> Any:
    """All of a call that does not depend on its input."""
    if type(stage.dilations) is not tuple or type(stage.dropout) is not tuple:
        stage = stage._replace(dilations=tuple(stage.dilations), dropout=tuple(stage.dropout))
    width, inputs, _ = parameters[0].shape
    fields = structs.copy_of(_constant_fields(stage, inputs, width, parameters[-1].numel()))
    fields.parameters = array("Q", map(Tensor.data_ptr, parameters)).tobytes()
    fields.parameter_dtype = structs.DTYPES[parameters[0].dtype]
    return fields


def _kept_fields(call: StageCall, kept: Kept) -> Any:
    """Each instruction set and precision packs weights in its own way."""
    name = extension.kernel_set(call.precision)
    if name not in kept:
        fields = _model_fields(call.stage, call.parameters)
        fields.kept, owner = extension.new_kept()
        kept.setdefault(name, (fields, owner))
    return structs.copy_of(kept[name][0])


def _run(fields: Any, call: StageCall, ends: StageOutputs, saved: Sequence[Tensor] = ()) -> None:
    fields.batch, fields.x = batch_of(call.x, call.lengths, call.mask), strided(call.x)
    fields.logits, fields.features = strided(ends.logits), strided(ends.features)
    if call.context is not None:
        fields.attention.context = strided(call.context)
    if call.seed is not None:
        fields.seed = call.seed.item()
    if saved:
        fields.saved = _saved_fields(call, saved)
    if not extension.run("stage", fields, call.precision):
        fields.is_direct = True
        extension.run("stage", fields, call.precision)


def stage_forward(
    call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None = None
) -> None:
    extension.prefer_huge_pages(*outputs, *saved)
    fields = _model_fields(call.stage, call.parameters) if kept is None else _kept_fields(call, kept)
    _run(fields, call, outputs, saved)


def stage_backward(
    call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients
) -> None:
    extension.prefer_huge_pages(grads.x, grads.context, grads.parameters)
    fields = _model_fields(call.stage, call.parameters)
    fields.is_backward, fields.x_gradient = True, strided(grads.x)
    fields.flat_gradient, fields.wanted = address(grads.parameters), bytes(grads.wanted)
    if grads.context is not None:
        fields.attention.context_gradient = strided(grads.context)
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
        call = StageCall(
            self.stage, x, self._parameters, None, None, None, x.dtype, precision.of_products(x, None)
        )
        outputs = call.empty_outputs()
        self._fields.past = structs.Past(rows=self._history.data_ptr(), frames=self.frames)
        _run(self._fields, call, outputs)
        self.frames += x.shape[2]
        return outputs
