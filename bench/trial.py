"""A case made concrete: the seeded weights and inputs that all its contestants share."""

import copy

import torch
from torch import nn

from bench.case import Batch, Case, Settings


class Trial:
    def __init__(self, case: Case, settings: Settings) -> None:
        self.case, self.settings = case, settings
        self.device = torch.device(settings.device)
        self.training = case.mode == "training"
        self.dtype: torch.dtype = getattr(torch, case.dtype or settings.dtype)
        self.threads = case.threads or settings.threads
        self.fixed_length = len(case.frames) == 1
        torch.set_num_threads(self.threads)
        torch.manual_seed(0)
        self._plain = case.plain().train(self.training)
        self.batches = [self._batch(frames) for frames in case.frames]
        self.checked = self._batch(case.checked_frames) if case.checked_frames else self.batches[0]

    def _batch(self, frames: int) -> Batch:
        return tuple(
            x.detach().to(self.device).requires_grad_(x.requires_grad) for x in self.case.inputs(frames)
        )

    def plain(self) -> nn.Module:
        """A new copy, on the CPU."""
        return copy.deepcopy(self._plain)


def changing_axes(*batches: Batch) -> list[list[int]]:
    """For each input, the axes whose size differs from step to step."""
    return [
        [axis for axis in range(same[0].dim()) if len({x.shape[axis] for x in same}) > 1]
        for same in zip(*batches, strict=True)
    ]
