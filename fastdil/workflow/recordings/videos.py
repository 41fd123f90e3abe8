"""A video's pictures, at even times and the way up that a player shows them."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from fastdil.workflow.data.record import Clock
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.reporting import InputError

_MOST_FRAMES_PER_PICTURE = 1000
_MOST_SECONDS_MISSING = 1.0
# Cameras write titles that are not UTF-8. PyAV takes those by default from 19 on, which Python 3.10 lacks.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def read_timeline(path: Path, fps: float) -> Timeline:
    """From the packets' timestamps, which takes no decoding."""
    with _opened(path) as (container, stream):
        rate = float(stream.guessed_rate or stream.average_rate or fps)
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        ticks = ((p.pts if _has_timestamps(container) else p.dts, p.duration) for p in packets)
        stamps = np.fromiter(chain.from_iterable(ticks), np.float64).reshape(-1, 2) * float(stream.time_base)
        if not len(stamps):
            raise InputError(f"{path}: holds no pictures")
        if not np.isnan(stamps[:, 0]).any():
            starts = np.sort(stamps[:, 0]) - _origin(container)
            end = starts[-1] + (np.nan_to_num(stamps[stamps[:, 0].argmax(), 1]) or 1 / rate)
        else:
            starts, end = np.arange(len(stamps)) / rate, len(stamps) / rate
        stated = float((stream.duration or 0) * stream.time_base)
    if end < stated - _MOST_SECONDS_MISSING and len(stamps) < stream.frames:
        raise InputError(f"{path}: is cut short: it ends after {end:.1f} of its {stated:.1f} seconds")
    if end * fps > _MOST_FRAMES_PER_PICTURE * len(starts):
        raise InputError(
            f"{path}: its {len(starts)} pictures would become {end * fps:.0f} frames; lower --fps"
        )
    return Timeline(max(round(end * fps), 1), Clock(0.0, fps), True, np.append(starts, end))


def read_pictures(path: Path, timeline: Timeline, size: tuple[int, int]) -> Generator[tuple[np.ndarray, int]]:
    """The (height,width,3) pictures on show in the middle of each frame, and for how many frames each is."""
    scaler, done, shown = VideoReformatter(), 0, None

    def picture(frame: Any) -> np.ndarray:
        height, width = size[::-1] if swapped else size
        pixels = scaler.reformat(frame, width, height, "rgb24", interpolation="AREA").to_ndarray()
        return (pixels.swapaxes(0, 1) if swapped else pixels)[::row_step, ::column_step]

    with _opened(path) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        origin, timed, time = _origin(container), _has_timestamps(container), 0.0
        for index, frame in enumerate(container.decode(stream)):
            in_order = timeline.edges[min(index, len(timeline.edges) - 1)]
            time = frame.time - origin if timed and frame.time is not None else in_order
            if shown is None:
                swapped, row_step, column_step = _orientation(frame)
            elif (until := min(int(timeline.clock.nearest_frames(np.array(time))), timeline.frames)) > done:
                yield picture(shown), until - done
                done = until
            shown = frame
        if shown is None or time < timeline.edges[-2] - _MOST_SECONDS_MISSING:
            raise InputError(
                f"{path}: is damaged: only {time:.1f} of {timeline.end:.1f} seconds can be decoded"
            )
        if done < timeline.frames:
            yield picture(shown), timeline.frames - done


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        # A name such as 'rtp:1.mp4', or a playlist in a video's place, must not make FFmpeg connect.
        options = {"protocol_whitelist": "file"}
        with av.open(str(path.absolute()), options=options, **_LENIENT) as container:
            stream = container.streams.best("video")
            if stream is None:
                raise InputError(f"{path}: holds no video")
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"{path}: cannot be read as a video: {error.strerror}") from None


def _has_timestamps(container: Any) -> bool:
    """AVI has only slots of time, which its pictures fill in the order in which they are shown."""
    return container.format.name != "avi"


def _origin(container: Any) -> float:
    """A player's clock starts with the earliest stream."""
    return (container.start_time or 0) / av.time_base


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether a player swaps the axes, and then its direction along the rows and the columns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    # The pixel (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swapped = abs(b) > abs(a)
    down, right = (b, c) if swapped else (d, a)
    return swapped, -1 if down < 0 else 1, -1 if right < 0 else 1
