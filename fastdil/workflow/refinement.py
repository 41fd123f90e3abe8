"""Trains the Temporal Segment Transformer on top of a finished run, or of a `.model` file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR

from fastdil import TemporalSegmentTransformer
from fastdil.intervals import Runs, runs_of
from fastdil.refiner.model import MAX_SEGMENTS
from fastdil.refiner.segments import pack
from fastdil.workflow import runs
from fastdil.workflow.data.folder import splits_in
from fastdil.workflow.data.labels import NO_LABEL
from fastdil.workflow.data.loading import FeatureLoader, pad_batch
from fastdil.workflow.data.scaling import kept_weights, weights_of
from fastdil.workflow.data.videos import Split, Video
from fastdil.workflow.files import PathLike
from fastdil.workflow.fitting import plans
from fastdil.workflow.fitting.command import Command
from fastdil.workflow.fitting.holdout import groups_of
from fastdil.workflow.fitting.plans import Outcome, Plan, Request
from fastdil.workflow.fitting.team import Team
from fastdil.workflow.fitting.trainer import Task, Trainer, check_not_past, reseed
from fastdil.workflow.folds import FoldBackbone, fit_linear, held_out_snapshots, some_of
from fastdil.workflow.metrics import Scores
from fastdil.workflow.models import recipe_for
from fastdil.workflow.models.official import read_official
from fastdil.workflow.models.refiner import build_refiner
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs import starting
from fastdil.workflow.runs.checkpoints import Weights, has_finished, load_weights, read_tensors, write_tensors
from fastdil.workflow.runs.refiner_settings import MODEL_FILE_OPTIONS, RefinerSettings
from fastdil.workflow.runs.settings import architecture_fields, option
from fastdil.workflow.segmenter import Segmenter, load_backbone, runnable
from fastdil.workflow.training import new_run

RATE_DECAY = 0.95  # in each epoch; at a constant rate the refiner learns a small data set by heart
MOST_SHIFT = 0.2  # of a boundary in a training draft, as a share of the shorter segment beside it


def refine(run: PathLike, data: PathLike, out: PathLike, **options: Any) -> Scores:
    """Trains a refiner over the backbone in `run`, and returns the last epoch's scores on the test videos.

    `run` may be a `.model` file, and `out` becomes a run that holds both models. `options` are those of
    `fastdil refine`: `split`, `resume`, `jobs` and so on, and the fields of `RefinerSettings`.
    """
    return refining(run, options).one_split(data, out, **options)


def refining(run: PathLike, options: dict[str, Any]) -> Command:
    """Takes the options that describe a `.model` file out of `options`."""
    given = {name: options.pop(name) for name in MODEL_FILE_OPTIONS if name in options}
    return Command(_Source(Path(run), given).prepare, _refine, Path(run))


class _Base(NamedTuple):
    """The backbone that is to be refined."""

    path: Path
    run: runs.Run
    weights: Weights
    videos: Split
    epochs: int  # fewer than the run's, if --patience stopped it


@dataclass
class _Source:
    """What the user named as the backbone: a run, a folder of runs or a `.model` file."""

    path: Path
    given: dict[str, Any]
    split: int | None = None  # the one that a `.model` file has been taken for

    def prepare(self, request: Request) -> Plan:
        earlier, out = starting.earlier_run(request.out, request.resume), request.out
        if earlier and request.split is None:
            request = replace(request, split=earlier.split)
        base = self._read_file(request, earlier) if self.path.is_file() else self._read_run(request)
        if len(base.videos.train) < 2:
            raise InputError(f"{base.path}: has one training video, and the refiner needs some to hold out")
        run = base.run
        if earlier:
            own = "background", "groups", "segment_ratio", "threads", "fold_threads"
            run = replace(run, **{name: getattr(earlier, name) for name in own})
            if not earlier.refiner or replace(earlier, refiner=None) != run or not _holds(out, base.weights):
                raise InputError(f"{out}: is not a refined run of {base.path}; choose another --out")
            plans.check_unchanged(request.data, out, earlier, base.videos.train)
            settings = starting.continued(out, earlier.refiner, request.options)
            check_not_past(out, settings.epochs)
        elif run.started_from and not Path(run.started_from).exists():
            raise InputError(
                f"{base.path}: was fine-tuned from {run.started_from}, where the refiner's folds start too; "
                "put that back"
            )
        else:
            run = replace(run, groups=groups_of(request.data, run.train_videos))
            defaults: dict[str, Any] = {"seed": run.settings.seed, "precision": run.settings.precision}
            settings = RefinerSettings(**defaults | request.options)
        backbone = load_backbone(run, base.weights, base.path)
        videos = base.videos._replace(validation=[])
        plan = plans.make_plan(request, replace(run, refiner=settings), videos, resumed=earlier is not None)
        return plan._replace(backbone=backbone, backbone_epochs=base.epochs)

    def _read_run(self, request: Request) -> _Base:
        source = runs.find_run(self.path, request.split, request.seed)
        if request.split is None and source != self.path and len(splits_in(source.parent)) > 1:
            raise InputError(f"{source.parent}: holds several splits; pass --split all, or name one")
        run = runs.read_run(source)
        if run.refiner:
            raise InputError(f"{source}: is already refined; pass the run of its backbone")
        for name, value in self.given.items():
            if value != getattr(run.settings, name):
                raise InputError(f"{source}: records its own {option(name)}, which is for a .model file")
        state = read_tensors(source / runs.CHECKPOINT, "model", "history")
        if not has_finished(state, run.settings.epochs):
            raise InputError(f"{source}: has not finished; continue it with `fastdil train --resume`")
        videos = plans.videos_of_run(request.data, source, run, request.split)
        return _Base(source, run, kept_weights(state), videos, len(state["history"]))

    def _read_file(self, request: Request, earlier: runs.Run | None) -> _Base:
        """Its folds train with the official settings of its model."""
        stored = {name: getattr(earlier.settings, name) for name in MODEL_FILE_OPTIONS} if earlier else {}
        given = stored | self.given
        rate = {"sample_rate": given.pop("sample_rate")} if "sample_rate" in given else {}
        weights, settings, feature_dim, num_classes = read_official(self.path, given)
        options = {name: getattr(settings, name) for name in architecture_fields()} | rate
        run, videos = new_run(request, options)
        if (run.feature_dim, len(run.classes)) != (feature_dim, num_classes):
            raise InputError(
                f"{self.path}: is for {feature_dim} features and {num_classes} classes, "
                f"but {request.data.path} has {run.feature_dim} and {len(run.classes)}"
            )
        if self.split is None and not earlier:
            log.warning(
                f"assuming that {self.path} was trained on the training videos of --split {run.split}, "
                f"at --sample-rate {run.settings.sample_rate}"
            )
        if self.split not in (None, run.split):
            raise InputError(
                f"{self.path}: has seen the test videos of all splits but its own; name that one"
            )
        self.split = run.split
        fingerprints = [video.fingerprint() for video in videos.train]
        run = replace(run, transposed=videos.transposed, fingerprints=fingerprints)
        return _Base(self.path, run, weights, videos, run.settings.epochs)


def _holds(folder: Path, weights: Weights) -> bool:
    """Whether a refined run has no backbone yet, or this one."""
    path = folder / runs.BACKBONE
    stored = read_tensors(path) if path.exists() else weights
    return stored.keys() == weights.keys() and all(
        torch.equal(stored[name], weight.to(stored[name].dtype)) for name, weight in weights.items()
    )


def _refine(plan: Plan, team: Team) -> Outcome:
    settings, backbone = plan.run.refiner, plan.backbone
    assert settings is not None
    assert backbone is not None
    loader = FeatureLoader(team.device, plan.run.sampling.feature_step, reuse=True)
    frozen = runnable(plan.run, backbone.to(team.device), graphs=team.graphs)
    with team.together():
        _check_segments(plan, frozen, loader)
    plans.start_run(plan, team)
    if team.leads:
        write_tensors(plan.folder / runs.BACKBONE, weights_of(backbone))
    path = plan.folder / runs.CHECKPOINT
    state = read_tensors(path, "model", "history") if plan.resumed and path.exists() else None
    if state and has_finished(state, settings.epochs):  # it needs no folds, which may have been deleted
        refiner = build_refiner(plan.run).to(team.device)
        load_weights(refiner, state["model"], path)
    else:
        snapshots = held_out_snapshots(plan, frozen, loader, team)
        if plan.run.segment_ratio is None:
            plan = plan._replace(
                run=replace(plan.run, segment_ratio=_segment_ratio(plan.videos.train, snapshots, loader))
            )
            if team.leads:
                starting.write_run(plan.folder, plan.run)
        reseed(settings.seed)
        refiner = build_refiner(plan.run).to(team.device)
        _start_from_backbone(refiner, plan, frozen, loader)
        if settings.class_head is None and refiner.class_head is None:
            log.info(
                "the backbone finds no more segments than there are, so only their boundaries are refined"
            )
        task = RefinerTask(plan.videos.train, loader, refiner, snapshots)
        Trainer(refiner, task, settings, plan.folder, team, plan.resumed).train_until(settings.epochs)
    scores = plans.score_run(plan, Segmenter(plan.run, backbone, refiner, graphs=team.graphs), team)
    alone = Segmenter(plan.run, backbone, graphs=False)
    return Outcome(scores, plans.score_videos(alone, plan.videos.test, plan.background, team))


@torch.no_grad()
def _check_segments(plan: Plan, backbone: Any, loader: FeatureLoader) -> None:
    """The refiner would refuse such a video only after all the training."""
    videos = [video for video in (*plan.videos.train, *plan.videos.test) if len(video.labels) > MAX_SEGMENTS]
    for video, x in zip(videos, loader.batches([video.features] for video in videos), strict=True):
        logits = recipe_for(plan.run.settings).outputs(backbone, x).stages[-1, 0]
        if (count := len(_draft(logits).starts)) > MAX_SEGMENTS:
            raise InputError(
                f"{video.features.path}: the backbone finds {count:,} segments in it, and the refiner takes "
                f"at most {MAX_SEGMENTS:,}; split the video, or train with a higher --sample-rate"
            )


@torch.no_grad()
def _segment_ratio(
    videos: Sequence[Video], snapshots: Sequence[Sequence[FoldBackbone]], loader: FeatureLoader
) -> float:
    """The segments that the finished folds find in the videos that they never saw, over the true ones."""
    found = true = 0
    for video, own, x in zip(
        videos, snapshots, loader.batches([one.features] for one in videos), strict=True
    ):
        labelled, labels = video.labels != NO_LABEL, own[-1](x)[0].max(0).indices.cpu().numpy()
        if labelled.any():
            found += len(runs_of(labels[labelled]).starts)
            true += len(runs_of(video.labels[labelled]).starts)
    return found / true


@torch.no_grad()
def _start_from_backbone(
    refiner: TemporalSegmentTransformer, plan: Plan, backbone: Any, loader: FeatureLoader
) -> None:
    """The frame head starts as the backbone's last layer, so that it need only learn to do better."""
    if refiner.frame_head is not None:
        batches = loader.batches([video.features] for video in some_of(plan.videos.train))
        outputs = (recipe_for(plan.run.settings).outputs(backbone, x) for x in batches)
        linear = fit_linear((one.features[0], one.stages[-1, 0]) for one in outputs)
        refiner.frame_head.classifier.load_state_dict(linear._asdict())
    if refiner.order is not None:
        refiner.order.count([runs_of(video.labels) for video in plan.videos.train])


