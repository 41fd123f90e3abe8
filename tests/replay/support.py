"""The plain loop that TrainStep must equal, and small things to train."""

import copy
from functools import partial

import torch

import fastdil

FEATURES, CLASSES = 6, 4
# At the default eps, Adam makes whole steps of the rounding noise in a gradient that should be zero.
Adam, AdamW = (partial(kind, eps=1e-4) for kind in (torch.optim.Adam, torch.optim.AdamW))


def small_model(**options):
    return fastdil.MS_TCN2(2, 2, 1, 8, FEATURES, CLASSES, **options)


def video(frames, batch=1, device="cpu"):
    generator = torch.Generator().manual_seed(frames)
    features = torch.randn(batch, FEATURES, frames, generator=generator)
    return features.to(device), torch.randint(CLASSES, (batch, frames), generator=generator).to(device)


class PlainStep:
    def __init__(self, model, criterion, optimizer, *, max_grad_norm=None, graphs=None):
        self.model, self.criterion, self.optimizer = model, criterion, optimizer
        self.max_grad_norm = max_grad_norm

    def __call__(self, features, target, mask=None, **padding):
        masks = [] if mask is None else [mask]
        self.optimizer.zero_grad()
        output = self.model(features, *masks, **padding)
        extra = [features] if hasattr(self.criterion, "takes_features") else []
        loss = self.criterion(output, target, *masks, *extra, **padding)
        with torch.autocast(features.device.type, enabled=False):
            loss.backward()
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.optimizer.step()
        return loss.detach(), output


def twins(model, criterion=None, optimizer=Adam, **options):
    """A TrainStep and a plain step, each on its own copy of the model."""
    criterion, steps = criterion or fastdil.SegmentationLoss(), []
    for kind in (fastdil.TrainStep, PlainStep):
        own = copy.deepcopy(model)
        steps.append(kind(own, copy.deepcopy(criterion), optimizer(own.parameters(), 1e-3), **options))
    return steps
