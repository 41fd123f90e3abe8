"""What `train` and `refine` do around their training: checking a run, starting it and scoring it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fastdil.workflow import runs
from fastdil.workflow.data.folder import DataFolder, split_folder
from fastdil.workflow.data.labels import check_same_classes, write_prediction
from fastdil.workflow.data.videos import Split, load_split
from fastdil.workflow.evaluation import background_indices
from fastdil.workflow.files import PathLike, write_json
from fastdil.workflow.metrics import Scores, mean_scores, scores_of, tally
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.processes import Team, joined_team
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
    return Job(request.out, run, videos, background_indices(request.data, run.background), resumed)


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


def start_run(job: Job, team: Team) -> None:
    with team.together():
        if team.leads:
            if not job.resumed:
                runs.claim(job.folder)
            runs.write_run(job.folder, job.run)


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


class Command(NamedTuple):
    """`train` or `refine`. Both methods take the command's options as keywords."""

    prepare: Callable[[Request], Job]
    execute: Callable[[Job, Team], Scores]

    def one_split(self, data: PathLike, out: PathLike, *, device: str = "auto", **options: Any) -> Scores:
        with joined_team(device) as team:
            with team.together():
                job = self.prepare(_request(data, out, options))
            return self.execute(job, team)

    def all_splits(
        self, data: PathLike, out: PathLike, *, device: str = "auto", **options: Any
    ) -> dict[str, Scores]:
        """Checks every split before it trains any."""
        with joined_team(device) as team:
            with team.together():
                jobs = self._prepare_all(_request(data, out, options))
            if team.leads:
                Path(out, runs.SCORES).unlink(missing_ok=True)
            scores = {}
            for job in jobs:
                log.info(f"split {job.run.split}")
                scores[job.folder.name] = self.execute(job, team)
            scores[runs.MEAN] = mean_scores(scores.values())
            if team.leads:
                write_json(Path(out, runs.SCORES), scores)
            return scores

    def _prepare_all(self, request: Request) -> list[Job]:
        folders = {split: split_folder(request.out, split) for split in request.data.splits()}
        if runs.is_run(request.out):
            raise InputError(f"{request.out}: holds the run of a single split; choose another --out")
        if not any(map(runs.is_run, folders.values())):
            runs.check_free(request.out, *(folder.name for folder in folders.values()))
        jobs = []
        for split, folder in folders.items():
            jobs.append(self.prepare(replace(request, out=folder, split=split)))
            run = jobs[-1].run  # splits that have not started follow the settings of those that have
            request = replace(request, options=vars(run.refiner or run.settings), background=run.background)
        return jobs


def _request(data: PathLike, out: PathLike, options: dict[str, Any]) -> Request:
    named = {one.name: options.pop(one.name) for one in fields(Request) if one.name in options}
    return Request(DataFolder(data), Path(out), options, **named)