class RefinerTask(Task):
    """Each epoch shows every video as it is labelled by a backbone that never saw it.

    The final backbone knows its training videos by heart, so the refiner would learn to trust it blindly.
    """

    def __init__(
        self,
        videos: Sequence[Video],
        loader: FeatureLoader,
        refiner: TemporalSegmentTransformer,
        snapshots: Sequence[Sequence[FoldBackbone]],
    ) -> None:
        super().__init__(videos, loader)
        self.refiner, self.snapshots = refiner, snapshots

    def scheduler(self, optimizer: Optimizer) -> ExponentialLR:
        return ExponentialLR(optimizer, RATE_DECAY)

    def step(self, model: nn.Module, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, int]:
        if self.refiner.order is not None:
            self.refiner.order.eval()  # it has counted every video once
        truth = [self.videos[sample].labels for sample in samples]
        views = [
            self._view(sample, row[None, :, : len(labels)])
            for sample, row, labels in zip(samples, x, truth, strict=True)
        ]
        drafts, features = zip(*views, strict=True)
        proposals = model(pad_batch(features), pack(drafts, x.shape[2], x.device))
        target = pad_batch([torch.from_numpy(labels).long() for labels in truth], NO_LABEL)
        sizes = np.concatenate([draft.ends - draft.starts for draft in drafts])
        labels, found = np.concatenate(truth), proposals.logits.argmax(1).cpu().numpy().repeat(sizes)
        correct = torch.tensor((found == labels).sum())
        return self.refiner.loss(proposals, target), correct, int((labels != NO_LABEL).sum())

    @torch.no_grad()
    def _view(self, sample: int, x: Tensor) -> tuple[Runs, Tensor]:
        """Segments and features. Half of the time the boundaries are shifted, to teach moving them back."""
        snapshots = self.snapshots[sample]
        logits, features = snapshots[int(torch.randint(len(snapshots), ()))](x)
        return shifted(_draft(logits)) if torch.rand(()) < 0.5 else _draft(logits), features


def shifted(draft: Runs) -> Runs:
    """Moves each boundary at random, by up to `MOST_SHIFT` of the shorter segment beside it."""
    sizes = draft.ends - draft.starts
    reach = (MOST_SHIFT * np.minimum(sizes[:-1], sizes[1:])).astype(np.int64)
    cuts = draft.starts[1:] - reach + (torch.rand(len(reach)).numpy() * (2 * reach + 1)).astype(np.int64)
    return Runs(np.append(0, cuts), np.append(cuts, draft.ends[-1]), draft.labels)


def _draft(logits: Tensor) -> Runs:
    """The segments of (K,T) logits."""
    return runs_of(logits.max(0).indices.cpu().numpy())
