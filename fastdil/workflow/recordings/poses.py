"""Features of tracked points that do not depend on where the animals are, or which way they face."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastdil.workflow.data.record import Preparation
from fastdil.workflow.recordings.points import (
    find_points,
    follow_animals,
    mark_undetected,
    place_unseen,
)
from fastdil.workflow.recordings.sampling import resampled
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.reporting import InputError

MOST_POINTS = 10  # of an animal, as the distances grow with the square of their number

# Added before the logarithm, in units of the body's size, so that the tracker's noise does not dominate.
_LEAST_DISTANCE, _LEAST_STEP = 0.1, 0.02


def spread_out(points: Sequence[str]) -> list[str]:
    """At most `MOST_POINTS`, at even places in the list."""
    places = np.linspace(0, len(points) - 1, min(len(points), MOST_POINTS))
    return [points[round(place)] for place in places]


def landmarks_of(preparation: Preparation) -> list[str]:
    """The points that belong to no animal."""
    owned = {name for names in preparation.animals for name in names}
    return spread_out([name for name in find_points(preparation.columns) if name not in owned])


def other_columns(preparation: Preparation) -> list[int]:
    """Those that belong to no point."""
    used = {c for point in find_points(preparation.columns).values() for c in point.columns}
    return [c for c in range(len(preparation.columns)) if c not in used]


def pose_features(
    path: Path, columns: np.ndarray, timeline: Timeline, rate: float, preparation: Preparation
) -> np.ndarray:
    """From a table's (D,N) columns, whose rows come at `rate`. Columns of no point follow as they are."""
    points, is_raw = find_points(preparation.columns), preparation.poses == "raw"
    animals = [[points[name] for name in spread_out(names)] for names in preparation.animals]
    every, columns = list(points.values()), columns.copy()
    mark_undetected(columns, every, drop_unlikely=not is_raw)
    if np.isnan(columns[[point.axes for point in every]]).all():
        raise InputError(f"{path}: no point was detected in any row")
    if len(animals) > 1 and not is_raw and not preparation.identities:
        follow_animals(columns, animals)
    is_seen = ~np.isnan(columns[[point.axes[0] for point in every]])
    for own in [*animals, every]:
        place_unseen(columns, own)
    frames, sureness = resampled(columns, timeline), resampled(is_seen.astype(float), timeline)
    is_skipped = _skipped_frames(timeline, rate)
    for point, row in zip(every, sureness, strict=True):
        row[:] = np.where(is_skipped, 0, row if point.likelihood is None else frames[point.likelihood])
        if point.likelihood is not None:
            frames[point.likelihood] = row
    if is_raw:
        return frames
    bodies = frames[[[point.axes for point in animal] for animal in animals]]
    likelihoods = sureness[[[every.index(point) for point in animal] for animal in animals]]
    landmarks = [frames[points[name].axes] for name in landmarks_of(preparation)]
    each = np.concatenate(
        [likelihoods, *_of_each_animal(bodies, landmarks, preparation.poses == "position")], 1
    )
    # The least and the greatest value over the animals are the same in whatever order those come.
    pooled = each if len(each) == 1 or preparation.identities else (each.min(0), each.max(0))
    return np.concatenate([*pooled, frames[other_columns(preparation)]], dtype=np.float32)


def _of_each_animal(
    bodies: np.ndarray, landmarks: Sequence[np.ndarray], with_position: bool
) -> Iterator[np.ndarray]:
    """Groups of (animals,features,T), from (animals,points,axes,T) and each landmark's (axes,T)."""
    count, points = bodies.shape[:2]
    first, second = np.triu_indices(points, 1)
    groups = [_length(bodies[:, first] - bodies[:, second])]
    if count > 1:
        first, second = np.triu_indices(points)
        groups.append(_length(bodies[:, first] - _neighbours(bodies)[:, second]))
    groups += [_length(bodies - landmark).min(1, keepdims=True) for landmark in landmarks]
    # With the body's size as the unit, the camera's distance and resolution do not matter.
    size = next((float(np.median(group[group > 0])) for group in groups if group.any()), 1)
    yield from (np.log(group / size + _LEAST_DISTANCE) for group in groups)
    yield np.log(_length(np.diff(bodies, prepend=bodies[..., :1])) / size + _LEAST_STEP)
    if with_position:
        yield from (bodies.mean(1), bodies[:, 0])


def _neighbours(bodies: np.ndarray) -> np.ndarray:
    """For each animal and frame, the points of the nearest other animal."""
    middles = bodies.mean(1)
    distances = _length(middles[:, None] - middles)
    distances[np.diag_indices(len(bodies))] = np.inf
    return np.take_along_axis(bodies, distances.argmin(1)[:, None, None], 0)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-2)


def _skipped_frames(timeline: Timeline, rate: float) -> np.ndarray:
    """Which frames have no row, as some trackers write none where they detect nothing."""
    starts, clock = timeline.edges[:-1], timeline.clock
    middles = clock.seconds(np.arange(timeline.frames) + 0.5)
    since_last_row = middles - starts[np.searchsorted(starts, middles, "right") - 1]
    return since_last_row > max(1.25 / rate, 1 / clock.fps)
