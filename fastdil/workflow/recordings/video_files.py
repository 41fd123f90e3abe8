"""A video's pictures, at even times and the way up that a player shows them."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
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
_MOST_MATROSKA_OVERHEAD = 256  # bytes between two packets; a reader skips more only to get past damage
_PACKET = np.dtype([("start", float), ("duration", float), ("is_key", bool), ("bytes_skipped", int)])
_REENCODE = "to use what a player shows, encode it anew, as with `ffmpeg -i OLD NEW.mp4`"
# Cameras write titles that are not UTF-8. PyAV takes those by default from 19 on, which Python 3.10 lacks.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def read_timeline(path: Path, fps: float) -> Timeline:
    """From the packets' timestamps, which takes no decoding."""
    with _opened(path) as (container, stream):
        rate = float(stream.guessed_rate or stream.average_rate or fps)
        packets, origin = _read_packets(path, container, stream, rate), _origin(container)
        if not np.isnan(packets["start"]).any():
            _check_unbroken(path, container, packets, rate)
            starts = np.sort(packets["start"]) - origin
            end = starts[-1] + (packets["duration"][packets["start"].argmax()] or 1 / rate)
        else:
            starts, end = np.arange(len(packets)) / rate, len(packets) / rate
    if end * fps > _MOST_FRAMES_PER_PICTURE * len(starts):
        raise InputError(
            f"{path}: its {len(starts)} pictures would become {end * fps:.0f} frames; lower --fps"
        )
    return Timeline(max(round(end * fps), 1), Clock(0.0, fps), True, np.append(starts, end))


def _read_packets(path: Path, container: Any, stream: Any, rate: float) -> np.ndarray:
    """Those of the video, in the file's order, provided that the file is as long as its header says."""
    rows, latest, position, skipped, timed = [], 0.0, None, 0, _has_timestamps(container)
    for packet in container.demux(stream, *container.streams.audio, *container.streams.subtitles):
        if not packet.size:
            continue
        tick, ticks = float(packet.time_base), packet.pts if timed else packet.dts
        start, duration = np.nan if ticks is None else ticks * tick, (packet.duration or 0) * tick
        latest = max(latest, start + duration)
        if packet.pos is not None:
            skipped, position = max(skipped, packet.pos - (position or packet.pos)), packet.pos + packet.size
        if packet.stream.index == stream.index and not packet.is_discard:
            rows.append((start, duration, packet.is_keyframe, skipped))
            skipped = 0
    if not rows:
        raise InputError(f"{path}: holds no pictures")
    packets = np.array(rows, _PACKET)
    if not stream.frames:  # then the header knows only the longest stream, which may be the sound
        stated = (container.duration or 0) / av.time_base
    else:
        latest = np.nanmax(packets["start"] + packets["duration"], initial=0)
        ticks = (stream.duration or 0) if timed else stream.frames
        stated = float(ticks * stream.time_base) if len(packets) < stream.frames else 0
    if latest and latest + 2 / rate < stated - min(_MOST_SECONDS_MISSING, stated / 10):
        raise InputError(
            f"{path}: is damaged or cut short: it ends after {latest:.1f} of its {stated:.1f} seconds; "
            f"copy it again or, {_REENCODE}"
        )
    return packets


def _check_unbroken(path: Path, container: Any, packets: np.ndarray, rate: float) -> None:
    """A long wait for the next picture is a variable rate, unless the file shows that data was lost."""
    latest = np.maximum.accumulate(packets["start"])
    jumps = packets["start"][1:] - latest[:-1]
    # Pictures may be stored out of order, but no key picture is shown before one that is stored earlier.
    broken = packets["is_key"][1:] & (jumps < -max(_MOST_SECONDS_MISSING / 2, 2 / rate))
    waits = jumps > max(_MOST_SECONDS_MISSING, 8 / rate)
    if container.format.flags & av.format.Flags.ts_discont.value:  # as in .ts, where the clock may jump
        broken |= waits
    elif "matroska" in container.format.name:
        broken |= waits & (packets["bytes_skipped"][1:] > _MOST_MATROSKA_OVERHEAD)
    if broken.any():
        first = broken.argmax()
        raise InputError(
            f"{path}: its clock jumps by {jumps[first]:+.1f} seconds at {latest[first] - latest[0]:.1f}, "
            f"so it is damaged or joined from several files; {_REENCODE}"
        )


