"""Cross-validates on generated videos whose classes differ only by motion, or only by appearance.

python -m bench.videos OUT [OPTIONS OF PREPARE]
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from scipy.ndimage import gaussian_filter

FPS = 30
CLASSES = {"motion": ["still", "shaking", "travelling"], "appearance": ["disc", "square", "ring"]}


def write_videos(folder: Path, kind: str, count: int, seconds: int, width: int = 320, seed: int = 0) -> Path:
    """One small object, whose motion and shape change independently. Returns the labels of one `kind`."""
    random, rows = np.random.default_rng(seed), ["recording,start,end,label"]
    (folder / "videos").mkdir(parents=True)
    for number in range(count):
        classes = {name: _bouts(random, seconds * FPS) for name in CLASSES}
        with av.open(str(folder / "videos" / f"{number}.mp4"), "w") as container:
            stream = container.add_stream("libx264", FPS, {"preset": "veryfast"})
            stream.codec_context.width, stream.codec_context.height = width, width * 3 // 4
            for picture in _pictures(random, classes["motion"], classes["appearance"], width):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(stream.encode())
        starts = np.flatnonzero(np.diff(classes[kind], prepend=-1))
        for start, end in zip(starts, [*starts[1:], seconds * FPS], strict=True):
            rows.append(f"{number},{start / FPS},{end / FPS},{CLASSES[kind][classes[kind][start]]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def _bouts(random: np.random.Generator, frames: int) -> np.ndarray:
    """Each frame's class, in bouts of one to four seconds."""
    labels = (random.integers(3) + np.cumsum(random.integers(1, 3, frames // FPS))) % 3
    return np.repeat(labels, random.integers(FPS, 4 * FPS, len(labels)))[:frames]


def _pictures(
    random: np.random.Generator, motions: np.ndarray, shapes: np.ndarray, width: int
) -> Iterator[np.ndarray]:
    """Each video has its own ground, colour and pace, and a camera's noise."""
    size, radius = np.array([width * 3 // 4, width]), width // 20
    ground = gaussian_filter(random.normal(size=(*size, 3)), (width / 80, width / 80, 1))
    ground = random.uniform(70, 120) + 15 * ground / ground.std()
    grounds = (ground + random.normal(0, 2, (8, *size, 3))).clip(0, 255).astype(np.uint8)
    y, x = np.mgrid[-radius:radius, -radius:radius] / radius
    masks = [np.hypot(x, y) < 1, np.maximum(abs(x), abs(y)) < 0.85, abs(np.hypot(x, y) - 0.75) < 0.25]
    colour, pace = random.integers(150, 256, 3), random.uniform(0.7, 1.4) * width / 160
    room, heading = size - 2 * radius - 1, random.uniform(0, 7)
    place = random.uniform(0, room)
    for motion, shape in zip(motions, shapes, strict=True):
        heading += random.normal(0, 0.05)
        place += (motion == 2) * pace * np.array([np.sin(heading), np.cos(heading)])
        shaken = place + (motion == 1) * pace * random.normal(size=2)
        top, left = (room - abs(shaken % (2 * room) - room)).astype(int)  # it bounces off the sides
        picture = grounds[random.integers(len(grounds))].copy()
        picture[top : top + 2 * radius, left : left + 2 * radius][masks[shape]] = colour
        yield picture


def main(folder: Path) -> None:
    for kind, seconds in (("motion", 18), ("appearance", 9)):
        labels, data = write_videos(folder / kind, kind, 10, seconds), folder / kind / "data"
        for arguments in (
            [
                "prepare",
                folder / kind / "videos",
                "--labels",
                labels,
                "--out",
                data,
                "--folds",
                3,
                *sys.argv[2:],
            ],
            ["train", data, "--out", folder / kind / "runs", "--split", "all"],
        ):
            subprocess.run([sys.executable, "-m", "fastdil", *map(str, arguments)], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
