"""A stage for inference whose parameters never change, so that a back end prepares them once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdil import backends, checks, functional, operators
from fastdil.spec import AnyStage, Kept, StageCall, StageOutputs


class PreparedStage:
    """`functional.stage` without dropout. It takes over `parameters`, which nobody may edit afterwards."""

    def __init__(self, spec: AnyStage, parameters: Sequence[Tensor]) -> None:
        checks.check_stage(spec)
        self.spec = spec._replace(dropout=(0.0,) * len(spec.dropout))
        self.parameters = [parameter.detach().contiguous() for parameter in parameters]
        self._checked: tuple[Any, ...] = ()  # the last kind of input that passed every check
        self._kept: defaultdict[str, Kept] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedStage, (self.spec, self.parameters)

    def __call__(
        self, x: Tensor, mask: Tensor | None, lengths: Tensor | None, context: Tensor | None = None
    ) -> StageOutputs:
        """`x` has passed `check_sequences`, and `mask` and `lengths` come from `checked_padding`."""
        spec, parameters, backend = self.spec, self.parameters, backends.select(x, mask)
        needs_gradient = x.requires_grad or (context is not None and context.requires_grad)
        if (
            backend == "reference"
            or (needs_gradient and torch.is_grad_enabled())
            or functional.autocast_dtype(x) is not None
            or not operators.are_plain((x, mask, lengths, context))
        ):
            return functional.stage(x, spec, parameters, mask, lengths=lengths, context=context)
        if (kind := (x.shape[1], x.dtype, x.device)) != self._checked:
            checks.check_parameters(spec, x, parameters, autocast=False)
            self._checked = kind
        if context is not None:
            checks.check_beside("context", context, x, len(parameters[0]), autocast=False)
        call = StageCall(spec, x, parameters, functional.dense_float32(mask), lengths, None, x.dtype, context)
        outputs = operators.named_outputs(spec, operators.allocate_outputs(call))
        backends.load(backend).stage_forward(call, outputs, (), self._kept[backend])
        return outputs
