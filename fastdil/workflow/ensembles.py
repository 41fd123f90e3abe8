"""Which of a cross-validation's runs label a recording."""

import copy
from collections.abc import Collection, Sequence
from functools import cache
from itertools import product
from pathlib import Path

from fastdil.workflow import runs
from fastdil.workflow.data.folder import splits_in
from fastdil.workflow.data.labels import canonical
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.segmenter import Segmenter, load_run


def load_runs(model: Path, split: int | None) -> list[Segmenter]:
    """One, or all that a cross-validation holds."""
    splits: Sequence[int | None] = splits_in(model) if split is None else []
    first, *others = (load_run(runs.find_run(model, number)) for number in splits or [split])
    for other, name in product(others, ("classes", "feature_dim", "sampling", "preparation")):
        if getattr(first.run, name) != getattr(other.run, name):
            raise InputError(f"{model}: its splits differ in their {name}; choose one with --split")
    return [first, *others]


def choose_segmenters(
    model: Path, segmenters: Sequence[Segmenter], videos: Collection[str]
) -> dict[str, Segmenter]:
    """For each video, the splits that test it, or else those that never saw it, joined into one."""
    tested = [set(map(canonical, one.run.test_videos)) for one in segmenters]
    trained = [set(map(canonical, one.run.train_videos)) for one in segmenters]
    if seen := sorted(set.intersection(set(map(canonical, videos)), *trained)):
        log.warning(f"{model} was trained on {len(seen)} videos with these names, such as {seen[0]}")

    @cache
    def joined(first: int, *others: int) -> Segmenter:
        segmenter = copy.copy(segmenters[first])
        segmenter.peers = [segmenters[index] for index in others]
        return segmenter

    def choose(video: str) -> Segmenter:
        every = range(len(segmenters))
        testing, unseeing = (
            [i for i in every if video in tested[i]],
            [i for i in every if video not in trained[i]],
        )
        return joined(*testing or unseeing or every)

    chosen = {video: choose(canonical(video)) for video in videos}
    if len(segmenters) > 1:
        averaged = sum(bool(one.peers) for one in chosen.values())
        log.warning(
            f"{model} holds {len(segmenters)} splits: {len(chosen) - averaged} recordings are labelled by "
            f"the split that held them out, and {averaged} by the splits' mean; --split N uses only one"
        )
    return chosen
