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
    multiples = steps / steps[steps <= 1.5 * np.median(steps[steps > 0])].mean()
    count = max(int(multiples.round().sum()), len(steps))  # a rounded clock may repeat a time
    is_whole, stretches = np.abs(multiples - multiples.round()) < 0.4, 1 + is_pause.sum()
    skipped = count - len(steps)
    if is_whole.all() and skipped <= len(steps):
        return Pace(_roundest(count, span, min(0.25 * stretches, count / 200)), skipped, times)
    # Otherwise rows were stamped as they arrived, late or in bursts. Only slight jitter lets skips show.
    if is_whole.mean() < 0.98 or not len(steps) / 500 < skipped <= len(steps):
        count, skipped = len(steps), 0
    delay = 2 * np.quantile(steps, 0.99)
    rate = _roundest(count, span, min(delay * count / span * stretches, count * SAME_RATE))
    if skipped:
        return Pace(rate, skipped, times)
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
