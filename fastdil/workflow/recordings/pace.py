"""The rate of a table's rows, from times that may be rounded, jitter, skip rows or pause."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

SAME_RATE = 0.02  # two devices' clocks differ by less than this share

# A gap is a pause if it is longer than both of these. Shorter ones are interpolated.
_PAUSE_SECONDS, _PAUSE_ROWS = 2.0, 10


class Pace(NamedTuple):
    rate: float  # rows in a unit of time
    skipped_rows: int  # outside the pauses
    times: np.ndarray  # without the jitter


def longest_gap(step: float) -> float:
    """The longest that is no pause, among rows that are `step` seconds apart."""
    return max(_PAUSE_SECONDS, _PAUSE_ROWS * step)


def pace_of(times: np.ndarray) -> Pace:
    """For times that never fall, and mostly rise."""
    steps = np.diff(times)
    is_pause = steps > longest_gap(np.quantile(steps, 0.9, method="lower"))
    steps = steps[~is_pause]
    span = float(steps.sum())
    # A steady clock takes whole multiples of its usual step, and the longer ones skip rows.
    multiples = steps / steps[steps <= 1.5 * np.median(steps)].mean()
    count = int(multiples.round().sum())
    if np.mean(np.abs(multiples - multiples.round()) < 0.3) >= 0.99 and count <= 2 * len(steps):
        rounding = min(0.25 * (1 + is_pause.sum()), count / 200)
        return Pace(_roundest(count, span, rounding), max(count - len(steps), 0), times)
    # Otherwise the rows were stamped as they arrived, some late or in bursts, and only their number counts.
    delay, count = 2 * np.quantile(steps, 0.99), len(steps)
    rate = _roundest(count, span, min(delay * count / span * (1 + is_pause.sum()), count * SAME_RATE))
    evened = times.copy()
    for start, end in pairwise([0, *np.flatnonzero(is_pause) + 1, len(times)]):
        even = times[start] + np.arange(end - start) / rate
        if np.abs(even - times[start:end]).max() <= delay:
            evened[start:end] = even
    return Pace(rate, 0, evened)


def _roundest(count: int, span: float, error: float) -> float:
    """The rate of fewest digits that gives `count` rows in `span`, to within `error` rows."""
    rates = (float(f"{count / span:.{digits}g}") for digits in range(1, 16))
    return next(rate for rate in rates if abs(rate * span - count) < error)


def rises_evenly(values: np.ndarray) -> bool:
    steps = np.diff(values)
    if len(steps) < 2 or not (steps > 0).all():
        return False
    return bool(np.mean(np.abs(steps / np.median(steps) - 1) < 0.4) > 0.9)
