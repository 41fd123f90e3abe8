"""Divides recordings into the folds of a cross-validation."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Mapping

from fastdil.workflow.recordings.annotation import Annotation
from fastdil.workflow.recordings.sources import name_key
from fastdil.workflow.reporting import InputError, listed, log


def find_groups(
    recordings: Collection[str], annotations: Mapping[str, Annotation], group_by: str | None
) -> dict[str, str]:
    """Each recording's value in a column of the labels, or the part of its id that a pattern finds."""
    if not group_by:
        return {name: name for name in recordings}
    cells = {name: annotation.values_of(group_by) for name, annotation in annotations.items()}
    in_column = any(values is not None for values in cells.values())
    groups = {}
    for name in recordings:
        if in_column:
            values = sorted(set(map(name_key, cells.get(name) or ())) - {""})
            if len(values) != 1:
                raise InputError(
                    f"--group-by: {name} needs one {group_by!r}, but has {listed(values) or 'none'}"
                )
            groups[name] = values[0]
        else:
            groups[name] = _part_of(name, group_by)
    if len(set(groups.values())) == 1 < len(groups):
        raise InputError(
            f"--group-by {group_by!r} puts all recordings in one group, which leaves none to test"
        )
    return groups


def _part_of(name: str, pattern: str) -> str:
    try:
        match = re.search(pattern, name)
    except re.error as error:
        raise InputError(
            f"--group-by {pattern!r} is no column of the labels, nor a pattern: {error}"
        ) from None
    if not match:
        raise InputError(
            f"--group-by {pattern!r} is no column of the labels, nor a pattern that {name} matches"
        )
    return match[match.lastindex or 0]


def assign_folds(groups: Mapping[str, str], count: int, earlier: Mapping[str, int]) -> dict[str, int]:
    """Each recording's fold, from 1. Those in `earlier` stay where they were, if the groups allow that."""
    sizes = Counter(groups.values())
    if len(sizes) < count:
        outcome = f"there are {len(sizes)} folds" if len(sizes) > 1 else "there is no test set"
        log.warning(f"too few recordings or groups for {count} folds, so {outcome}")
        count = len(sizes)
    placed = {groups[name]: fold for name, fold in earlier.items()}
    if len(set(earlier.values())) != count or any(
        placed[groups[name]] != fold for name, fold in earlier.items()
    ):
        placed = {}
    if earlier and not placed:
        log.warning("the folds or groups have changed, so the recordings are divided anew; train new runs")
    loads = dict.fromkeys(range(1, count + 1), 0)
    # Large groups go first, and the rest in an order that has nothing to do with how files are numbered.
    for group in sorted(
        sizes, key=lambda one: (one not in placed, -sizes[one], zlib.crc32(one.encode()), one)
    ):
        loads[placed.setdefault(group, min(loads, key=loads.__getitem__))] += sizes[group]
    return {name: placed[group] for name, group in groups.items()}
