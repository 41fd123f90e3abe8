"""Starts a new run from trained weights, which may be for other classes or features."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdil.workflow import runs
from fastdil.workflow.data.labels import class_key
from fastdil.workflow.data.videos import Split, aligned
from fastdil.workflow.models import recipe_for
from fastdil.workflow.models.official import read_official
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.checkpoints import Weights, read_tensors
from fastdil.workflow.runs.settings import architecture_fields

_MOST_NAMED = 12


class Source(NamedTuple):
    path: Path
    run: runs.Run  # its classes are blank for a `.model` file
    weights: Weights  # for raw features

    def architecture(self, model: str | None) -> dict[str, Any]:
        """The defaults of a run that starts from here, unless that is of another `model`."""
        settings = self.run.settings
        return {n: getattr(settings, n) for n in architecture_fields() if model in (None, settings.model)}

    def check_unseen(self, run: runs.Run, videos: Split) -> None:
        seen = set(zip(self.run.train_videos, self.run.fingerprints, strict=False))
        for video in videos.test:
            if any(
                (video.name, aligned(video, one.sampling).fingerprint()) in seen for one in (run, self.run)
            ):
                raise InputError(
                    f"--init {self.path}: was trained on {video.name}, a test video of this split"
                )


def read_source(init: str, split: int | None = None, seed: int | None = None) -> Source:
    """Of a cross-validation or several seeds, the run that has this split and seed."""
    path = Path(init)
    if not path.exists():
        raise InputError(f"--init {path}: no such run or .model file")
    if path.is_file():
        weights, settings, feature_dim, num_classes = read_official(path, {})
        return Source(path, runs.Run(settings, feature_dim, [""] * num_classes), weights)
    path = runs.find_run(path, split, seed)
    run = runs.read_run(path)
    if run.refiner:
        return Source(path, run, read_tensors(path / runs.BACKBONE))
    return Source(path, run, read_tensors(path / runs.CHECKPOINT, "model")["model"])


def transfer(source: Source, run: runs.Run, model: nn.Module) -> list[nn.Module]:
    """Copies every part that fits into `model`, and returns those parts."""
    own = model.state_dict()
    names = [list(map(class_key, one.classes)) for one in (source.run, run)]
    unfit = {
        key
        for key, value in own.items()
        if key not in source.weights or source.weights[key].shape != value.shape
    }
    if any(names[0]) and names[0] != names[1]:  # perhaps as many classes as before, but others
        with torch.device("meta"):
            other = recipe_for(run.settings).build(run.feature_dim, len(run.classes) + 1).state_dict()
        unfit |= {key for key, value in own.items() if other[key].shape != value.shape}
    parts = {key: key.rpartition(".")[0] for key in own}
    fresh = dict.fromkeys(part for key, part in parts.items() if key in unfit)
    kept = {key: source.weights[key] for key, part in parts.items() if part not in fresh}
    if not kept:
        raise InputError(
            f"--init {source.path}: none of its weights fit this model; leave out the model's options"
        )
    model.load_state_dict(kept, strict=False)
    listed = ", ".join(list(fresh)[:_MOST_NAMED]) + (
        f" and {len(fresh) - _MOST_NAMED} more" * (len(fresh) > _MOST_NAMED)
    )
    log.warning(
        f"starting from {source.path}; " + (f"these start afresh: {listed}" if fresh else "all of it fits")
    )
    return [model.get_submodule(parts[key]) for key in kept]
