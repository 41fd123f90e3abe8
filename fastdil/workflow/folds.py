"""Backbones that never saw some of the training videos, and so err on them as they would on new ones."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.workflow import runs
from fastdil.workflow.data.loading import FeatureLoader
from fastdil.workflow.data.scaling import weights_of
from fastdil.workflow.data.videos import Video
from fastdil.workflow.fitting.holdout import fold_videos
from fastdil.workflow.fitting.plans import Plan
from fastdil.workflow.fitting.team import Team, using_threads
from fastdil.workflow.models import recipe_for
from fastdil.workflow.models.recipe import Recipe
from fastdil.workflow.runs.checkpoints import read_tensors, write_tensors
from fastdil.workflow.segmenter import load_backbone, runnable
from fastdil.workflow.training import backbone_trainer

SNAPSHOTS = 10  # of each fold's backbone, evenly spaced over its epochs
MOST_FITTED_VIDEOS = 8  # for a linear map, which has few weights
_RIDGE = 1e-6  # of the mean square of a map's inputs; it settles the weights of channels that repeat others


class LinearMap(NamedTuple):
    """The parameters of a 1x1 convolution."""

    weight: Tensor
    bias: Tensor


class FoldBackbone(NamedTuple):
    """A fold's backbone at one epoch. Its features have a basis of their own, which `to_final` translates."""

    recipe: Recipe
    model: Any
    to_final: LinearMap

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """One video's (K,T) logits, and its (C,T) features as the final backbone might have them."""
        outputs = self.recipe.outputs(self.model, x)
        return outputs.stages[-1, 0], F.conv1d(outputs.features, *self.to_final)[0]


class Fold(NamedTuple):
    run: runs.Run
    videos: list[Video]  # that it trains on
    scratch: Path  # a folder for its checkpoint, which goes once it has finished

    def paths(self) -> dict[int, Path]:
        """The file for each epoch at which its backbone is kept."""
        epochs = sorted(
            {-(-self.run.settings.epochs * step // SNAPSHOTS) for step in range(1, SNAPSHOTS + 1)}
        )
        return {epoch: self.scratch.with_name(f"{self.scratch.name}_epoch_{epoch}.model") for epoch in epochs}


def fit_linear(pairs: Iterable[tuple[Tensor, Tensor]]) -> LinearMap:
    """The least-squares map from each pair's first (C,T) tensor to its second."""
    gram: Any = 0
    cross: Any = 0
    for inputs, outputs in pairs:
        inputs = F.pad(inputs, (0, 0, 0, 1), value=1).cpu().double()  # not every device has float64
        gram, cross = gram + inputs @ inputs.T, cross + inputs @ outputs.cpu().double().T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    solution = torch.linalg.solve(gram, cross).float().T.to(outputs.device)
    return LinearMap(solution[:, :-1, None].contiguous(), solution[:, -1].contiguous())


def some_of(videos: Sequence[Video]) -> Sequence[Video]:
    """A few that are spread over all."""
    return videos[:: -(-len(videos) // MOST_FITTED_VIDEOS)]


def held_out_snapshots(
    plan: Plan, backbone: Any, loader: FeatureLoader, team: Team
) -> list[list[FoldBackbone]]:
    """For each training video, young and old backbones that never saw it. `backbone` is the final one."""
    videos, settings = plan.videos.train, plan.run.refiner
    assert settings is not None
    parts = fold_videos(plan.run.train_videos, plan.run.groups, settings.folds)
    folds = [
        Fold(
            _fold_run(plan, number),
            [video for video in videos if video.name not in held_out],
            plan.folder / runs.FOLDS / f"fold_{number}",
        )
        for number, held_out in enumerate(parts, 1)
    ]
    missing = team.gather(
        [[epoch for epoch, path in fold.paths().items() if not path.exists()] for fold in folds]
    )[0]
    team.share(
        {
            f"fold {number}/{len(folds)}": partial(_train_fold, fold, epochs, plan.resumed)
            for number, (fold, epochs) in enumerate(zip(folds, missing, strict=True), 1)
            if epochs
        }
    )
    snapshots: dict[str, list[FoldBackbone]] = {}
    for fold, held_out in zip(folds, parts, strict=True):
        if team.leads and fold.scratch.exists():
            shutil.rmtree(fold.scratch)
        snapshots |= dict.fromkeys(held_out, _load_fold(plan.run, backbone, fold, loader))
    return [snapshots[video.name] for video in videos]


def _fold_run(plan: Plan, number: int) -> runs.Run:
    """A fold trains as the backbone did, but without --boundaries, whose branch the refiner does not read."""
    refiner, settings = plan.run.refiner, plan.run.settings.without_boundaries()
    assert refiner is not None
    epochs = refiner.fold_epochs or plan.backbone_epochs
    settings = replace(settings, seed=refiner.seed + number, epochs=epochs, precision=refiner.precision)
    return replace(plan.run, settings=settings)


def _train_fold(fold: Fold, epochs: Sequence[int], resume: bool, team: Team) -> None:
    loader = FeatureLoader(team.device, fold.run.sampling.feature_step, reuse=True)
    with using_threads(fold.run.fold_threads):
        trainer = backbone_trainer(fold.run, fold.videos, loader, fold.scratch, team, resume)
        for epoch in epochs:
            trainer.train_until(epoch)
            with team.together():
                if team.leads:
                    write_tensors(fold.paths()[epoch], weights_of(trainer.snapshot()))


@torch.no_grad()
def _load_fold(final: runs.Run, backbone: Any, fold: Fold, loader: FeatureLoader) -> list[FoldBackbone]:
    """Each map is fitted on videos that both backbones have seen, so the held-out ones stay unknown."""
    run, paths, seen = fold.run, fold.paths().values(), some_of(fold.videos)

    def features(recipe: Recipe, model: Any) -> Iterable[Tensor]:
        return (
            recipe.outputs(model, x).features[0] for x in loader.batches([video.features] for video in seen)
        )

    recipe, wanted = recipe_for(run.settings), list(features(recipe_for(final.settings), backbone))
    backbones = [load_backbone(run, read_tensors(path), path).to(loader.device) for path in paths]
    # On CUDA the graphs of each would keep a buffer as large as the longest video.
    models = [runnable(run, one, graphs=False) for one in backbones]
    return [
        FoldBackbone(recipe, model, fit_linear(zip(features(recipe, model), wanted, strict=True)))
        for model in models
    ]
