"""What `prepare` understood, in a few lines for the user to check."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fastdil.workflow.data.labels import UNLABELLED
from fastdil.workflow.data.record import Preparation, Record
from fastdil.workflow.recordings.poses import landmarks_of, other_columns, spread_out
from fastdil.workflow.recordings.tables import Findings
from fastdil.workflow.reporting import listed

_MOST_NAMES = 20


def summary(record: Record, tables: Sequence[Findings], frames: Mapping[str, int]) -> Iterator[str]:
    """`frames` counts those of each class."""
    preparation = record.preparation
    yield f"clock: {_clock(record, tables)}"
    if preparation.kind == "video":
        yield f"features: from {preparation.image_model}" + ", and motion" * preparation.motion
    if tables:
        differences = ", and their differences" * preparation.differences
        yield f"features: {_columns(preparation)}{differences}"
        if left_out := list(dict.fromkeys(name for one in tables for name in one.left_out)):
            yield f"left out: {listed(left_out, _MOST_NAMES)}"
        yield f"filled by interpolating: {_filled(tables)}"
        if paused := [one for one in tables if one.paused_seconds]:
            seconds, names = sum(one.paused_seconds for one in paused), [one.path.name for one in paused]
            yield f"pauses, which stay unlabelled: {seconds:g} s in {listed(names, 3)}"
    total, counts = sum(frames.values()), Counter(frames).most_common()
    shares = [f"{name} {_percent(count, total)}" for name, count in counts if name != UNLABELLED]
    more = f" and {len(shares) - _MOST_NAMES} more" * (len(shares) > _MOST_NAMES)
    unlabelled = f"; unlabelled {_percent(frames[UNLABELLED], total)}" if UNLABELLED in frames else ""
    yield f"classes: {', '.join(shares[:_MOST_NAMES])}{more}{unlabelled}"
    groups = f"of {len(set(record.groups.values()))} groups" if record.groups else "without --group-by"
    yield f"folds: {len(set(record.folds.values()))}, {groups}"


def _clock(record: Record, tables: Sequence[Findings]) -> str:
    preparation, fps = record.preparation, record.preparation.fps
    if preparation.kind == "video":
        return f"the videos' own, sampled at {fps:g} fps"
    columns = " or ".join(list(dict.fromkeys(one.clock for one in tables))[:3]) or "none"
    if fps is None:
        return f"{columns}, and no rate; --fps states it"
    if not preparation.timed and not preparation.row_fps:
        advice = " (to resample, state their true rate with --row-fps)" * bool(tables)
        return f"{columns}; --fps says that {fps:g} rows are a second{advice}"
    rates = sorted({one.rate or fps for one in tables})
    span = f"{rates[0]:g}" + f" to {rates[-1]:g}" * (len(rates) > 1)
    return f"{columns}, {span} rows a second" + f", resampled to {fps:g}" * (rates != [fps])


def _columns(preparation: Preparation) -> str:
    columns, animals = preparation.columns, preparation.animals
    if preparation.poses == "raw":
        return listed(columns, _MOST_NAMES)
    chosen = spread_out(animals[0])
    text = "distances, speeds and likelihoods" + ", and positions," * (preparation.poses == "position")
    text += f" of the points {listed(chosen, _MOST_NAMES)}"
    if len(chosen) < len(animals[0]):
        text += f", but not {listed([name for name in animals[0] if name not in chosen])}"
    if len(animals) > 1:
        alike = "told apart" if preparation.identities else "alike (--identities tells them apart)"
        text += f", in {len(animals)} animals that are {alike}"
    if landmarks := landmarks_of(preparation):
        text += f"; distances to {listed(landmarks)}"
    others = [columns[c] for c in other_columns(preparation)]
    return f"{text}; and {listed(others)}" if others else text


def _filled(tables: Sequence[Findings]) -> str:
    text = f"{_percent(sum(one.filled for one in tables), sum(one.values for one in tables))} of the values"
    worst = max(tables, key=lambda one: one.filled / one.values)
    most = f", at most {_percent(worst.filled, worst.values)} in {worst.path.name}"
    return text + most * bool(worst.filled and len(tables) > 1)


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / whole:.3g}%"
