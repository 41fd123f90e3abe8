"""The commands that use a trained model or its predictions."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import ALL_SPLITS, Background, Data, Device, split_option
from fastdil.cli.output import show_scores
from fastdil.workflow.reporting import log


def predict(
    model: Annotated[Path, Argument(help="A run folder, or an official .model file.")],
    inputs: Annotated[list[Path], Argument(help="A data folder, for its test videos, or .npy files.")],
    out: Annotated[Path, Option(help="The folder for the predictions.")],
    split: Annotated[
        int | None, Option(help="The data folder's split.", show_default="the run's, or 1")
    ] = None,
    sample_rate: Annotated[
        int | None, Option(help="Use every Nth frame.", show_default="the run's; else 1, or 2 for 50salads")
    ] = None,
    mapping: Annotated[
        Path | None, Option(help="The class names of a .model file, as in mapping.txt.")
    ] = None,
    segments: Annotated[bool, Option("--segments", help="Also write the segments to <id>.json.")] = False,
    device: Device = "auto",
) -> None:
    """Write a label for every frame."""
    from fastdil.workflow.prediction import predict

    options = {"split": split, "sample_rate": sample_rate, "mapping": mapping, "segments": segments}
    written = predict(model, inputs, out, device=device, **options)
    log.info(f"wrote {len(written)} predictions to {out}")


def evaluate(
    data: Data,
    predictions: Annotated[Path, Argument(help="A folder of predictions, or a run folder.")],
    split: Annotated[
        str | None, split_option("By default the run's, or 1; all averages over PREDICTIONS/split_<n>.")
    ] = None,
    background: Background = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    per_video: Annotated[bool, Option("--per-video", help="Also score each video.")] = False,
    by_duration: Annotated[bool, Option("--by-duration", help="Also score groups of like duration.")] = False,
    duration_limit: Annotated[
        list[float] | None, Option(help="Seconds between two groups; repeat it.", show_default="60, 90")
    ] = None,
    fps: Annotated[float | None, Option(help="Labels per second.", show_default="15; 50salads: 30")] = None,
) -> None:
    """Print F1@{10,25,50}, Edit and Acc."""
    from fastdil.workflow import evaluation
    from fastdil.workflow.data.alignment import official_sample_rate
    from fastdil.workflow.data.folder import DataFolder
    from fastdil.workflow.metrics import mean_scores, scores_of

    if split == ALL_SPLITS:
        numbers = DataFolder(data).splits()
    else:
        numbers = [int(split) if split else evaluation.find_predictions(predictions, None).split]
    splits = {n: evaluation.tally_videos(data, predictions, split=n, background=background) for n in numbers}
    videos = {video: one for tallies in splits.values() for video, one in tallies.items()}
    details: dict[str, Any] = {}
    if per_video:
        details["videos"] = {video: scores_of([one]) for video, one in videos.items()}
    if by_duration or duration_limit:
        if fps is None:
            fps = 15 * official_sample_rate(data)
            log.warning(f"durations assume {fps} frames per second; change that with --fps")
        groups = evaluation.by_duration(videos, fps, duration_limit or evaluation.DURATION_LIMITS)
        details["durations"] = {name: scores_of(members) for name, members in groups.items()}
    each = {f"split_{n}": scores_of(list(tallies.values())) for n, tallies in splits.items()}
    overall = mean_scores(each.values())
    if as_json:
        print(json.dumps(overall | details))
    else:
        show_scores(*details.values(), each | {"mean": overall} if split == ALL_SPLITS else each)
