"""Trains a backbone on a split of a data folder, and scores its last epoch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdil import SegmentationLoss
from fastdil.workflow import runs
from fastdil.workflow.alignment import official_sample_rate
from fastdil.workflow.checkpoints import build_backbone
from fastdil.workflow.dataset import DataFolder, split_folder
from fastdil.workflow.evaluation import background_indices
from fastdil.workflow.files import PathLike, write_json
from fastdil.workflow.fitting import Task, Trainer, check_not_past, reseed
from fastdil.workflow.labels import check_same_classes, write_prediction
from fastdil.workflow.loading import FeatureLoader, pad_batch
from fastdil.workflow.metrics import Scores, mean_scores, scores_of, tally
from fastdil.workflow.processes import Team, joined_team
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.segmenter import Segmenter
from fastdil.workflow.settings import Settings
from fastdil.workflow.videos import Split, Video, load_split

PADDING_LABEL = -100


class Job(NamedTuple):
    """A run whose input has passed every check."""

    folder: Path
    run: runs.Run
    videos: Split
    background: list[int]
    resumed: bool  # the folder held this run when it was checked
    backbone: nn.Module | None = None  # the frozen one, for a refined run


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


def run_all_splits(
    data: DataFolder,
    out: Path,
    device: str,
    background: Sequence[str] | None,
    options: dict[str, Any],
    prepare: Callable[[Sequence[str] | None, dict[str, Any], Path, int], Job],
    execute: Callable[[Job, Team], Scores],
) -> dict[str, Scores]:
    """Checks every split before it trains any."""
    with joined_team(device) as team:
        with team.together():
            folders = {split: split_folder(out, split) for split in data.splits()}
            if runs.is_run(out):
                raise InputError(f"{out}: holds the run of a single split; choose another --out")
            if not any(map(runs.is_run, folders.values())):
                runs.check_free(out, *(folder.name for folder in folders.values()))
            jobs: dict[int, Job] = {}
            for split, folder in folders.items():
                jobs[split] = prepare(background, options, folder, split)
                # Splits that have not started follow the settings of those that have.
                options = vars(jobs[split].run.refiner or jobs[split].run.settings)
                background = jobs[split].run.background
        if team.leads:
            (out / runs.SCORES).unlink(missing_ok=True)
        scores = {}
        for split, job in jobs.items():
            log.info(f"split {split}")
            scores[job.folder.name] = execute(job, team)
        scores[runs.MEAN] = mean_scores(scores.values())
        if team.leads:
            write_json(out / runs.SCORES, scores)
        return scores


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


def make_job(
    data: DataFolder,
    out: Path,
    run: runs.Run,
    videos: Split,
    background: Sequence[str] | None,
    *,
    resumed: bool,
) -> Job:
    """The run keeps its background classes unless others are named."""
    if background is not None:
        run = replace(run, background=list(background))
    return Job(out, run, videos, background_indices(data, run.background), resumed)


def start_run(job: Job, team: Team) -> None:
    with team.together():
        if team.leads:
            if not job.resumed:
                runs.claim(job.folder)
            runs.write_run(job.folder, job.run)


def videos_of_run(data: DataFolder, folder: Path, run: runs.Run, split: int | None) -> Split:
    """The split that a run was started on, provided that `data` still holds it."""
    if run.split is None or split not in (None, run.split):
        raise InputError(f"{folder}: was trained on split {run.split}, not on --split {split}")
    check_same_classes(folder, run.classes, data.mapping, data.classes)
    if data.videos("train", run.split) != run.train_videos:
        raise InputError(
            f"{data.bundle_path('train', run.split)}: lists other videos than {folder} trained on"
        )
    videos = load_split(data, run.split, run.settings.sample_rate, run.feature_dim)
    if videos.already_sampled != run.already_sampled:
        raise InputError(f"{data.path}: its frame rates differ from those that {folder} trained on")
    for video, fingerprint in zip(videos.train, run.fingerprints, strict=False):
        if video.fingerprint() != fingerprint:
            raise InputError(
                f"{video.features.path} or {data.labels_path(video.name)}: differs from the file "
                f"that {folder} trained on; pass that data, or train a new run"
            )
    return videos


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


def score_run(job: Job, segmenter: Segmenter, team: Team) -> Scores:
    """Writes the test videos' predictions and their scores into the run."""
    videos, tallies = job.videos.test[team.rank :: team.size], []
    with team.together():
        files, counts = [video.features for video in videos], [len(video.labels) for video in videos]
        results = segmenter.segment(files, job.run.sampling, team.device, counts)
        for video, result in zip(videos, results, strict=True):
            write_prediction(job.folder / runs.PREDICTIONS / video.name, result.labels, job.run.classes)
            tallies.append(tally(result.labels, video.labels, job.background))
    scores = scores_of([one for share in team.gather(tallies) for one in share])
    if team.leads:
        write_json(job.folder / runs.SCORES, scores)
    return scores
