"""Runs fastdil's model through `fastdil.TrainStep` or `fastdil.freeze`, which replay graphs on a GPU."""

from functools import partial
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
from fastdil.replay import replayer

WARM_UP_PASSES = 3  # a longer video drops the graphs so far, and a length is captured at its second call


class PreparedRunner(TorchRunner):
    """`module` is a `Segmenter`."""

    prepared: Any

    def steps(self) -> list[Step]:
        return self._replayed([partial(self._step, batch) for batch in self.batches])

    def _bind(self, batch: Batch) -> Step:
        return self._replayed([partial(self._step, batch)])[0]

    def _replayed(self, steps: list[Step]) -> list[Step]:
        """Where there are graphs, runs the steps until each is a replay. Anything else would be mistimed."""
        if self.trial.device.type == replayer.DEVICE_TYPE:
            for _ in range(WARM_UP_PASSES + 1):
                before = self.prepared.replays
                for step in steps:
                    step()
            if self.prepared.replays - before != len(steps):
                raise RuntimeError("it did not replay a graph in every step")
        return steps

    def memory(self) -> tuple[int | None, int | None]:
        if self.trial.device.type == replayer.DEVICE_TYPE:  # graphs hold theirs: see the probe graph-memory
            return None, None
        self._clear_gradients()
        return allocated_by(partial(self._step, self.batches[0]), self.trial.device).peak, None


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
