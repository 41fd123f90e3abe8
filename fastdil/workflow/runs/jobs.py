"""What `train` and `refine` do around their training: checking a run, starting it and scoring it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastdil.workflow import runs
from fastdil.workflow.data.folder import (
    ALL_SPLITS,
    NO_SPLIT,
    DataFolder,
    split_folder,
    split_name,
    split_number,
)
from fastdil.workflow.data.labels import check_same_classes, write_prediction
from fastdil.workflow.data.videos import Split, Video, load_split, training_videos
from fastdil.workflow.evaluation import background_indices
from fastdil.workflow.files import PathLike, write_json
from fastdil.workflow.metrics import Scores, deviations, mean_scores, scores_of, tally
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.processes import Team, joined_team
from fastdil.workflow.runs.settings import Schedule
from fastdil.workflow.segmenter import Segmenter

TEST = "test"  # the row of a single run's scores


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


class Job(NamedTuple):
    """A run whose input has passed every check."""

    folder: Path
    run: runs.Run
    videos: Split
    background: list[int]
    resumed: bool  # the folder held this run when it was checked
    backbone: nn.Module | None = None  # the frozen one, for a refined run


def make_job(request: Request, run: runs.Run, videos: Split, *, resumed: bool) -> Job:
    """The run keeps its background classes unless others are named."""
    if request.background is not None:
        run = replace(run, background=list(request.background))
    run = replace(run, test_videos=[video.name for video in videos.test])
    return Job(request.out, run, videos, background_indices(request.data, run.background), resumed)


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
    for video, fingerprint in zip(videos.train, run.fingerprints, strict=False):
        if video.fingerprint() != fingerprint:
            raise InputError(
                f"{video.features.path} or {data.labels_path(video.name)}: differs from the file "
                f"that {folder} trained on; pass that data, or train a new run"
            )
    return videos


def start_run(job: Job, team: Team) -> None:
    with team.together():
        if team.leads:
            if not job.resumed:
                runs.claim(job.folder)
            runs.write_run(job.folder, job.run)


def score_run(job: Job, segmenter: Segmenter, team: Team) -> Scores:
    """Writes the test videos' predictions and their scores into the run. With no such video it has none."""
    out = job.folder / runs.PREDICTIONS
    scores = score_videos(segmenter, job.videos.test, job.background, team, out) if job.videos.test else {}
    if team.leads:
        write_json(job.folder / runs.SCORES, scores)
    return scores


def score_videos(
    segmenter: Segmenter, videos: Sequence[Video], background: list[int], team: Team, out: Path | None = None
) -> Scores:
    own, run, tallies = videos[team.rank :: team.size], segmenter.run, []
    with team.together():
        files, counts = [video.features for video in own], [len(video.labels) for video in own]
        for video, result in zip(own, segmenter.segment(files, run.sampling, counts), strict=True):
            if out:
                write_prediction(out / video.name, result.labels, run.classes)
            tallies.append(tally(result.labels, video.labels, background))
    return scores_of([one for share in team.gather(tallies) for one in share])


