import re
import runpy
import sys
from pathlib import Path

import numpy as np


def accuracies(capsys, monkeypatch, data, epochs):
    monkeypatch.setattr(sys, "argv", ["train.py", str(data), str(epochs)])
    runpy.run_path(Path(__file__).parents[1] / "examples/train.py")
    return [float(value) for value in re.findall(r"F1@50 .*Acc ([\d.]+)", capsys.readouterr().out)]


def test_it_learns_real_data_in_ten_epochs(capsys, monkeypatch, shared):
    assert accuracies(capsys, monkeypatch, shared / "data/hapt", 10)[9] >= 92


def test_it_learns_a_generated_video(capsys, monkeypatch, tmp_path):
    labels = np.arange(60) // 20 % 2
    for folder in ("features", "groundTruth", "splits"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "features/a.npy", np.eye(2)[labels].T)
    (tmp_path / "groundTruth/a.txt").write_text("\n".join(["cut", "mix"][label] for label in labels))
    (tmp_path / "mapping.txt").write_text("0 cut\n1 mix\n")
    for split in ("train", "test"):
        (tmp_path / f"splits/{split}.split1.bundle").write_text("a.txt\n")
    assert accuracies(capsys, monkeypatch, tmp_path, 40)[-1] > 95
