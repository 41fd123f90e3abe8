"""Chooses training videos to hold out: for validation, and for each of the refiner's folds.

The videos of one group, such as one subject, stay together. Otherwise neighbours in the bundle do, because
they tend to share a subject.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.data.labels import canonical
from fastdil.workflow.data.record import read_groups
from fastdil.workflow.reporting import InputError, listed, log


def groups_of(data: DataFolder, videos: Sequence[str]) -> dict[str, str]:
    """The group of each video that `prepare --group-by` gave one."""
    groups = {canonical(name): group for name, group in read_groups(data.path).items()}
    return {name: groups[canonical(name)] for name in videos if canonical(name) in groups}


def validation_videos(data: DataFolder, split: int, choice: str | None) -> list[str]:
    """`choice` is a share of the training videos, a bundle's path, or <name> in <name>.split<n>.bundle."""
    if choice is None:
        return []
    videos = data.videos("train", split)
    try:
        share = float(choice)
    except ValueError:
        return _listed_videos(data, split, choice, videos)
    if not 0 < share < 1:
        raise InputError(f"--validation must be above 0 and below 1, or name a bundle, got {choice}")
    _, *others = _grouped(videos, groups_of(data, videos))
    if not others:
        raise InputError("--validation leaves no video to train on, as there is only one video or group")
    sizes = np.cumsum([len(group) for group in reversed(others)])
    count = 1 + int(np.abs(sizes - round(share * len(videos))).argmin())
    return [name for group in others[-count:] for name in group]


def _listed_videos(data: DataFolder, split: int, choice: str, training: Sequence[str]) -> list[str]:
    places = data.bundle_path(choice, split), Path(choice), data.path / choice, data.path / "splits" / choice
    if not (path := next(filter(Path.is_file, places), None)):
        raise InputError(f"--validation {choice}: neither a share, such as 0.2, nor a bundle")
    videos = data.read_bundle(path)
    rest = [name for name in training if name not in videos]
    if shared := sorted({*groups_of(data, videos).values()} & {*groups_of(data, rest).values()}):
        log.warning(f"{path}: the groups {listed(shared)} also train, so validation scores will be too high")
    return videos


def fold_videos(videos: Sequence[str], groups: Mapping[str, str], count: int) -> list[list[str]]:
    """What each fold holds out. There are fewer than `count` if the groups are fewer."""
    members = _grouped(videos, groups)
    if len(members) == 1:
        log.warning("all training videos are of one group, so the refiner's folds must divide it")
        members = _grouped(videos, {})
    parts = np.array_split(np.arange(len(members)), min(count, len(members)))
    return [[name for index in part for name in members[index]] for part in parts]


def _grouped(videos: Sequence[str], groups: Mapping[str, str]) -> list[list[str]]:
    members = defaultdict(list)
    for name in videos:
        members[name in groups, groups.get(name, name)].append(name)
    return list(members.values())
