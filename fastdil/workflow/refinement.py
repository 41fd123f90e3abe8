"""Trains the Temporal Segment Transformer on top of a finished run."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdil.intervals import Runs, runs_of
from fastdil.refiner.matching import match, segment_loss
from fastdil.refiner.segments import pack
from fastdil.workflow import runs
from fastdil.workflow.data.loading import FeatureLoader
from fastdil.workflow.data.videos import Video
from fastdil.workflow.files import PathLike
from fastdil.workflow.metrics import Scores
from fastdil.workflow.models.refiner import build_refiner
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.checkpoints import read_tensors, write_tensors
from fastdil.workflow.runs.fitting import Task, Trainer, check_not_past, reseed
from fastdil.workflow.runs.jobs import Command, Job, Request, make_job, score_run, start_run, videos_of_run
from fastdil.workflow.runs.processes import Team
from fastdil.workflow.runs.refiner_settings import RefinerSettings
from fastdil.workflow.segmenter import Segmenter, load_backbone
from fastdil.workflow.training import backbone_trainer

SNAPSHOTS = 10  # of each fold's backbone, evenly spaced over its epochs


def refine(run: PathLike, data: PathLike, out: PathLike, **options: Any) -> Scores:
    """Trains a refiner over the backbone in `run`, and returns the last epoch's scores on the test videos.

    `out` becomes a run that holds both models. `options` are those of `fastdil refine`: `split`, `resume`,
    `background`, `device` and the fields of `RefinerSettings`.
    """
    return refining(run).one_split(data, out, **options)


def refine_all_splits(run: PathLike, data: PathLike, out: PathLike, **options: Any) -> dict[str, Scores]:
    """Refines every split of a cross-validation. Returns their scores, and last the "mean"."""
    return refining(run).all_splits(data, out, **options)


def refining(run: PathLike) -> Command:
    return Command(partial(_prepare, Path(run)), _refine)


def _prepare(source: Path, request: Request) -> Job:
    data, out, options, split = request.data, request.out, request.options, request.split
    source = runs.find_run(source, split)
    base = runs.read_run(source)
    if base.refiner:
        raise InputError(f"{source}: is already refined; pass the run of its backbone")
    state = read_tensors(source / runs.CHECKPOINT, "model", "history")
    if len(state["history"]) < base.settings.epochs:
        raise InputError(f"{source}: has not finished; continue it with `fastdil train --resume`")
    if len(base.train_videos) < 2:
        raise InputError(f"{source}: has one training video, and the refiner needs some to hold out")
    if earlier := runs.earlier_run(out, request.resume):
        base = replace(base, background=earlier.background)
        if not earlier.refiner or replace(earlier, refiner=None) != base or not _holds(out, state["model"]):
            raise InputError(f"{out}: is not a refined run of {source}; choose another --out")
        settings = runs.continued(out, earlier.refiner, options)
        check_not_past(out, settings.epochs)
    else:
        settings = RefinerSettings(**{"seed": base.settings.seed, **options})
    videos = videos_of_run(data, source, base, split)
    backbone = load_backbone(base, state["model"], source / runs.CHECKPOINT)
    job = make_job(request, replace(base, refiner=settings), videos, resumed=earlier is not None)
    return job._replace(backbone=backbone)


def _holds(folder: Path, weights: dict[str, Tensor]) -> bool:
    """Whether a refined run has no backbone yet, or this one."""
    path = folder / runs.BACKBONE
    stored = read_tensors(path, *weights) if path.exists() else weights
    return all(torch.equal(stored[name], weight) for name, weight in weights.items())


def _refine(job: Job, team: Team) -> Scores:
    settings, backbone = job.run.refiner, job.backbone
    assert settings is not None
    assert backbone is not None
    start_run(job, team)
    if team.leads:
        write_tensors(job.folder / runs.BACKBONE, backbone.state_dict())
    loader = FeatureLoader(team.device, job.run.sampling.feature_step, reuse=True)
    drafts = held_out_drafts(job, settings, loader, team)
    task = RefinerTask(job.videos.train, loader, backbone.to(team.device).train(), drafts)
    reseed(settings.seed)
    refiner = build_refiner(job.run)
    Trainer(refiner, task, settings, job.folder, team, job.resumed).train_until(settings.epochs)
    return score_run(job, Segmenter(job.run, backbone, refiner), team)


def held_out_drafts(
    job: Job, settings: RefinerSettings, loader: FeatureLoader, team: Team
) -> list[list[Runs]]:
    """For each training video, its segments according to backbones that never saw it, young and old.

    Folds are consecutive videos, because neighbours in a bundle tend to share a subject.
    """
    videos, total = job.videos.train, job.run.settings.epochs
    folds = np.array_split(np.arange(len(videos)), min(settings.folds, len(videos)))
    stops = sorted({-(-total * step // SNAPSHOTS) for step in range(1, SNAPSHOTS + 1)})
    drafts: list[list[Runs]] = [[] for _ in videos]
    for number, held_out in enumerate(folds, 1):
        scratch = job.folder / runs.FOLDS / f"fold_{number}"
        paths = {epoch: scratch.with_name(f"{scratch.name}_epoch_{epoch}.pt") for epoch in stops}
        missing = team.gather([epoch for epoch, path in paths.items() if not path.exists()])[0]
        if missing:
            run = replace(job.run, settings=replace(job.run.settings, seed=settings.seed + number))
            rest = [*videos[: held_out[0]], *videos[held_out[-1] + 1 :]]
            trainer = backbone_trainer(run, rest, loader, scratch, team, job.resumed)
        for epoch in missing:
            trainer.train_until(epoch, f"fold {number}/{len(folds)}, epoch")
            with team.together():
                if team.leads:
                    _write_drafts(paths[epoch], trainer.model, [videos[i] for i in held_out], loader)
        for path in paths.values():
            stored = read_tensors(path, *(videos[index].name for index in held_out))
            for index in held_out:
                drafts[index].append(Runs(*stored[videos[index].name].numpy()))
        if team.leads and scratch.exists():
            shutil.rmtree(scratch)
    return drafts


@torch.no_grad()
def _write_drafts(path: Path, model: nn.Module, videos: Sequence[Video], loader: FeatureLoader) -> None:
    """Keeps only the runs of the logits' argmax: this model's features have a basis of their own."""
    drafts = {}
    for video, x in zip(videos, loader.batches([video.features] for video in videos), strict=True):
        logits = model(x)[-1, 0]
        if not logits.isfinite().all():
            video.features.check_finite(loader.step)
        drafts[video.name] = torch.from_numpy(np.stack(_draft(logits)))
    write_tensors(path, drafts)


class RefinerTask(Task):
    """Each epoch pairs every video's final features with one draft of its segments.

    The frozen backbone fits its training videos so well that the refiner would learn to trust its
    features blindly. So it runs with dropout, and half of the drafts are its own noisy prediction.
    """

    def __init__(
        self,
        videos: Sequence[Video],
        loader: FeatureLoader,
        backbone: nn.Module,
        drafts: Sequence[list[Runs]],
    ) -> None:
        # A sample is a video with a draft, where None stands for the backbone's own.
        self.drafts = [draft for held_out in drafts for draft in [*held_out, *[None] * len(held_out)]]
        self.backbone, self.choices = backbone, len(self.drafts) // len(videos)
        super().__init__([video for video in videos for _ in range(self.choices)], loader)

    def epoch_samples(self, random: np.random.Generator) -> list[int]:
        videos = random.permutation(len(self.drafts) // self.choices)
        return (videos * self.choices + random.integers(self.choices, size=len(videos))).tolist()

    def step(self, model: nn.Module, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, int]:
        truth = [self.videos[sample].labels for sample in samples]
        lengths = [len(labels) for labels in truth] if len(samples) > 1 else None
        with torch.no_grad():
            stages, features = self.backbone(x, lengths=lengths, return_features=True)
        drafts = [
            self.drafts[sample] or _draft(logits[:, : len(labels)])
            for sample, logits, labels in zip(samples, stages[-1], truth, strict=True)
        ]
        segments = pack(drafts, x.shape[2], x.device)
        targets = match(segments, [runs_of(labels) for labels in truth])
        _, logits, offsets = model(features, segments)
        correct = (logits.detach().argmax(1) == targets.classes).sum()
        return segment_loss(logits, offsets, targets), correct, len(segments)


def _draft(logits: Tensor) -> Runs:
    """The segments of (K,T) logits."""
    return runs_of(logits.max(0).indices.cpu().numpy())
