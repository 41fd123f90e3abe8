"""Trains MS-TCN++ with the paper's settings on a data folder in the field's standard layout.

`fastdil train` does the same with checkpoints, and checks on the files.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from fastdil import MS_TCN2, SegmentationLoss, TrainStep, freeze, score

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("epochs", type=int, nargs="?", default=50)
arguments = parser.parse_args()

data, epochs = arguments.data, arguments.epochs
device = "cuda" if torch.cuda.is_available() else "cpu"
mapping = [line.split() for line in (data / "mapping.txt").read_text("utf-8-sig").splitlines() if line]
classes = {name: int(index) for index, name in mapping}


def load(part: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The features (1,D,T) and labels (1,T) of each "train" or "test" video of split 1."""
    videos = []
    for name in (data / "splits" / f"{part}.split1.bundle").read_text("utf-8-sig").split():
        features = torch.from_numpy(np.load(data / "features" / f"{Path(name).stem}.npy")).float()
        names = (data / "groundTruth" / name).read_text("utf-8-sig").split()
        labels = torch.tensor([classes[label] for label in names])
        frames = min(features.shape[1], len(labels))
        videos.append((features[None, :, :frames].to(device), labels[None, :frames].to(device)))
    return videos


torch.manual_seed(0)
train, test = load("train"), load("test")
model = MS_TCN2(11, 10, 3, 64, train[0][0].shape[1], len(classes)).to(device)
criterion = SegmentationLoss(smoothing=0.15, tau=4.0)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4, fused=True)
step = TrainStep(model, criterion, optimizer)  # on a GPU, it replays each step as a graph
background = [index for name, index in classes.items() if name == "background"]

for epoch in range(1, epochs + 1):
    model.train()
    for index in torch.randperm(len(train)).tolist():
        step(*train[index])

    frozen = freeze(model)
    predictions = [frozen(features)[-1, 0].argmax(0) for features, _ in test]
    scores = score(predictions, [labels[0] for _, labels in test], background=background)
    print(f"epoch {epoch}:", ", ".join(f"{name} {value:.1f}" for name, value in scores.items()))
