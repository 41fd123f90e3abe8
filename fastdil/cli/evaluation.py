"""The command that scores predictions."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import Background, Data, split_option
from fastdil.cli.output import TableFormat, show_scores
from fastdil.workflow.reporting import InputError, log


def evaluate(
    data: Data,
    predictions: Annotated[
        list[Path], Argument(help="Folders of predictions, or run folders; several are compared.")
    ],
    split: Annotated[
        str | None, split_option("By default the run's, or 1; all averages over PREDICTIONS/split_<n>.")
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
    """Print F1@10, F1@25, F1@50, Edit and Acc, with their deviation if a folder holds several seeds."""
    from fastdil.workflow import evaluation
    from fastdil.workflow.data.folder import DataFolder
    from fastdil.workflow.metrics import class_scores, scores_of

    names, by_duration = name or list(map(str, predictions)), by_duration or bool(duration_limit)
    if len(set(names)) != len(names) or len(names) != len(predictions):
        raise InputError(f"each of the {len(predictions)} folders needs a --name of its own")
    if len(names) > 1 and (per_class or per_video or by_duration):
        raise InputError("--per-class, --per-video and --by-duration take one folder of predictions")
    results = dict(
        zip(names, evaluation.compare(data, predictions, split=split, background=background), strict=True)
    )
    first = results[names[0]]
    tallies = [one for _, one in first.videos()]
    details: dict[str, Any] = {}
    if per_video:
        videos = defaultdict(list)
        for video, one in first.videos():
            videos[video].append(one)
        details["videos"] = {video: scores_of(seeds) for video, seeds in videos.items()}
    if by_duration:
        limits = duration_limit or evaluation.DURATION_LIMITS
        groups = evaluation.by_duration(tallies, _frame_rate(data) if fps is None else fps, limits)
        details["durations"] = {group: scores_of(members) for group, members in groups.items()}
    if per_class:
        details["classes"] = class_scores(tallies, DataFolder(data).classes)

    deviations = {caption: spread for caption, one in results.items() if (spread := one.deviation())}
    means = {caption: one.mean() for caption, one in results.items()}
    if as_json:
        objects = {
            c: {**means[c], **({"deviation": deviations[c]} if c in deviations else {})} for c in names
        }
        print(json.dumps(objects if len(names) > 1 else objects[names[0]] | details))
    elif len(names) > 1 or name:
        show_scores(*details.values(), means, deviations=deviations, table_format=table_format)
    else:
        rows = first.rows()
        rows |= {"mean": first.mean()} if len(rows) > 1 or split == "all" else {}
        rows |= {"deviation": deviations[names[0]]} if deviations else {}
        show_scores(*details.values(), rows, table_format=table_format)


def _frame_rate(data: Path) -> float:
    from fastdil.workflow.data.alignment import official_sample_rate
    from fastdil.workflow.data.record import read_preparation

    if (preparation := read_preparation(data)) and preparation.fps:
        return preparation.fps
    fps = 15 * official_sample_rate(data)
    log.warning(f"durations assume {fps} frames per second; change that with --fps")
    return fps
