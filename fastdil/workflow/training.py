"""Trains a backbone on a split of a data folder, and scores its last epoch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdil.workflow import runs
from fastdil.workflow.data.alignment import official_sample_rate
from fastdil.workflow.data.loading import FeatureLoader, pad_batch
from fastdil.workflow.data.videos import Split, Video, load_split
from fastdil.workflow.files import PathLike
from fastdil.workflow.metrics import Scores
from fastdil.workflow.models import recipe_for
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.fitting import Task, Trainer, check_not_past, reseed
from fastdil.workflow.runs.jobs import Command, Job, Request, make_job, score_run, start_run, videos_of_run
from fastdil.workflow.runs.processes import Team
from fastdil.workflow.runs.settings import Settings
from fastdil.workflow.segmenter import Segmenter

PADDING_LABEL = -100


def train(data: PathLike, out: PathLike, **options: Any) -> Scores:
    """Trains into the run folder `out`, and returns the last epoch's scores on the test videos.

    `options` are those of `fastdil train`: `split`, `resume`, `background`, `device` and the fields of
    `Settings`. The split is 1, or that of the run being resumed.
    """
    return TRAIN.one_split(data, out, **options)


def cross_validate(data: PathLike, out: PathLike, **options: Any) -> dict[str, Scores]:
    """Trains every split into `out/split_<n>`. Returns their scores, and last the "mean"."""
    return TRAIN.all_splits(data, out, **options)


def _prepare(request: Request) -> Job:
    data, out, options, split = request.data, request.out, request.options, request.split
    if earlier := runs.earlier_run(out, request.resume):
        if earlier.refiner:
            raise InputError(f"{out}: is a refined run; continue it with `fastdil refine --resume`")
        run = replace(earlier, settings=runs.continued(out, earlier.settings, options))
        check_not_past(out, run.settings.epochs)
        if not (out / runs.CHECKPOINT).exists():  # nothing has been learnt, so a file may have been repaired
            run = replace(run, fingerprints=[])
        videos = videos_of_run(data, out, run, split)
        return make_job(request, _with_files(run, videos), videos, resumed=True)
    if "sample_rate" not in options and official_sample_rate(data.path) == 2:
        options = {**options, "sample_rate": 2}
        log.warning("using --sample-rate 2, as the official code does for 50salads")
    settings, split = Settings.for_model(**options), 1 if split is None else split
    videos = load_split(data, split, settings.sample_rate)
    names = [video.name for video in videos.train]
    run = runs.Run(settings, videos.feature_dim, data.classes, split, names, videos.already_sampled)
    return make_job(request, _with_files(run, videos), videos, resumed=False)


def _with_files(run: runs.Run, videos: Split) -> runs.Run:
    fingerprints = [video.fingerprint() for video in videos.train]
    return replace(run, transposed=videos.transposed, fingerprints=fingerprints)


class BackboneTask(Task):
    def __init__(self, videos: Sequence[Video], loader: FeatureLoader, run: runs.Run) -> None:
        super().__init__(videos, loader)
        self.targets = [torch.from_numpy(video.labels).to(loader.device, torch.int64) for video in videos]
        self.recipe = recipe_for(run.settings)
        self.loss = self.recipe.criterion(videos, len(run.classes)).to(loader.device)

    def step(self, model: nn.Module, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, int]:
        target = pad_batch([self.targets[sample] for sample in samples], PADDING_LABEL)
        counts = [len(self.videos[sample].labels) for sample in samples]
        lengths = counts if len(counts) > 1 else None  # one video has no padding
        logits = model(x, lengths=lengths)
        correct = (self.recipe.last_logits(logits).detach().max(1).indices == target).sum()
        return self.loss(logits, target, lengths=lengths), correct, sum(counts)


def backbone_trainer(
    run: runs.Run, videos: Sequence[Video], loader: FeatureLoader, folder: Path, team: Team, resume: bool
) -> Trainer:
    reseed(run.settings.seed)
    model = recipe_for(run.settings).build(run.feature_dim, len(run.classes))
    return Trainer(model, BackboneTask(videos, loader, run), run.settings, folder, team, resume)


def _train(job: Job, team: Team) -> Scores:
    loader = FeatureLoader(team.device, job.run.sampling.feature_step, reuse=True)
    trainer = backbone_trainer(job.run, job.videos.train, loader, job.folder, team, job.resumed)
    start_run(job, team)
    trainer.train_until(job.run.settings.epochs)
    return score_run(job, Segmenter(job.run, trainer.model), team)


TRAIN = Command(_prepare, _train)
