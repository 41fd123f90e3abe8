"""The stages of a frozen model. Their parameters never change, so a back end packs them only once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdil import backends, checks, functional, operators, precision, trial
from fastdil.checks import Lengths
from fastdil.spec import AnyStage, Kept, StageCall, StageOutputs


class FrozenStage:
    """`functional.stage` without dropout. It takes over `parameters`, which nobody may edit afterwards."""

    def __init__(self, spec: AnyStage, parameters: Sequence[Tensor]) -> None:
        checks.check_stage(spec)
        self.spec = spec._replace(dropout=(0.0,) * len(spec.dropout))
        self.parameters = [parameter.detach().contiguous() for parameter in parameters]
        self.has_one_dtype = len({parameter.dtype for parameter in parameters}) == 1
        self._checked: tuple[Any, ...] = ()  # the kind of input that last passed the checks
        self.kept: defaultdict[str, Kept] = defaultdict(dict)

    def __call__(
        self, x: Tensor, mask: Tensor | None, lengths: Lengths | None, context: Tensor | None = None
    ) -> StageOutputs:
        checks.check_sequences("x", x, "B,D,T")
        mask, lengths = checks.checked_padding(x, mask, lengths)
        low = functional.autocast_dtype(x)
        backend = self.backend_for(x, low, mask, lengths, context)
        if backend is not None:
            dense = functional.dense_float32(mask)
            dtype, products = precision.of_outputs(self.spec, x, low), precision.of_products(x, low)
            call = StageCall(self.spec, x, self.parameters, dense, lengths, None, dtype, products, context)
            if trial.passes(backend, call):
                outputs = call.empty_outputs()
                backends.load(backend).stage_forward(call, outputs, (), self.kept[backend])
                return precision.promoted(outputs, low, mask)
        return functional.stage(x, self.spec, self.parameters, mask, lengths=lengths, context=context)

    def backend_for(
        self,
        x: Tensor,
        low: torch.dtype | None,
        mask: Tensor | None,
        lengths: Tensor | None,
        context: Tensor | None = None,
    ) -> str | None:
        """Checks a call, whose autocast dtype is `low`. None if it cannot go straight to the kernels."""
        backend = backends.select(x, mask)
        needs_gradient = x.requires_grad or (context is not None and context.requires_grad)
        if (
            backend == "reference"
            or (needs_gradient and torch.is_grad_enabled())
            or not self.has_one_dtype
            or not operators.are_plain((x, mask, lengths, context))
        ):
            return None
        if (kind := (x.shape[1], x.dtype, x.device, low)) != self._checked:
            checks.check_parameters(self.spec, x, self.parameters, low is not None)
            self._checked = kind
        if context is not None:
            checks.check_beside("context", context, x, len(self.parameters[0]), low is not None)
        return backend


class FrozenChain:
    """Stages in a row, each on the logits of the one before. They share one check and one result tensor.

    This only saves time in Python, which matters on videos of a few hundred frames.
    """

    def __init__(self, stages: Sequence[FrozenStage]) -> None:
        self.stages = stages
        self._classes, self._width = len(stages[0].parameters[-1]), len(stages[-1].parameters[0])

    @classmethod
    def of(cls, stages: Sequence[object]) -> "FrozenChain | None":
        """None unless all are frozen, have the same classes, and fit the logits of the stage before."""
        frozen = [
            stage
            for stage in stages
            if isinstance(stage, FrozenStage) and stage.spec.project_in and stage.spec.project_out
        ]
        if len(frozen) < len(stages) or len({stage.parameters[-1].shape for stage in frozen}) > 1:
            return None
        logits = frozen[0].parameters[-1][None, :, None]  # stands for their channels, dtype and device
        try:
            for stage in frozen[1:]:
                checks.check_parameters(stage.spec, logits, stage.parameters, autocast=False)
        except (TypeError, ValueError):
            return None
        return cls(frozen)

    def __call__(self, x: Tensor, mask: Tensor | None, lengths: Tensor | None) -> StageOutputs | None:
        """Logits (S,B,K,T) and the last features, or None where each stage must be called by itself."""
        low, last = functional.autocast_dtype(x), self.stages[-1]
        backend = self.stages[0].backend_for(x, low, mask, lengths)
        if backend is None:
            return None
        (batch, _, frames), dtype = x.shape, low or x.dtype
        logits = x.new_empty(len(self.stages), batch, self._classes, frames, dtype=dtype)
        features = logits.new_empty(batch, self._width, frames) if last.spec.return_features else None
        forward, mask = backends.load(backend).stage_forward, functional.dense_float32(mask)
        products = precision.of_products(x, low)
        for stage, result in zip(self.stages, logits.unbind(), strict=True):
            call = StageCall(stage.spec, x, stage.parameters, mask, lengths, None, dtype, products)
            if not trial.passes(backend, call):
                return None
            forward(call, StageOutputs(result, features if stage is last else None), (), stage.kept[backend])
            x = result
        return precision.promoted(StageOutputs(logits, features), low, mask)
