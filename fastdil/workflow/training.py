"""Trains a backbone on a split of a data folder, and scores its last epoch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdil import SegmentationLoss
from fastdil.workflow import runs
from fastdil.workflow.data.alignment import official_sample_rate
from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.data.loading import FeatureLoader, pad_batch
from fastdil.workflow.data.videos import Split, Video, load_split
from fastdil.workflow.files import PathLike
from fastdil.workflow.metrics import Scores
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.checkpoints import build_backbone
from fastdil.workflow.runs.fitting import Task, Trainer, check_not_past, reseed
from fastdil.workflow.runs.jobs import Job, make_job, run_all_splits, score_run, start_run, videos_of_run
from fastdil.workflow.runs.processes import Team, joined_team
from fastdil.workflow.runs.settings import Settings
from fastdil.workflow.segmenter import Segmenter

PADDING_LABEL = -100


def train(
    data: PathLike,
    out: PathLike,
    *,
    split: int | None = None,
    resume: bool = False,
    background: Sequence[str] | None = None,
    device: str = "auto",
    **options: Any,
) -> Scores:
    """Trains into the run folder `out`, and returns the last epoch's scores on the test videos.

    `options` are fields of `Settings`. The split is 1, or that of the run being resumed.
    """
    with joined_team(device) as team:
        with team.together():
            job = _prepare(DataFolder(data), resume, background, options, Path(out), split)
        return _train(job, team)


def cross_validate(
    data: PathLike,
    out: PathLike,
    *,
    resume: bool = False,
    background: Sequence[str] | None = None,
    device: str = "auto",
    **options: Any,
) -> dict[str, Scores]:
    """Trains every split into `out/split_<n>`. Returns their scores, and last the "mean"."""
    prepare = partial(_prepare, DataFolder(data), resume)
    return run_all_splits(DataFolder(data), Path(out), device, background, options, prepare, _train)


def _prepare(
    data: DataFolder,
    resume: bool,
    background: Sequence[str] | None,
    options: dict[str, Any],
    out: Path,
    split: int | None,
) -> Job:
    if earlier := runs.earlier_run(out, resume):
        if earlier.refiner:
            raise InputError(f"{out}: is a refined run; continue it with `fastdil refine --resume`")
        run = replace(earlier, settings=runs.continued(out, earlier.settings, options))
        check_not_past(out, run.settings.epochs)
        if not (out / runs.CHECKPOINT).exists():  # nothing has been learnt, so a file may have been repaired
            run = replace(run, fingerprints=[])
        videos = videos_of_run(data, out, run, split)
        return make_job(data, out, _with_files(run, videos), videos, background, resumed=True)
    if "sample_rate" not in options and official_sample_rate(data.path) == 2:
        options = {**options, "sample_rate": 2}
        log.warning("using --sample-rate 2, as the official code does for 50salads")
    settings, split = Settings.for_model(**options), 1 if split is None else split
    videos = load_split(data, split, settings.sample_rate)
    names = [video.name for video in videos.train]
    run = runs.Run(settings, videos.feature_dim, data.classes, split, names, videos.already_sampled)
    return make_job(data, out, _with_files(run, videos), videos, background, resumed=False)


def _with_files(run: runs.Run, videos: Split) -> runs.Run:
    fingerprints = [video.fingerprint() for video in videos.train]
    return replace(run, transposed=videos.transposed, fingerprints=fingerprints)


class BackboneTask(Task):
    def __init__(self, videos: Sequence[Video], loader: FeatureLoader, settings: Settings) -> None:
        super().__init__(videos, loader)
        self.targets = [torch.from_numpy(video.labels).to(loader.device, torch.int64) for video in videos]
        self.loss = SegmentationLoss(
            0.0 if settings.loss == "ce" else settings.smoothing,
            settings.tau,
            ignore_index=PADDING_LABEL,
            smoothing_term="kl" if settings.loss == "kl" else "truncated_mse",
        )

    def step(self, model: nn.Module, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, int]:
        target = pad_batch([self.targets[sample] for sample in samples], PADDING_LABEL)
        counts = [len(self.videos[sample].labels) for sample in samples]
        lengths = counts if len(counts) > 1 else None  # one video has no padding
        logits = model(x, lengths=lengths)
        correct = (logits.detach()[-1].max(1).indices == target).sum()
        return self.loss(logits, target, lengths=lengths), correct, sum(counts)


def backbone_trainer(
    run: runs.Run, videos: Sequence[Video], loader: FeatureLoader, folder: Path, team: Team, resume: bool
) -> Trainer:
    reseed(run.settings.seed)
    model = build_backbone(run.settings, run.feature_dim, len(run.classes))
    return Trainer(model, BackboneTask(videos, loader, run.settings), run.settings, folder, team, resume)


def _train(job: Job, team: Team) -> Scores:
    loader = FeatureLoader(team.device, job.run.sampling.feature_step, reuse=True)
    trainer = backbone_trainer(job.run, job.videos.train, loader, job.folder, team, job.resumed)
    start_run(job, team)
    trainer.train_until(job.run.settings.epochs)
    return score_run(job, Segmenter(job.run, trainer.model), team)
