"""Starts a new run from trained weights, which may be for other classes or features."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdil.workflow import runs
from fastdil.workflow.data.alignment import Sampling
from fastdil.workflow.data.labels import class_key
from fastdil.workflow.data.videos import Split, Video, aligned
from fastdil.workflow.models import recipe_class, recipe_for
from fastdil.workflow.models.official import read_official
from fastdil.workflow.reporting import InputError, listed, log
from fastdil.workflow.runs.checkpoints import Weights, read_tensors
from fastdil.workflow.runs.settings import Settings, hidden_fields

_MOST_NAMED = 12
_WITH_BOUNDARIES = "backbone."  # what --boundaries puts before a backbone's keys


class Source(NamedTuple):
    path: Path
    run: runs.Run  # its classes are blank for a `.model` file
    weights: Weights  # for raw features

    def defaults(self, model: str | None) -> dict[str, Any]:
        """The settings that a run of `model` takes over: none, unless it is a variant of this model."""
        settings = self.run.settings
        old, new = recipe_class(settings.model), recipe_class(model or settings.model)
        if not (issubclass(old, new) or issubclass(new, old)):
            return {}
        return {
            name: getattr(settings, name) for name in {*old.takes} & {*new.takes} | {"model", "standardize"}
        }

    def ancestors(self) -> list[runs.Ancestor]:
        """This run and all that it started from. Before format 3, a run recorded only its --init."""
        found: list[runs.Ancestor] = []
        path, run = str(self.path), self.run
        while True:
            fingerprints = dict(zip(run.train_videos, run.fingerprints, strict=False))
            found.append(runs.Ancestor(path, run.settings.sample_rate, run.already_sampled, fingerprints))
            path = run.started_from or path
            if run.ancestors or path in (one.path for one in found) or not runs.is_run(Path(path)):
                return found + run.ancestors
            run = runs.read_run(Path(path))


def check_unseen(run: runs.Run, videos: Split) -> None:
    """No ancestor may have trained on a test video. One that trained on a validation video gets a notice."""
    for ancestor in run.ancestors:
        source = f"--init {run.started_from}: was trained"
        source += "" if ancestor.path == run.started_from else f", by way of {ancestor.path},"
        if name := _first_seen(ancestor, run, videos.test):
            raise InputError(f"{source} on {name}, a test video of this split")
        if name := _first_seen(ancestor, run, videos.validation):
            log.warning(f"{source} on the validation video {name}, so validation scores will be too high")


def _first_seen(ancestor: runs.Ancestor, run: runs.Run, videos: Sequence[Video]) -> str | None:
    samplings = run.sampling, Sampling.at_rate(ancestor.sample_rate, ancestor.already_sampled)
    for video in videos:
        known = ancestor.fingerprints.get(video.name)
        if known and any(aligned(video, one).fingerprint() == known for one in samplings):
            return video.name
    return None


def read_source(init: str, options: Mapping[str, Any], split: int | None = None) -> Source:
    """`options` are the new run's. Of a cross-validation or several seeds, it takes the matching run."""
    path = Path(init)
    if not path.exists():
        raise InputError(f"--init {path}: no such run or .model file")
    if path.is_file():
        given = {name: options[name] for name in hidden_fields() if name in options}
        weights, settings, feature_dim, num_classes = read_official(path, given, overrule=True)
        return Source(path, runs.Run(settings, feature_dim, [""] * num_classes), weights)
    path = runs.find_run(path, split, options.get("seed", Settings.seed))
    run = runs.read_run(path)
    if run.refiner:
        return Source(path, run, read_tensors(path / runs.BACKBONE))
    return Source(path, run, read_tensors(path / runs.CHECKPOINT, "model")["model"])


def plan_transfer(source: Source, run: runs.Run) -> tuple[Weights, list[str]]:
    """The source's weights that fit the run's model, under its keys, and the parts that start afresh."""

    def shapes(num_classes: int) -> dict[str, torch.Size]:
        with torch.device("meta"):
            model = recipe_for(run.settings).build(run.feature_dim, num_classes)
        return {key: value.shape for key, value in model.state_dict().items()}

    own = shapes(len(run.classes))
    trained = {key.removeprefix(_WITH_BOUNDARIES): value for key, value in source.weights.items()}
    found = {key: trained[name] for key in own if (name := key.removeprefix(_WITH_BOUNDARIES)) in trained}
    unfit = {key for key, shape in own.items() if key not in found or found[key].shape != shape}
    names = [list(map(class_key, one.classes)) for one in (source.run, run)]
    if any(names[0]) and names[0] != names[1]:  # perhaps as many classes as before, but others
        unfit |= {key for key, shape in shapes(len(run.classes) + 1).items() if shape != own[key]}
    fresh = dict.fromkeys(_part(key) for key in own if key in unfit)
    if not (kept := {key: value for key, value in found.items() if _part(key) not in fresh}):
        raise InputError(
            f"--init {source.path}: none of its weights fit this model; leave out the model's options"
        )
    return kept, list(fresh)


def transfer(source: Source, run: runs.Run, model: nn.Module) -> list[nn.Module]:
    """Copies every part that fits into `model`, and returns those parts."""
    kept, fresh = plan_transfer(source, run)
    with torch.no_grad():
        for key, parameter in model.named_parameters():  # a shared stage comes once, and takes the first's
            if key in kept:
                parameter.copy_(kept[key])
    outcome = f"these start afresh: {listed(fresh, _MOST_NAMED)}" if fresh else "all of it fits"
    log.warning(f"starting from {source.path}; {outcome}")
    return [model.get_submodule(_part(key)) for key in kept]


def _part(key: str) -> str:
    return key.rpartition(".")[0]
