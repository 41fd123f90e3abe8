"""One run, around its training: checking its input, starting it and scoring it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastdil.workflow import runs
from fastdil.workflow.data.features import FeatureFile
from fastdil.workflow.data.folder import NO_SPLIT, DataFolder, split_name
from fastdil.workflow.data.labels import check_same_classes, write_prediction
from fastdil.workflow.data.videos import Split, Video, load_split, training_videos
from fastdil.workflow.evaluation import background_indices
from fastdil.workflow.files import write_json
from fastdil.workflow.fitting.team import Team
from fastdil.workflow.metrics import Scores, scores_of, tally
from fastdil.workflow.reporting import InputError, with_progress
from fastdil.workflow.runs import starting
from fastdil.workflow.segmenter import Segmenter


@dataclass(frozen=True)
class Request:
    """What a user asked of `train` or `refine`."""

    data: DataFolder
    out: Path
    options: dict[str, Any]  # the settings that were given
    split: int | None = None
    resume: bool = False
    background: Sequence[str] | None = None
    seed: int | None = None


class Plan(NamedTuple):
    """A run whose input has passed every check."""

    folder: Path
    run: runs.Run
    videos: Split
    background: list[int]
    resumed: bool  # the folder held this run when it was checked
    # For a refined run: the frozen backbone, and the epochs that it was trained for.
    backbone: nn.Module | None = None
    backbone_epochs: int = 0


class Outcome(NamedTuple):
    """A run's scores on the test videos. Both are empty if it has no such video."""

    scores: Scores
    of_backbone: Scores  # empty unless the run is refined


def make_plan(request: Request, run: runs.Run, videos: Split, *, resumed: bool) -> Plan:
    """The run keeps its background classes unless others are named."""
    if request.background is not None:
        run = replace(run, background=list(request.background))
    learnt = [*videos.train, *videos.validation]
    checksums = {video.name: _checksum(video, run) for video in with_progress(learnt, "checking")}
    run = replace(run, test_videos=[video.name for video in videos.test], checksums=checksums)
    return Plan(request.out, run, videos, background_indices(request.data, run.background), resumed)


def videos_of_run(data: DataFolder, folder: Path, run: runs.Run, split: int | None) -> Split:
    """The split that a run was started on, provided that `data` still holds it."""
    if run.split is None or split not in (None, run.split):
        raise InputError(
            f"{folder}: was trained on split {split_name(run.split)}, not on --split {split_name(split)}"
        )
    check_same_classes(folder, run.classes, data.mapping, data.classes)
    runs.check_prepared_alike(folder, run, data.path)
    if training_videos(data, run.split, run.validation_videos) != run.train_videos:
        listing = data.path if run.split == NO_SPLIT else data.bundle_path("train", run.split)
        raise InputError(f"{listing}: lists other videos than {folder} trained on")
    videos = load_split(data, run.split, run.settings.sample_rate, run.feature_dim, run.validation_videos)
    if videos.already_sampled != run.already_sampled:
        raise InputError(f"{data.path}: its frame rates differ from those that {folder} trained on")
    check_unchanged(data, folder, run, videos.train)
    return videos


def check_unchanged(data: DataFolder, folder: Path, run: runs.Run, videos: Sequence[Video]) -> None:
    """A run from before format 3 has only its training videos' fingerprints."""
    fingerprints = dict(zip(run.train_videos, run.fingerprints, strict=False))
    known = run.checksums or fingerprints
    for video in (video for video in videos if video.name in known):
        if known[video.name] != (_checksum(video, run) if run.checksums else video.fingerprint()):
            video.features.check_finite(run.sampling.feature_step)  # the more helpful message, if it applies
            raise InputError(
                f"{video.features.path} or {data.labels_path(video.name)}: differs from the file "
                f"that {folder} was trained with; pass that data, or train a new run"
            )


def _checksum(video: Video, run: runs.Run) -> str:
    """Of every label and every value that the model reads, whatever the file's layout and exact type."""
    features = _features_checksum(video.features, run.sampling.feature_step)
    return f"{zlib.crc32(video.labels.astype('<i4').tobytes(), features):08x}"


@lru_cache(100_000)  # every split and seed has the same files
def _features_checksum(file: FeatureFile, step: int) -> int:
    with np.errstate(over="ignore"):
        return zlib.crc32(np.ascontiguousarray(file.read(step), "<f4").data)


def start_run(plan: Plan, team: Team) -> None:
    with team.together():
        if team.leads:
            if not plan.resumed:
                starting.claim(plan.folder)
            starting.write_run(plan.folder, plan.run)


def score_run(plan: Plan, segmenter: Segmenter, team: Team) -> Scores:
    """Writes the test videos' predictions and their scores into the run. With no such video it has none."""
    scores = score_videos(segmenter, plan.videos.test, plan.background, team, plan.folder / runs.PREDICTIONS)
    if team.leads:
        write_json(plan.folder / runs.SCORES, scores)
    return scores


def score_videos(
    segmenter: Segmenter, videos: Sequence[Video], background: list[int], team: Team, out: Path | None = None
) -> Scores:
    if not videos:
        return {}
    own, run, tallies = videos[team.rank :: team.size], segmenter.run, []
    with team.together():
        files, counts = [video.features for video in own], [len(video.labels) for video in own]
        for video, result in zip(own, segmenter.segment(files, run.sampling, counts), strict=True):
            if out:
                write_prediction(out / video.name, result.labels, run.classes)
            tallies.append(tally(result.labels, video.labels, background))
    return scores_of([one for share in team.gather(tallies) for one in share])
