"""The command that scores predictions."""

import json
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import Background, Data, one_split
from fastdil.cli.output import Rows, TableFormat, show_scores
from fastdil.workflow.reporting import InputError, log

if TYPE_CHECKING:
    from fastdil.workflow.evaluation import Evaluation


def evaluate(
    data: Data,
    predictions: Annotated[
        list[Path], Argument(help="Folders of predictions, or run folders; several are compared.")
    ],
    split: Annotated[
        list[str] | None,
        Option(metavar="N|all", help="By default the run's, all of a cross-validation, or 1."),
    ] = None,
    background: Background = None,
    name: Annotated[list[str] | None, Option(help="A caption for each folder, in their order.")] = None,
    table_format: Annotated[TableFormat, Option("--format", help="How tables are written.")] = "text",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    per_class: Annotated[bool, Option("--per-class", help="Also score each class.")] = False,
    per_video: Annotated[bool, Option("--per-video", help="Also score each video.")] = False,
    by_duration: Annotated[bool, Option("--by-duration", help="Also score groups of like duration.")] = False,
    duration_limit: Annotated[
        list[float] | None, Option(help="Seconds between two groups; repeat it.", show_default="60, 90")
    ] = None,
    fps: Annotated[
        float | None, Option(help="Labels per second.", show_default="prepared data's, or 15; 50salads: 30")
    ] = None,
) -> None:
    """Print F1@10, F1@25, F1@50, Edit, Acc and macro-F1, with their deviation over splits or seeds."""
    from fastdil.workflow import evaluation
    from fastdil.workflow.data.folder import DataFolder
    from fastdil.workflow.metrics import MACRO_F1, class_scores, scores_of, with_macro_f1

    names = name or list(map(str, predictions))
    if len(set(names)) != len(names) or len(names) != len(predictions):
        raise InputError(f"each of the {len(predictions)} folders needs a --name of its own")
    found = evaluation.compare(data, predictions, split=one_split(split), background=background)
    score = scores_of if as_json else with_macro_f1
    results = {caption: one._replace(score=score) for caption, one in zip(names, found, strict=True)}

    def details_of(result: evaluation.Evaluation) -> dict[str, Rows]:
        details: dict[str, Rows] = {}
        tallies, videos = [one for _, one in result.videos()], defaultdict(list)
        if per_video:
            for video, one in result.videos():
                videos[video].append(one)
            details["videos"] = {video: score(seeds) for video, seeds in videos.items()}
        if by_duration or duration_limit:
            limits = duration_limit or evaluation.DURATION_LIMITS
            groups = evaluation.by_duration(tallies, _frame_rate(data) if fps is None else fps, limits)
            details["durations"] = {group: score(members) for group, members in groups.items()}
        if per_class:
            details["classes"] = class_scores(tallies, DataFolder(data).classes)
        return details

    details = {caption: details_of(one) for caption, one in results.items()}
    if as_json:
        objects: dict[str, dict[str, Any]] = {}
        for caption, one in results.items():
            objects[caption] = {**one.mean(), **details[caption]}
            if spread := one.deviations().get("seeds"):
                objects[caption]["deviation"] = spread
            if per_class:
                objects[caption][MACRO_F1] = one._replace(score=with_macro_f1).mean()[MACRO_F1]
        print(json.dumps(objects if len(names) > 1 else objects[names[0]]))
    elif len(names) > 1 or name:
        _show_comparison(results, details, table_format)
    else:
        rows = _summary(results[names[0]], with_mean=split == ["all"])
        show_scores(*details[names[0]].values(), rows, table_format=table_format)


def _summary(result: "Evaluation", with_mean: bool) -> Rows:
    """A row for each seed, or else for each split, and then their mean and deviations."""
    rows, spreads = result.by_seed() if len(result.tallies) > 1 else result.by_split(), result.deviations()
    if spreads or with_mean:
        rows["mean"] = result.mean()
    return rows | dict(zip(("deviation", "deviation over splits"), spreads.values(), strict=False))


def _show_comparison(
    results: dict[str, "Evaluation"], details: dict[str, dict[str, Rows]], table_format: TableFormat
) -> None:
    """A row for each folder. Above those, each class or video has its rows for all folders together."""
    sections = [
        {
            f"{row}: {caption}" if len(details) > 1 else row: own[kind][row]
            for row in rows
            for caption, own in details.items()
            if row in own[kind]
        }
        for kind, rows in next(iter(details.values())).items()
    ]
    spreads = {}
    for caption, result in results.items():
        for over, spread in islice(result.deviations().items(), 1):
            log.info(f"{caption}: the deviation is over {over}")
            spreads[caption] = spread
    means = {caption: result.mean() for caption, result in results.items()}
    show_scores(*sections, means, deviations=spreads, table_format=table_format)


def _frame_rate(data: Path) -> float:
    from fastdil.workflow.data.alignment import official_sample_rate
    from fastdil.workflow.data.record import read_preparation

    if (preparation := read_preparation(data)) and preparation.fps:
        return preparation.fps
    fps = 15 * official_sample_rate(data)
    log.warning(f"durations assume {fps} frames per second; change that with --fps")
    return fps
