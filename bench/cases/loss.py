"""Cross-entropy plus the truncated MSE over four stages, forward and backward."""

from collections.abc import Iterator
from typing import Any

import torch

import fastdil
from bench import plain
from bench.case import EAGER, LENGTHS, TYPICAL, Batch, Case, Settings
from bench.workload import segment_labels

STAGES = 4


def loss_case(classes: int, frames: tuple[int, ...], **fields: Any) -> Case:
    def inputs(length: int) -> Batch:
        logits = 2 * torch.randn(STAGES, 1, classes, length)  # wide enough for some steps to be clamped
        return logits.requires_grad_(), segment_labels(1, length, classes)

    fused = {"fastdil": lambda _: fastdil.SegmentationLoss()}
    return Case(f"loss-{classes}", "training", frames, inputs, plain.SegmentationLoss, fused, **fields)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    if suite == "default":
        yield from (loss_case(19, frames) for frames in LENGTHS)
    elif suite == "grid":
        yield from (loss_case(classes, TYPICAL) for classes in (11, 48, 202))
        yield loss_case(19, (2,), peers=EAGER)
    else:
        yield loss_case(19, TYPICAL, peers=EAGER)
