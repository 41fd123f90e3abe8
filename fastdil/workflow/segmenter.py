"""A trained model, from a run folder or an official checkpoint, that labels frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fastdil.workflow import runs
from fastdil.workflow.alignment import Sampling
from fastdil.workflow.checkpoints import build_backbone, load_weights, read_tensors
from fastdil.workflow.features import FeatureFile
from fastdil.workflow.files import PathLike
from fastdil.workflow.labels import Labels
from fastdil.workflow.loading import FeatureLoader, prefetched
from fastdil.workflow.reporting import InputError, log, with_progress


class Segmentation(NamedTuple):
    labels: Labels
    confidence: np.ndarray  # (T,) the probability of each frame's label


@dataclass
class Segmenter:
    run: runs.Run
    backbone: nn.Module

    def segment(
        self, files: Sequence[FeatureFile], sampling: Sampling, device: torch.device
    ) -> Iterator[Segmentation]:
        """Each file's result, with every prediction repeated to the labels' frame rate."""
        self.backbone.to(device).eval()
        inputs = prefetched(FeatureLoader(device, sampling.feature_step), files, device)
        for file, x in zip(with_progress(files, "predicting"), inputs, strict=True):
            with torch.inference_mode():
                logits = self.backbone(x[None])[-1]
                if not logits.isfinite().all():
                    file.check_finite(sampling.feature_step)
                    raise InputError(
                        f"{file.path}: the model's output is non-finite; check the features' scale"
                    )
                confidence, labels = logits[0].softmax(0).max(0)
            frames = -(-file.frames * sampling.label_step // sampling.feature_step)
            source = np.arange(frames) // sampling.label_step
            yield Segmentation(labels.cpu().numpy()[source], confidence.cpu().numpy()[source])


def load_run(folder: PathLike) -> Segmenter:
    """The latest weights of a run, on the CPU and in evaluation mode."""
    folder = Path(folder)
    run, path = runs.read_run(folder), folder / runs.CHECKPOINT
    if not path.exists():
        raise InputError(f"{path}: no such file; if no epoch has finished yet, continue with --resume")
    state = read_tensors(path, "model", "history")
    if len(state["history"]) < (epochs := (run.refiner or run.settings).epochs):
        log.warning(f"{folder}: only {len(state['history'])} of {epochs} epochs have finished")
    backbone = build_backbone(run.settings, run.feature_dim, len(run.classes)).eval()
    load_weights(backbone, state["model"], path)
    return Segmenter(run, backbone)