class Command(NamedTuple):
    """`train` or `refine`, for one split or all and for one seed or several."""

    prepare: Callable[[Request], Job]
    execute: Callable[[Job, Team], Scores]
    source: Path | None = None  # the runs that it builds on, whose seeds are the default

    def one_split(self, data: PathLike, out: PathLike, **options: Any) -> Scores:
        """The test scores, or their mean if there are several."""
        results = self.run(data, out, **options)
        return results[TEST if TEST in results else runs.MEAN]

    def all_splits(self, data: PathLike, out: PathLike, **options: Any) -> dict[str, Scores]:
        return self.run(data, out, split=ALL_SPLITS, **options)

    def run(
        self,
        data: PathLike,
        out: PathLike,
        *,
        split: int | str | None = None,
        seed: int | Sequence[int] | None = None,
        resume: bool = False,
        background: Sequence[str] | None = None,
        device: str = "auto",
        backend: str = "auto",
        **options: Any,
    ) -> dict[str, Scores]:
        """Checks every run before it trains any. Returns the rows of the table of scores."""
        with joined_team(device, backend) as team, ExitStack() as locks:
            with team.together():
                number = None if split == ALL_SPLITS else split_number(split)
                request = Request(DataFolder(data), Path(out), options, number, resume, background)
                groups = self._for_each_seed(request, seed)
                requests = [one for group in groups for one in _for_each_split(group, split == ALL_SPLITS)]
                started = [one.out for one in requests if resume and runs.is_run(one.out)]
                for folder in started if team.leads else []:  # before anything in them is read
                    locks.enter_context(runs.locked(folder))
                jobs = self._prepare_all(requests)
                if late := [job.folder for job in jobs if job.resumed and job.folder not in started]:
                    raise InputError(
                        f"{late[0]}: another run has started here meanwhile; choose another --out"
                    )
            for group in groups if team.leads else []:
                group.out.mkdir(parents=True, exist_ok=True)  # by which --resume knows every seed
            results = {}
            for group in groups:
                rows = {}
                for job in (job for job in jobs if group.out in (job.folder, job.folder.parent)):
                    if job.folder != request.out:
                        log.info(f"{job.folder.relative_to(out)}")
                    with team.together():
                        if team.leads and job.folder not in started:
                            locks.enter_context(runs.locked(job.folder))
                    rows[TEST if job.folder == group.out else job.folder.name] = self.execute(job, team)
                if TEST not in rows:
                    rows = _summarise(group.out, rows, team)
                results[group.out.name] = rows[TEST if TEST in rows else runs.MEAN]
            return rows if len(groups) == 1 else _summarise(request.out, results, team, deviation=True)

    def _for_each_seed(self, request: Request, given: int | Sequence[int] | None) -> list[Request]:
        """Several seeds get a folder each. Resuming takes in those that have one."""
        out, seeds = request.out, [] if given is None else np.atleast_1d(given).tolist()
        for seed in seeds:
            Schedule(seed=seed)  # checks it
        if len(set(seeds)) < len(seeds):
            raise InputError("--seed repeats a value, which would repeat a run")
        if (started := runs.seeds_in(out)) and not request.resume:
            raise InputError(
                f"{out}: holds several seeds; continue them with --resume, or choose another --out"
            )
        seeds = sorted(
            {*started, *(seeds or (runs.seeds_in(self.source) if self.source and not started else []))}
        )
        if len(seeds) < 2:
            return [replace(request, seed=seeds[0] if seeds else None)]
        folders = {seed: runs.seed_folder(out, seed) for seed in seeds}
        _check_group(out, folders.values(), "seed")
        return [replace(request, out=folder, seed=seed) for seed, folder in folders.items()]

    def _prepare_all(self, requests: Sequence[Request]) -> list[Job]:
        """Runs that have not started follow the settings of those that have."""
        jobs: dict[Path, Job] = {}
        for request in sorted(requests, key=lambda one: not runs.is_run(one.out)):
            if jobs:
                first = next(iter(jobs.values())).run
                split = first.split if request.split is None else request.split
                options = dict(vars(first.refiner or first.settings))
                request = replace(request, options=options, split=split, background=first.background)
            if request.seed is not None:
                request = replace(request, options=request.options | {"seed": request.seed})
            jobs[request.out] = self.prepare(request)
        return [jobs[request.out] for request in requests]


def _for_each_split(request: Request, every: bool) -> list[Request]:
    if not every:
        return [request]
    folders = {split: split_folder(request.out, split) for split in request.data.splits()}
    _check_group(request.out, folders.values(), "split")
    return [replace(request, out=folder, split=split) for split, folder in folders.items()]


def _check_group(out: Path, members: Collection[Path], kind: str) -> None:
    if runs.is_run(out):
        raise InputError(f"{out}: holds the run of a single {kind}; choose another --out")
    if not any(runs.is_run(member) or any(map(runs.is_run, member.glob("split_*"))) for member in members):
        runs.check_free(out, *(member.name for member in members))


def _summarise(
    folder: Path, rows: dict[str, Scores], team: Team, deviation: bool = False
) -> dict[str, Scores]:
    summary = {runs.MEAN: mean_scores(rows.values())}
    if deviation:
        summary[runs.DEVIATION] = deviations(rows.values())
    if team.leads:
        write_json(folder / runs.SCORES, rows | summary)
    return rows | summary
