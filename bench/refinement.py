"""What refinement does to the scores, beside moving averages and on shifted boundaries.

    python -m bench.refinement data HAPT OUT
    python -m bench.refinement score DATA REFINED_RUN... [--split N] [--asrf RUN]

`data` writes OUT/harder and OUT/generated. Their split 2 has the training videos of split 1, and tests on
videos that are in neither part of split 1: use it to choose, and split 1 only to report. With `--asrf`, that
run's boundaries also vote, as in the paper's best row.
"""

import argparse
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import uniform_filter1d
from scipy.signal import lfilter
from torch import Tensor

import fastdil
from fastdil.asrf import vote
from fastdil.intervals import Runs, runs_of
from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.data.videos import load_split
from fastdil.workflow.evaluation import background_indices
from fastdil.workflow.files import write_text
from fastdil.workflow.models import recipe_for
from fastdil.workflow.refinement import shifted
from fastdil.workflow.segmenter import Segmenter

WINDOWS = (3, 5, 9, 15, 25, 51, 101, 201, 401)  # of the moving averages, in frames
SHORT = 10  # frames

Videos = dict[str, tuple[np.ndarray, np.ndarray]]  # (D,T) features and (T,) labels


def write_harder(hapt: DataFolder, out: Path) -> None:
    """Seven training subjects in place of 21, no gyroscope, and noise of half a deviation."""
    random, split, videos = np.random.default_rng(0), load_split(hapt, 1, 1), {}
    for video in (*split.train, *split.test):
        x = video.features.read(1)[np.arange(24) % 6 < 3]
        videos[video.name] = x + 0.5 * random.normal(size=x.shape), video.labels
    write_folder(out, hapt.classes, videos, 14, len(split.train))


def write_generated(out: Path) -> None:
    """Eight segments a video, log-uniform from 3 to 3,000 frames, in no order, under noise and drift."""
    random, videos, memory = np.random.default_rng(0), {}, 0.98
    looks, sizes = random.normal(size=(16, 8)), np.geomspace(3, 3000, 10_000).round().astype(int)
    for index in range(64):
        labels = np.repeat(random.integers(1, 8, 8).cumsum() % 8, sizes[random.integers(len(sizes), size=8)])
        noise, steps = random.normal(size=(2, 16, len(labels)))
        drift = lfilter([(1 - memory**2) ** 0.5], [1, -memory], steps)
        videos[f"video_{index:02}"] = 0.6 * looks[:, labels] + noise + 0.7 * drift, labels
    write_folder(out, [f"class_{index}" for index in range(8)], videos, 16, 40)


def write_folder(out: Path, classes: Sequence[str], videos: Videos, train_end: int, test_start: int) -> None:
    (out / "features").mkdir(parents=True)
    data, names = DataFolder(out), list(videos)
    write_text(data.mapping, "".join(f"{index} {name}\n" for index, name in enumerate(classes)))
    for name, (x, labels) in videos.items():
        np.save(data.features_path(name), np.ascontiguousarray(x, np.float32))
        write_text(data.labels_path(name), "".join(f"{classes[label]}\n" for label in labels))
    for split, test in ((1, names[test_start:]), (2, names[train_end:test_start])):
        for part, listed in (("train", names[:train_end]), ("test", test)):
            write_text(data.bundle_path(part, split), "".join(f"{name}.txt\n" for name in listed))


def labels_of(runs: Runs) -> np.ndarray:
    return runs.labels.repeat(runs.ends - runs.starts)


