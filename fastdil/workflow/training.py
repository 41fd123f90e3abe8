"""Trains a backbone on a split of a data folder, and scores it on the test videos."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fastdil import TrainStep
from fastdil.intervals import runs_of
from fastdil.workflow import runs
from fastdil.workflow.data.alignment import official_sample_rate
from fastdil.workflow.data.folder import ALL_SPLITS, NEEDS_PREPARE, DataFolder
from fastdil.workflow.data.labels import NO_LABEL
from fastdil.workflow.data.loading import FeatureLoader, pad_batch
from fastdil.workflow.data.record import read_preparation
from fastdil.workflow.data.scaling import Standardizer
from fastdil.workflow.data.videos import Split, Video, load_split
from fastdil.workflow.devices import in_precision
from fastdil.workflow.files import PathLike
from fastdil.workflow.fitting import plans
from fastdil.workflow.fitting.command import Command
from fastdil.workflow.fitting.holdout import validation_videos
from fastdil.workflow.fitting.plans import Outcome, Plan, Request
from fastdil.workflow.fitting.team import Team
from fastdil.workflow.fitting.trainer import Share, Stepper, Task, Trainer, Validation, check_not_past, reseed
from fastdil.workflow.metrics import Scores
from fastdil.workflow.models import recipe_class, recipe_for, settings_for
from fastdil.workflow.models.transfer import check_unseen, plan_transfer, read_source, transfer
from fastdil.workflow.recordings import motion
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs import starting
from fastdil.workflow.runs.settings import Settings, as_typed
from fastdil.workflow.segmenter import Segmenter

# Recordings differ as wholes, so each also gets one offset for all its frames, of this share of the noise.
_OFFSET_NOISE = 0.6
# Poses need no more frames than these in a second, and in a usual bout of the briefest class.
_POSE_FPS, _POSE_BOUT_FRAMES = 3, 10


def train(data: PathLike, out: PathLike, **options: Any) -> Scores:
    """Trains into the run folder `out`, and returns the scores on the test videos.

    `options` are those of `fastdil train`: `split`, `resume`, `jobs` and so on, and the fields of
    `Settings`. With a list as `split` or `seed`, each gets a run of its own, and the scores are their mean.
    """
    return TRAIN.one_split(data, out, **options)


def cross_validate(data: PathLike, out: PathLike, **options: Any) -> dict[str, Scores]:
    """Trains every split into `out/split_<n>`. Returns their scores, their "mean" and "deviation"."""
    return TRAIN.run(data, out, split=ALL_SPLITS, **options)[0]


def _prepare(request: Request) -> Plan:
    options = dict(request.options)
    for name, as_text in (("init", os.path.abspath), ("validation", str)):
        if options.get(name) is not None:
            options[name] = as_text(options[name])
    earlier = starting.earlier_run(request.out, request.resume)
    run, videos = _continued_run(request, earlier, options) if earlier else new_run(request, options)
    run = replace(
        run, transposed=videos.transposed, fingerprints=[video.fingerprint() for video in videos.train]
    )
    return plans.make_plan(request, run, videos, resumed=earlier is not None)


def _continued_run(request: Request, earlier: runs.Run, options: dict[str, Any]) -> tuple[runs.Run, Split]:
    out = request.out
    if earlier.refiner:
        raise InputError(f"{out}: is a refined run; continue it with `fastdil refine --resume`")
    run = replace(earlier, settings=starting.continued(out, earlier.settings, options))
    check_not_past(out, run.settings.epochs)
    if not (out / runs.CHECKPOINT).exists():  # nothing has been learnt, so a file may have been repaired
        run = replace(run, fingerprints=[], checksums={})
    videos = plans.videos_of_run(request.data, out, run, request.split)
    plans.check_unchanged(request.data, out, run, videos.validation)
    return run, videos


def new_run(request: Request, options: dict[str, Any]) -> tuple[runs.Run, Split]:
    data = request.data
    if not data.mapping.exists():
        raise InputError(
            f"{data.mapping}: no such file. To start from videos, tables or arrays, {NEEDS_PREPARE}"
        )
    split = data.default_split() if request.split is None else request.split
    if "sample_rate" not in options and official_sample_rate(data.path) == 2:
        options["sample_rate"] = 2
        log.warning("using --sample-rate 2, as the official code does for 50salads")
    if preparation := read_preparation(data.path):
        options.setdefault("standardize", True)
    source = None
    if options.get("init"):
        source = read_source(options["init"], options, split)
        options = source.defaults(options.get("model")) | options
    elif preparation and preparation.poses != "raw":
        defaults = recipe_class(options.get("model", Settings.model)).pose_defaults
        if defaults and (rate := pose_sample_rate(data, split, preparation.fps)) > 1:
            defaults = defaults | {"sample_rate": rate}
        if used := [as_typed(name, value) for name, value in defaults.items() if name not in options]:
            log.warning(f"using the defaults for poses: {' '.join(used)}")
        options = defaults | options
    settings = settings_for(**options)
    held_out = validation_videos(data, split, settings.validation)
    videos = load_split(data, split, settings.sample_rate, validation=held_out)
    names = [video.name for video in videos.train]
    run = runs.Run(
        settings,
        videos.feature_dim,
        data.classes,
        split,
        names,
        videos.already_sampled,
        validation_videos=held_out,
        preparation=preparation,
    )
    if source:
        run = replace(run, started_from=str(source.path), ancestors=source.ancestors())
        check_unseen(run, videos)
        plan_transfer(source, run)  # which refuses before anything is written
    return run, videos


def pose_sample_rate(data: DataFolder, split: int, fps: float | None) -> int:
    """Fewer frames give the small model a longer view, and fewer spurious segments."""
    bouts = [runs_of(data.labels(video)) for video in data.videos("train", split)]
    starts, ends, labels = map(np.concatenate, zip(*bouts, strict=True))
    usual = [np.median((ends - starts)[labels == label]) for label in set(labels) - {NO_LABEL}]
    return int(min(min(usual, default=0) // _POSE_BOUT_FRAMES, (fps or 0) // _POSE_FPS))


class BackboneTask(Task):
    def __init__(self, videos: Sequence[Video], loader: FeatureLoader, run: runs.Run) -> None:
        super().__init__(videos, loader)
        self.targets = [torch.from_numpy(video.labels).to(loader.device, torch.int64) for video in videos]
        self.labelled = [int((video.labels != NO_LABEL).sum()) for video in videos]
        self.recipe = recipe_for(run.settings)
        self.criterion = self.recipe.criterion(videos, len(run.classes)).to(loader.device)
        self.precision, self.noise, self.standardizer = run.settings.precision, run.settings.noise, None
        if run.settings.standardize:
            wanted = motion.deviations(run.feature_dim) if run.preparation and run.preparation.motion else 1
            files = [video.features for video in videos]
            self.standardizer = Standardizer(files, loader.step, wanted).to(loader.device)
            self.state["standardizer"] = self.standardizer

    def step(self, model: nn.Module, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, int]:
        x, target, lengths = self._batch(samples, x)
        features = {"features": x} if getattr(self.criterion, "takes_features", False) else {}
        with in_precision(x.device, self.precision):
            output = model(x, lengths=lengths)
            loss = self.criterion(output, target, lengths=lengths, **features)
        return loss, *self._accuracy(samples, output, target)

    def stepper(self, model: nn.Module, optimizer: Optimizer, team: Team) -> Stepper:
        if team.size > 1:  # each process weighs its loss by its share of the batch
            return super().stepper(model, optimizer, team)
        train_step = TrainStep(model, self.criterion, optimizer, graphs=None if team.graphs else False)

        def learn(step: Share, x: Tensor) -> tuple[Tensor, Tensor, int]:
            x, target, lengths = self._batch(step.samples, x)
            with in_precision(x.device, self.precision):
                loss, output = train_step(x, target, lengths=lengths)
            return loss, *self._accuracy(step.samples, output, target)

        return learn

    def usable(self, model: nn.Module) -> nn.Module:
        if self.standardizer:
            model = copy.deepcopy(model)
            self.standardizer.merge_into(self.recipe.projection(model))
        return model

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        return self.recipe.scheduler(optimizer)

    def _batch(self, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, list[int] | None]:
        targets = [self.targets[sample] for sample in samples]
        lengths = list(map(len, targets)) if len(targets) > 1 else None  # one video has no padding
        x = self.standardizer(x) if self.standardizer else x
        if self.noise:
            offsets = torch.randn_like(x[..., :1]).mul_(_OFFSET_NOISE)
            x = torch.randn_like(x).add_(offsets).mul_(self.noise).add_(x)
        return x, pad_batch(targets, NO_LABEL), lengths

    def _accuracy(self, samples: Sequence[int], output: Any, target: Tensor) -> tuple[Tensor, int]:
        correct = (self.recipe.last_logits(output).detach().max(1).indices == target).sum()
        return correct, sum(self.labelled[sample] for sample in samples)


def backbone_trainer(
    run: runs.Run,
    videos: Sequence[Video],
    loader: FeatureLoader,
    folder: Path,
    team: Team,
    resume: bool,
    validation: Validation | None = None,
) -> Trainer:
    settings = run.settings
    with team.together():
        task = BackboneTask(videos, loader, run)
        reseed(settings.seed)
        model = task.recipe.build(run.feature_dim, len(run.classes)).to(team.device)
        if run.started_from and not (resume and (folder / runs.CHECKPOINT).exists()):
            kept = transfer(read_source(run.started_from, vars(settings)), run, model)
            if task.standardizer and (projection := task.recipe.projection(model)) in kept:
                task.standardizer.separate_from(projection)
    return Trainer(model, task, settings, folder, team, resume, validation)


def _train(plan: Plan, team: Team) -> Outcome:
    run, videos = plan.run, plan.videos

    def validate(model: nn.Module) -> Scores:
        return plans.score_videos(
            Segmenter(run, model, freezes=False), videos.validation, plan.background, team
        )

    validation = Validation(validate, run.settings.patience) if videos.validation else None
    loader = FeatureLoader(team.device, run.sampling.feature_step, reuse=True)
    trainer = backbone_trainer(run, videos.train, loader, plan.folder, team, plan.resumed, validation)
    plans.start_run(plan, team)
    trainer.train_until(run.settings.epochs)
    return Outcome(plans.score_run(plan, Segmenter(run, trainer.snapshot(), graphs=team.graphs), team), {})


TRAIN = Command(_prepare, _train)
