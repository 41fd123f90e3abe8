"""Small recordings and labels, as files."""

from fractions import Fraction
from itertools import groupby

import av
import numpy as np
import pandas as pd

from fastdil.intervals import runs_of
from fastdil.workflow.preparation import prepare

INTERVALS = "recording,start,end,label\na,0.2,0.5,sit down\na,0.5,0.8,walk\nb,0,1,walk\n"
RUNS_OF_A = [("background", 2), ("sit_down", 3), ("walk", 3), ("background", 2)]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def sensor_table(rows=10, fps=10, start=0):
    return "time,x,y\n" + "".join(f"{start + i / fps:.6f},{i % 3},{-i / 2}\n" for i in range(rows))


class Lab:
    """A folder of recordings, at first the tables `a` and `b` of one second, and their labels."""

    def __init__(self, path):
        self.path, self.recordings, self.out = path, path / "recordings", path / "data"
        self.labels = write(path / "labels.csv", INTERVALS)
        for name in "ab":
            write(self.recordings / f"{name}.csv", sensor_table())

    def empty(self):
        for file in self.recordings.iterdir():
            file.unlink()

    def prepare(self, labels=None, **options):
        if labels is not None:
            write(self.labels, labels)
        return prepare(self.recordings, self.labels, self.out, **options)

    def runs(self, name="a"):
        lines = (self.out / "groundTruth" / f"{name}.txt").read_text(encoding="utf-8").splitlines()
        return [(label, len(list(frames))) for label, frames in groupby(lines)]

    def features(self, name="a"):
        return np.load(self.out / "features" / f"{name}.npy")

    def bundle(self, part, split):
        return (self.out / "splits" / f"{part}.split{split}.bundle").read_text().replace(".txt", "").split()

    def snapshot(self):
        return {path: path.is_file() and path.read_bytes() for path in self.path.rglob("*")}


def write_video(path, pictures, *, fps=10, times=None, rotation=0, mirrored=False, codec="libx264"):
    """`times` are when each picture is shown, in seconds, for a variable rate."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps)
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for index, picture in enumerate(pictures):
            if not index:
                stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts = index if times is None else round(1000 * times[index])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def greys(levels):
    return [np.full((32, 48, 3), level, np.uint8) for level in levels]


def write_hapt_as_tables(hapt, recordings, labels, every=1):
    """A time column, columns on scales from 0.01 to 1000, gaps, and intervals with spaces in their names."""
    random, intervals = np.random.default_rng(0), ["recording,start,end,label"]
    scales, offsets = 10 ** random.uniform(-2, 3, 24), random.uniform(-10, 10, 24)
    paths = sorted((hapt / "features").iterdir())[::every]
    for path in paths:
        table = pd.DataFrame((np.load(path).T + offsets) * scales, columns=[f"sensor {i}" for i in range(24)])
        table = table.mask(random.random(table.shape) < 0.01)
        table.insert(0, "time", table.index / 5)
        lost = random.choice(table.index[1:-1], 5)
        write(recordings / f"{path.stem}.csv", table.drop(lost).to_csv(index=False, float_format="%.6g"))
        names = np.array((hapt / "groundTruth" / f"{path.stem}.txt").read_text().split())
        for start, end, name in zip(*runs_of(names), strict=True):
            if name != "background":
                intervals.append(f"{path.stem},{start / 5},{end / 5},{name.replace('_', ' ')}")
    write(labels, "\n".join(intervals))
    return [path.stem for path in paths]
