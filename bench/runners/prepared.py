"""Runs fastdil's model through `fastdil.TrainStep` or `fastdil.freeze`, which replay graphs on a GPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import fastdil
from bench.accuracy import Values
from bench.case import Batch
from bench.memory import allocated_by
from bench.runners import Step
from bench.runners.eager import TorchRunner
from bench.trial import Trial
from bench.workload import tensors_in

CALLS_UNTIL_REPLAY = 3


class PreparedRunner(TorchRunner):
    """`module` is a `Segmenter`."""

    prepared: Any

    @contextmanager
    def configured(self) -> Iterator[None]:
        with super().configured(), warnings.catch_warnings():
            warnings.filterwarnings("error", "fastdil.* runs without CUDA graphs")
            yield

    def _bind(self, batch: Batch) -> Step:
        step = super()._bind(batch)
        if self.trial.device.type == "cuda":
            for _ in range(CALLS_UNTIL_REPLAY):
                step()
        return step

    def memory(self) -> tuple[int | None, int | None]:
        if self.trial.device.type == "cuda":  # graphs hold theirs between steps: see the case graph-memory
            return None, None
        self._clear_gradients()
        return allocated_by(self._bind(self.batches[0]), self.trial.device).peak, None


class FrozenRunner(PreparedRunner):
    def __init__(self, trial: Trial, module: Any) -> None:
        super().__init__(trial, module)
        self.prepared = fastdil.freeze(module.model)

        def call(*batch: Tensor) -> Any:
            x, _, padding = module.arguments(*batch)
            return self.prepared(x, **padding)

        self.call = call


class TrainStepRunner(PreparedRunner):
    def __init__(self, trial: Trial, module: Any) -> None:
        super().__init__(trial, module)
        # Without momentum, Adam's state shows the gradient that its last step was really given.
        self.adam = torch.optim.Adam(self.parameters, lr=0.0, betas=(0.0, 0.999), fused=True)
        self.prepared = fastdil.TrainStep(module.model, module.loss, self.adam)
        self.arguments = module.arguments

    def values(self) -> Values:
        outputs, states = super().values().outputs, self.adam.state
        gradients = [states[p]["exp_avg"] if states.get(p) else torch.zeros_like(p) for p in self.parameters]
        return Values(outputs, [torch.cat([gradient.flatten() for gradient in gradients])])

    def _step(self, batch: Batch) -> Batch:
        x, target, padding = self.arguments(*batch)
        with self._autocast():
            return tuple(tensors_in(self.prepared(x, target, **padding)))