@torch.no_grad()
def variants(segmenter: Segmenter, asrf: Segmenter | None, x: Tensor) -> Iterator[tuple[str, np.ndarray]]:
    """One video's labels, made in each of the ways that are compared."""
    refiner, outputs = segmenter.refiner, recipe_for(segmenter.run.settings).outputs(segmenter.backbone, x)
    assert refiner is not None
    probabilities = outputs.stages[-1, 0].softmax(0).numpy()
    yield "backbone", probabilities.argmax(0)
    if asrf:
        boundaries, shares = asrf.backbone(x)[1], refiner.shares(outputs.features, outputs.stages)[1]
        yield "backbone with boundaries", vote(outputs.stages[-1], boundaries)[0].numpy()
        yield "refined with boundaries", vote(shares.log(), boundaries)[0].numpy()
    for window in WINDOWS:
        yield f"average of {window}", uniform_filter1d(probabilities, window, mode="nearest").argmax(0)
    draft = runs_of(probabilities.argmax(0))
    moved = labels_of(shifted(draft))
    yield "shifted", moved
    yield "refined", refiner.predict(outputs.features, outputs.stages)[0].numpy()
    # Shifted labels have no logits that the frame head's could be mixed with.
    refiner = copy.copy(refiner)
    refiner.backbone_share = 0.0
    for prefix, labels in (("", labels_of(draft)), ("shifted, ", moved)):
        logits = F.one_hot(torch.from_numpy(labels), len(probabilities)).T[None].float()
        yield f"{prefix}unmixed", refiner.predict(outputs.features, logits)[0].numpy()
        segments, classes, _ = refiner(outputs.features, logits)
        yield (
            f"{prefix}unmixed with offsets of 0",
            labels_of(segments.runs[0]._replace(labels=classes.argmax(1).numpy())),
        )


def report(data: DataFolder, folder: Path, split: int, asrf: Segmenter | None = None) -> None:
    torch.manual_seed(0)
    segmenter, videos = fastdil.load_run(folder), load_split(data, split, 1).test
    found = [
        dict(variants(segmenter, asrf, torch.tensor(video.features.read(1))[None].float()))
        for video in videos
    ]
    truth, background = [video.labels for video in videos], background_indices(data, segmenter.run.background)
    scores = {
        name: fastdil.score([one[name] for one in found], truth, background=background) for name in found[0]
    }
    averages = [scores.pop(f"average of {window}") for window in WINDOWS]
    scores["best average, for each score"] = {key: max(one[key] for one in averages) for key in averages[0]}
    print(folder)
    for name, row in scores.items():
        print(f"  {name:38}" + "  ".join(f"{key} {value:6.2f}" for key, value in row.items()))

    # Of the errors that shifting adds, those that are left after refinement, which also changes others.
    accuracy = {name: row["Acc"] for name, row in scores.items()}
    for name in ("unmixed", "unmixed with offsets of 0"):
        left = (accuracy[name] - accuracy[f"shifted, {name}"]) / (accuracy["backbone"] - accuracy["shifted"])
        print(f"  {name}: removes {1 - left:.0%} of the errors that shifting adds")

    fates = [fate for one, labels in zip(found, truth, strict=True) for fate in short_fates(one, labels)]
    for kind in ("true", "spurious"):
        kept = [survived for its_kind, survived in fates if its_kind == kind]
        print(f"  {sum(kept)} of {len(kept)} {kind} segments of up to {SHORT} frames survive")


def short_fates(found: dict[str, np.ndarray], truth: np.ndarray) -> Iterator[tuple[str, bool]]:
    """Short segments, either true and found by the backbone or made up by it, and whether each is left."""
    draft, refined = found["backbone"], found["refined"]
    for kind, source, other in (("true", truth, draft), ("spurious", draft, truth)):
        for start, end, label in zip(*runs_of(source), strict=True):
            if end - start <= SHORT and (label in other[start:end]) == (kind == "true"):
                yield kind, label in refined[start:end]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=("data", "score"))
    parser.add_argument("data", type=DataFolder)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--split", type=int, default=1)
    parser.add_argument("--asrf", type=fastdil.load_run)
    arguments = parser.parse_args()
    for folder in arguments.folders:
        if arguments.command == "data":
            write_harder(arguments.data, folder / "harder")
            write_generated(folder / "generated")
        else:
            report(arguments.data, folder, arguments.split, arguments.asrf)


if __name__ == "__main__":
    main()