def check_crop(path: Path, crop: Sequence[int], expected: Sequence[int]) -> list[int]:
    """Returns the video's width and height, as a player shows it. They must be the `expected`, if any are."""
    with _opened(path) as (container, stream):
        if (frame := next(container.decode(stream), None)) is None:
            raise InputError(f"{path}: is damaged: no picture can be decoded")
        size = [frame.height, frame.width] if _orientation(frame)[0] else [frame.width, frame.height]
    (x, y, width, height), has = crop, f"{path}: has {size[0]}x{size[1]} pixels"
    if expected and size != list(expected):
        raise InputError(
            f"{has}, but the crop is for videos of {expected[0]}x{expected[1]}; scale it to that"
        )
    if x + width > size[0] or y + height > size[1]:
        raise InputError(f"{has}, but --crop reaches to {x + width}x{y + height}")
    return size


def read_pictures(
    path: Path, timeline: Timeline, size: tuple[int, int], crop: Sequence[int] = ()
) -> Generator[tuple[np.ndarray, int]]:
    """The (height,width,3) pictures on show in the middle of each frame, and for how many frames each is.

    `crop` is the x, y, width and height of the part that is scaled to `size`.
    """
    scaler, converter, done, shown = VideoReformatter(), VideoReformatter(), 0, None

    def upright(frame: Any) -> np.ndarray:
        pixels = frame.to_ndarray()
        return (pixels.swapaxes(0, 1) if swapped else pixels)[::row_step, ::column_step]

    def picture(frame: Any) -> np.ndarray:
        if not crop:
            height, width = size[::-1] if swapped else size
            return upright(scaler.reformat(frame, width, height, "rgb24", interpolation="AREA"))
        x, y, width, height = crop
        part = upright(converter.reformat(frame, format="rgb24"))[y : y + height, x : x + width]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(part), "rgb24")
        return scaler.reformat(frame, *size[::-1], interpolation="AREA").to_ndarray()

    with closing(_timed_frames(path, timeline.edges)) as frames:
        for time, frame in frames:
            if shown is None:
                swapped, row_step, column_step = _orientation(frame)
            elif (until := min(int(timeline.clock.nearest_frames(np.array(time))), timeline.frames)) > done:
                yield picture(shown), until - done
                done = until
            shown = frame
    if done < timeline.frames:
        yield picture(shown), timeline.frames - done


def _timed_frames(path: Path, edges: np.ndarray) -> Generator[tuple[float, Any]]:
    """Each decoded picture and its time. `edges` are when the packets say that pictures are due."""

    def check(time: float, most_missing: float = _MOST_SECONDS_MISSING) -> None:
        if time - due > most_missing:
            raise InputError(
                f"{path}: is damaged: its pictures from {due:.1f} to {time:.1f} seconds cannot be decoded; "
                + _REENCODE
            )

    with _opened(path) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        origin, timed, due = _origin(container), _has_timestamps(container), edges[0]
        for index, frame in enumerate(container.decode(stream)):
            in_order = edges[min(index, len(edges) - 1)]
            time = frame.time - origin if timed and frame.time is not None else in_order
            if not frame.is_corrupt:  # a decoder patches such a picture up from the one before
                check(time)
                due = edges[min(edges.searchsorted(time + 1e-6), len(edges) - 1)]
            yield time, frame
        check(edges[-2])
        if due == edges[0]:
            check(edges[-1], 0)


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
