"""A trained model, from a run folder or an official checkpoint, that labels frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastdil import TemporalSegmentTransformer
from fastdil.workflow import runs
from fastdil.workflow.data.alignment import Sampling
from fastdil.workflow.data.features import FeatureFile
from fastdil.workflow.data.labels import Labels, read_mapping
from fastdil.workflow.data.loading import FeatureLoader
from fastdil.workflow.files import PathLike
from fastdil.workflow.models import recipe_for
from fastdil.workflow.models.official import read_official
from fastdil.workflow.models.refiner import build_refiner
from fastdil.workflow.reporting import InputError, log, with_progress
from fastdil.workflow.runs.checkpoints import Weights, load_weights, read_tensors


class Segmentation(NamedTuple):
    labels: Labels
    confidence: np.ndarray  # (T,) the probability of each frame's label


@dataclass
class Segmenter:
    run: runs.Run
    backbone: nn.Module
    refiner: TemporalSegmentTransformer | None = None

    def segment(
        self,
        files: Sequence[FeatureFile],
        sampling: Sampling,
        device: torch.device,
        label_counts: Sequence[int | None],
    ) -> Iterator[Segmentation]:
        """Each file's result, at the labels' frame rate, and cut at their end if their count is given."""
        for model in filter(None, (self.backbone, self.refiner)):
            model.to(device).eval()
        inputs = FeatureLoader(device, sampling.feature_step).batches([file] for file in files)
        for file, x, count in zip(with_progress(files, "predicting"), inputs, label_counts, strict=True):
            try:
                labels, confidence = self._label(x)
            except ValueError as error:
                file.check_finite(sampling.feature_step)
                raise InputError(f"{file.path}: {error}") from None
            frames = sampling.predicted_frames(file.frames, count)
            source = np.minimum(np.arange(frames) // sampling.label_step, labels.shape[1] - 1)
            yield Segmentation(labels[0].cpu().numpy()[source], confidence[0].cpu().numpy()[source])

    @torch.no_grad()
    def _label(self, x: Tensor) -> tuple[Tensor, Tensor]:
        recipe = recipe_for(self.run.settings)
        outputs = recipe.outputs(self.backbone, x)
        if not outputs.stages[-1].isfinite().all():
            raise ValueError("the model's output is non-finite; check the scale of the features")
        if self.refiner is not None:
            return self.refiner.vote(outputs.features, outputs.stages)
        labels, probabilities = recipe.label(outputs)
        return labels, probabilities.gather(1, labels[:, None])[:, 0]


def load_backbone(run: runs.Run, weights: Weights, path: Path) -> nn.Module:
    backbone = recipe_for(run.settings).build(run.feature_dim, len(run.classes)).eval()
    load_weights(backbone, weights, path)
    return backbone


def load_run(folder: PathLike) -> Segmenter:
    """The latest weights of a run, on the CPU and in evaluation mode."""
    folder = Path(folder)
    run, path = runs.read_run(folder), folder / runs.CHECKPOINT
    if not path.exists():
        raise InputError(f"{path}: no such file; if no epoch has finished yet, continue with --resume")
    state = read_tensors(path, "model", "history")
    if len(state["history"]) < (epochs := (run.refiner or run.settings).epochs):
        log.warning(f"{folder}: only {len(state['history'])} of {epochs} epochs have finished")
    if not run.refiner:
        return Segmenter(run, load_backbone(run, state["model"], path))
    refiner = build_refiner(run).eval()
    load_weights(refiner, state["model"], path)
    frozen = folder / runs.BACKBONE
    return Segmenter(run, load_backbone(run, read_tensors(frozen), frozen), refiner)


def load_official(path: Path, mapping: Path | None) -> Segmenter:
    """An official `.model` file, with the class names in `mapping`."""
    weights, settings, feature_dim, num_classes = read_official(path)
    if mapping is None:
        raise InputError(f"{path}: holds no class names; pass a data folder with a mapping.txt, or --mapping")
    classes = read_mapping(mapping)
    if len(classes) != num_classes:
        raise InputError(f"{path}: has {num_classes} classes, but {mapping} lists {len(classes)}")
    run = runs.Run(settings, feature_dim, classes)
    return Segmenter(run, load_backbone(run, weights, path))
