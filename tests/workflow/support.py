"""A tiny data folder, and ways to run commands on it."""

import shutil
from pathlib import Path

import numpy as np
import torch

from fastdil.workflow.fitting import trainer

CLASSES = ["background", "cut", "mélanger", "pour"]
FEATURE_DIM = 6
FRAMES = {"a": 60, "b.v1.2": 75, "c": 90, "d": 64, "e": 81, "x": 70, "y.take.2": 95}
TRAIN, TEST = list(FRAMES)[:5], list(FRAMES)[5:]
TINY = {"layers": 3, "later_layers": 2, "stages": 2, "width": 8, "epochs": 2, "device": "cpu"}
TINY_REFINER = {"width": 8, "frame_width": 4, "folds": 2, "epochs": 2, "device": "cpu"}
STORED = Path(__file__).parent / "stored"


def as_flags(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


TINY_FLAGS = as_flags(TINY)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_data(path):
    """Features are exact in float16. Split 2 tests on `a` and `c`."""
    random = np.random.RandomState(0)  # its stream never changes, and the stored runs rely on that
    looks = random.normal(size=(FEATURE_DIM, len(CLASSES)))
    (path / "features").mkdir(parents=True)
    write_lines(path / "mapping.txt", [f"{index} {name}" for index, name in enumerate(CLASSES)])
    for name, frames in FRAMES.items():
        labels = np.array([0, *1 + random.permutation(3), 0])[np.arange(frames) * 5 // frames]
        features = looks[:, labels] + 0.7 * random.normal(size=(FEATURE_DIM, frames))
        np.save(path / "features" / f"{name}.npy", features.astype(np.float16).astype(np.float32, order="C"))
        write_lines(path / "groundTruth" / f"{name}.txt", [CLASSES[label] for label in labels])
    for split, test in ((1, TEST), (2, ["a", "c"])):
        for part, names in (("test", test), ("train", [name for name in FRAMES if name not in test])):
            write_lines(path / "splits" / f"{part}.split{split}.bundle", [f"{name}.txt" for name in names])
    return path


def edit_text(paths, change):
    for path in paths:
        path.write_bytes(change(path.read_text(encoding="utf-8")).encode())


def edit_features(paths, change):
    for path in paths:
        np.save(path, change(np.load(path)))


def poison(path, value=np.nan, frame=8):
    edit_features([path], lambda x: np.where(np.arange(x.shape[1]) == frame, value, x))


def copy_folder(source, destination):
    return Path(shutil.copytree(source, destination))


def contents(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"
    }


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def assert_same_weights(run, other):
    torch.testing.assert_close(checkpoint(run)["model"], checkpoint(other)["model"], rtol=0, atol=0)


def predicted_names(path):
    header, names = path.read_text(encoding="utf-8").split("\n")
    assert header == "### Frame level recognition: ###"
    return names.split(" ")


def interrupt_write(monkeypatch, number):
    """Stops the program just before its `number`th finished file would take its place."""
    replace, calls = Path.replace, []

    def interrupted(source, destination):
        calls.append(destination)
        if len(calls) == number:
            raise KeyboardInterrupt
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", interrupted)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)


def last_logits(model, data, step=1):
    x = torch.from_numpy(np.load(data / "features" / "y.take.2.npy"))[None, :, ::step]
    with torch.no_grad():
        return model.eval()(x).flatten(0, -3)[-1]


def saved(model, path, prefix=""):
    with torch.no_grad():  # large enough that the labels depend on every layer
        for name, parameter in model.named_parameters():
            parameter *= 3 if name.endswith("weight") else 0.1
    torch.save({prefix + key: value for key, value in model.state_dict().items()}, path)
    return path


def assert_labels_of(model, data, out):
    assert predicted_names(out / "y.take.2") == [
        CLASSES[label] for label in last_logits(model, data).argmax(0)
    ]
