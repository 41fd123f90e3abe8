"""The workflow on generated features: an epoch of training, a loaded run, and each command as a process."""

import csv
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import fastdil
from bench.case import CHANGING, Probe, Settings
from bench.conversions import with_weights_of
from bench.timing import Lane, median_milliseconds
from bench.workload import MS_TCN2

WARM_EPOCHS, EPOCHS = 3, 6  # the first ones read the files and capture the graphs, and are left out
SMALL = (300, 410, 350, 520, 470, 390)


def write_data(folder: Path, lengths: Sequence[int], tested: int = 0) -> list[tuple[torch.Tensor, ...]]:
    """A data folder whose last `tested` videos are for testing. Returns each video's features and labels."""
    torch.manual_seed(0)
    videos = [MS_TCN2.inputs(frames) for frames in lengths]
    for part in ("features", "groundTruth", "splits"):
        (folder / part).mkdir(parents=True)
    (folder / "mapping.txt").write_text("".join(f"{k} action{k}\n" for k in range(MS_TCN2.classes)))
    for index, (x, target) in enumerate(videos):
        np.save(folder / f"features/video{index}.npy", x[0].numpy())
        labels = "".join(f"action{k}\n" for k in target[0].tolist())
        (folder / f"groundTruth/video{index}.txt").write_text(labels)
        part = "train" if index < len(videos) - tested else "test"
        with (folder / f"splits/{part}.split1.bundle").open("a") as bundle:
            bundle.write(f"video{index}.txt\n")
    return videos


def train(data: Path, run: Path, settings: Settings, epochs: int) -> None:
    with fastdil.use_backend(settings.backend):
        import_module("fastdil.workflow.training").train(data, run, epochs=epochs, device=settings.device)


def epoch(settings: Settings, lengths: Sequence[int] = CHANGING) -> dict[str, float]:
    """A step of `fastdil train`, by its own log, beside `TrainStep` on tensors that are on the device."""
    with TemporaryDirectory() as folder:
        videos = write_data(Path(folder, "data"), lengths)
        train(Path(folder, "data"), Path(folder, "run"), settings, EPOCHS)
        log = list(csv.DictReader(Path(folder, "run/log.csv").read_text().splitlines()))
    whole = 1e3 * statistics.median(float(row["seconds"]) for row in log[WARM_EPOCHS:]) / len(videos)

    model = MS_TCN2.build_fused().to(settings.device)
    step = fastdil.TrainStep(
        model, MS_TCN2.fused_loss(), torch.optim.Adam(model.parameters(), 5e-4, fused=True)
    )
    steps = [partial(step, *(tensor.to(settings.device) for tensor in video)) for video in videos]
    lane = Lane(steps, partial(fastdil.use_backend, settings.backend), torch.device(settings.device))
    with lane.configured():
        seconds = [lane.run(1) for _ in range(EPOCHS)]
    bare = 1e3 * statistics.median(seconds[WARM_EPOCHS:]) / len(videos)
    return {"fastdil train, ms a video": whole, "TrainStep alone, ms a video": bare, "ratio": whole / bare}


def loaded_run(settings: Settings, lengths: Sequence[int] = (450, 7_000)) -> dict[str, float]:
    """`predict` on an array, beside eager PyTorch's way from that array to probabilities and labels."""
    with TemporaryDirectory() as folder:
        write_data(Path(folder, "data"), SMALL[:1])
        train(Path(folder, "data"), Path(folder, "run"), settings, epochs=1)
        start = time.perf_counter()
        run = fastdil.load_run(Path(folder, "run")).to(settings.device)
        figures = {"load_run ms": 1e3 * (time.perf_counter() - start)}
    peer = with_weights_of(run.backbone, MS_TCN2.build_plain()).to(settings.device).eval()

    @torch.inference_mode()
    def eager(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = peer(torch.from_numpy(features)[None].to(settings.device))[-1, 0].softmax(0)
        return probabilities.argmax(0).cpu().numpy(), probabilities.cpu().numpy()

    with fastdil.use_backend(settings.backend):
        for frames in lengths:
            features = MS_TCN2.inputs(frames)[0][0].numpy()
            np.testing.assert_allclose(run.predict(features).probabilities, eager(features)[1], atol=2e-3)
            for name, call in (("predict", run.predict), ("eager", eager)):
                figures[f"{name} ms for {frames} frames"] = median_milliseconds(
                    partial(call, features), settings
                )
    return figures


def commands(settings: Settings, lengths: Sequence[int]) -> dict[str, float]:
    """Seconds from start to exit, once each. `import torch` is there to compare."""
    device = f"--device {settings.device}"
    lines = {
        "import torch": "-c 'import torch'",
        "--help": "-m fastdil --help",
        "info": "-m fastdil info",
        "prepare": "-m fastdil prepare data/features --labels data/groundTruth --out prepared --folds 2",
        "train for 2 epochs": f"-m fastdil train data --out run --epochs 2 {device}",
        "refine for 2 epochs": f"-m fastdil refine run data --out refined --epochs 2 {device}",
        "predict": f"-m fastdil predict run data --out predictions {device}",
        "eval": "-m fastdil eval data predictions",
        "plot": "-m fastdil plot data predictions --out timeline.png",
        "export": "-m fastdil export run --out run.onnx",
    }
    figures = {}
    with TemporaryDirectory() as folder:
        write_data(Path(folder, "data"), lengths, tested=2)
        for name, line in lines.items():
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, *shlex.split(line)], cwd=folder, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(f"{name}: {done.stderr[-200:]}")
            figures[f"{name}, s"] = time.perf_counter() - start
    return figures


def cases(suite: str, settings: Settings) -> Iterator[Probe]:
    if suite == "gpu":  # a GPU needs more videos for an epoch to outlast its start and end
        yield Probe("epoch", "training", partial(epoch, lengths=CHANGING * 4), headline=True)
    if suite == "grid":
        yield Probe("epoch", "training", epoch)
        yield Probe("load-run", "inference", loaded_run)
        for size, lengths in (("small", SMALL), ("large", CHANGING)):
            yield Probe(f"commands-{size}", "training", partial(commands, lengths=lengths))
