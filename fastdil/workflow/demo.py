"""The whole workflow on a small generated data set."""

from pathlib import Path

import numpy as np

from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.files import PathLike, write_array, write_text
from fastdil.workflow.metrics import Scores
from fastdil.workflow.plotting import plot
from fastdil.workflow.runs.starting import check_free
from fastdil.workflow.training import train

FPS = 15
CLASSES = ("background", "take_cup", "boil_water", "add_tea", "add_coffee", "pour_water", "add_milk", "stir")
TIMELINE = "timeline.png"

_RECIPES = ((1, 2, 3, 5, 7), (2, 1, 4, 5, 6, 7), (1, 4, 2, 5, 7), (2, 1, 3, 5, 6))


def demo(out: PathLike, *, epochs: int = 15, device: str = "auto") -> Scores:
    """Writes a data folder, an MS-TCN++ run and a timeline into `out`, and returns the scores."""
    out = Path(out)
    check_free(out)
    generate_data(out / "data")
    scores = train(out / "data", out / "run", epochs=epochs, device=device)
    plot(out / "data", [out / "run"], out / TIMELINE, names=["MS-TCN++"], fps=FPS)
    return scores


def generate_data(path: Path, train_videos: int = 16, test_videos: int = 4, feature_dim: int = 32) -> None:
    """Videos of about 30 s in which someone makes a drink. No single frame gives its class away."""
    random = np.random.default_rng(0)
    path.mkdir(parents=True, exist_ok=True)
    data = DataFolder(path)
    write_text(data.mapping, "".join(f"{index} {name}\n" for index, name in enumerate(CLASSES)))
    looks = random.normal(size=(feature_dim, len(CLASSES)))
    names = [f"drink_{index:02}" for index in range(train_videos + test_videos)]
    for index, name in enumerate(names):
        steps = [0, *_RECIPES[index % len(_RECIPES)], 0]
        labels = np.repeat(steps, random.integers(2 * FPS, 6 * FPS, len(steps)))
        features = 0.4 * looks[:, labels] + random.normal(size=(feature_dim, len(labels)))
        write_array(data.features_path(name), np.ascontiguousarray(features, np.float32))
        write_text(data.labels_path(name), "".join(f"{CLASSES[label]}\n" for label in labels))
    for part, videos in (("train", names[:train_videos]), ("test", names[train_videos:])):
        write_text(data.bundle_path(part, 1), "".join(f"{video}.txt\n" for video in videos))
