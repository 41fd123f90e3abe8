"""A trained model, from a run folder or an official checkpoint, that labels frames."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastdil import Stream, TemporalSegmentTransformer, freeze
from fastdil.workflow import runs
from fastdil.workflow.data.alignment import Sampling
from fastdil.workflow.data.features import (
    FeatureFile,
    as_matrix,
    check_finite,
    find_transposed,
    read_array,
    report_turned,
)
from fastdil.workflow.data.folder import NEEDS_PREPARE
from fastdil.workflow.data.labels import read_mapping
from fastdil.workflow.data.loading import FeatureLoader, as_tensor
from fastdil.workflow.data.scaling import centred, has_centre, kept_weights, restore_centre
from fastdil.workflow.devices import in_precision
from fastdil.workflow.files import PathLike
from fastdil.workflow.models import recipe_for
from fastdil.workflow.models.official import read_official
from fastdil.workflow.models.recipe import Outputs
from fastdil.workflow.models.refiner import build_refiner, refined_labels
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.sources import kind_of
from fastdil.workflow.reporting import InputError, log, with_progress, without_advised_options
from fastdil.workflow.runs.checkpoints import Weights, has_finished, load_weights, read_tensors

_NON_FINITE_OUTPUT = "the model's output is non-finite; check the scale of the features"


class Segmentation(NamedTuple):
    """Arrays, or tensors if the features were one."""

    labels: Any  # (T,) indices into the classes
    probabilities: Any  # (K,T)

    @classmethod
    def like(cls, features: Any, labels: Tensor, probabilities: Tensor) -> "Segmentation":
        if isinstance(features, Tensor):
            return cls(labels.to(features.device), probabilities.to(features.device))
        return cls(labels.cpu().numpy(), probabilities.cpu().numpy())


@dataclass
class Segmenter:
    """Applies all that a run records: its sample rate, its scaling, its boundaries and its refiner."""

    run: runs.Run
    backbone: nn.Module  # takes raw features, at the rate at which it was trained
    refiner: TemporalSegmentTransformer | None = None
    freezes: bool = True  # False while the backbone is still learning
    graphs: bool = True  # whether a GPU replays the backbone as CUDA graphs
    precision: str = "float32"  # of the backbone's products
    peers: Sequence["Segmenter"] = ()  # whose probabilities it averages with its own

    def __post_init__(self) -> None:
        self.to(_parameter(self.backbone).device)

    @property
    def classes(self) -> list[str]:
        return self.run.classes

    def to(self, device: torch.device | str) -> "Segmenter":
        """Moves the models. `predict` runs a snapshot of the backbone, which this takes anew."""
        for model in filter(None, (self.backbone, self.refiner)):
            model.to(device).eval()
        self._frozen = runnable(self.run, self.backbone, freezes=self.freezes, graphs=self.graphs)
        self._like = _parameter(self.backbone).new_empty(0)  # has the snapshot's device and dtype
        self.reader = RecordingReader(self.run.preparation, str(device)) if self.run.preparation else None
        return self

    def predict(self, features: Any) -> Segmentation:
        """Labels one recording's (D,T) array or tensor, as its feature file would hold it.

        It also takes the path of that file, or of a recording like those that the run's data was made from.
        """
        if isinstance(features, str | os.PathLike):
            if is_recording(path := Path(features)):
                with self.reading(path) as reader:
                    features = reader.read(path).features
            else:
                features = read_array(path)
        array, run = as_matrix("features", _as_array(features)), self.run
        (transposed,) = find_transposed(["features"], [array.shape], run.feature_dim, run.transposed)
        array = array.T if transposed else array
        if transposed:
            report_turned("features", array.shape[1], run.feature_dim, transposed, run.transposed)
        return Segmentation.like(features, *self.label_array("features", array, run.sampling))

    def stream(self) -> "RunStream":
        """Labels live (D,t) chunks as `predict` labels their whole. The run must be causal."""
        return RunStream(self)

    @contextmanager
    def reading(self, recording: Path) -> Iterator[RecordingReader]:
        """The reader's messages advise options of `prepare`, but a run reads recordings in one fixed way."""
        if not self.reader:
            raise InputError(
                f"{recording}: is a recording, but this model takes only .npy files, as nothing says how its "
                f"features were made; {NEEDS_PREPARE}"
            )
        with without_advised_options("save it like the run's training recordings"):
            yield self.reader

    def label_array(self, name: object, features: np.ndarray, sampling: Sampling) -> tuple[Tensor, Tensor]:
        x = as_tensor(features[:, :: sampling.feature_step]).to(self._like)
        return self._label(name, x[None], sampling, sampling.predicted_frames(features.shape[1]))

    def segment(
        self, files: Sequence[FeatureFile], sampling: Sampling, label_counts: Sequence[int | None]
    ) -> Iterator[Segmentation]:
        """Each file's result, at the labels' frame rate, and cut at their end if their count is given."""
        inputs = FeatureLoader(self._like.device, sampling.feature_step).batches([file] for file in files)
        for file, x, count in zip(with_progress(files, "predicting"), inputs, label_counts, strict=True):
            frames = sampling.predicted_frames(file.frames, count)
            yield Segmentation.like(None, *self._label(file.path, x, sampling, frames))

    def _label(self, name: object, x: Tensor, sampling: Sampling, frames: int) -> tuple[Tensor, Tensor]:
        try:
            (labels, probabilities), *others = (one._label_alone(x) for one in (self, *self.peers))
        except ValueError as error:
            # This is the likeliest cause, but checking it first would take a quarter of the time.
            check_finite(name, _as_array(x[0]), sampling.feature_step)
            raise InputError(f"{name}: {error}") from None
        if others:
            probabilities = torch.stack([probabilities, *(shares for _, shares in others)]).mean(0)
            labels = probabilities.max(1).indices
        source = (torch.arange(frames, device=x.device) // sampling.label_step).clamp_(max=x.shape[2] - 1)
        return labels[0, source], probabilities[0][:, source]

    @torch.no_grad()
    def _label_alone(self, x: Tensor) -> tuple[Tensor, Tensor]:
        recipe = recipe_for(self.run.settings)
        with in_precision(x.device, self.precision):
            outputs = recipe.outputs(self._frozen, x)
        outputs = Outputs._make(None if one is None else one.to(x.dtype) for one in outputs)
        if not outputs.stages[-1].isfinite().all():
            raise ValueError(_NON_FINITE_OUTPUT)
        return refined_labels(self.refiner, recipe, outputs) if self.refiner else recipe.label(outputs)


class RunStream:
    """`stream(chunk)` takes one recording's next (D,t) frames and returns their `Segmentation`."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._run = run = segmenter.run
        if run.refiner or not recipe_for(run.settings).streams():
            raise InputError("this run reads later frames; to stream, train with --causal, and do not refine")
        model, self._mean = centred_backbone(run, segmenter.backbone)
        self._stream = Stream(model)
        self.reset()

    def reset(self) -> None:
        """Starts another recording."""
        self._stream.reset()
        self._seen = 0  # frames of features
        self._held: Tensor | None = None  # (K,1), the last output, which stands until the model's next frame

    def __call__(self, chunk: Any) -> Segmentation:
        """A chunk that is refused changes nothing."""
        array, sampling, weight = _as_array(chunk), self._run.sampling, _parameter(self._stream.model)
        if array.ndim != 2 or len(array) != self._run.feature_dim or array.dtype.kind not in "fiub":
            expected = f"real numbers of the shape ({self._run.feature_dim},t)"
            raise InputError(f"chunk must hold {expected}, got {array.dtype} of {array.shape}")
        check_finite("chunk", array)
        step, before, after = sampling.feature_step, self._seen, self._seen + array.shape[1]
        x = as_tensor(array[:, -before % step :: step]).to(weight)
        known = weight.new_zeros(len(self._run.classes), 1) if self._held is None else self._held
        if x.shape[1]:
            known = torch.cat([known, self._stream(x[None] - self._mean)[0].softmax(0)], 1)
        self._seen, self._held = after, known[:, -1:].clone()
        if not known.isfinite().all():
            raise InputError(f"chunk: {_NON_FINITE_OUTPUT}, and call reset()")
        frames = torch.arange(*map(sampling.predicted_frames, (before, after)), device=known.device)
        earlier_outputs = -(-before // step)  # the last of which is the first column of `known`
        probabilities = known[:, frames // sampling.label_step - earlier_outputs + 1]
        return Segmentation.like(chunk, probabilities.max(0).indices, probabilities)


def is_recording(path: Path) -> bool:
    """Rather than a file of features."""
    return kind_of(path) in ("video", "table")


def _as_array(features: Any) -> np.ndarray:
    if isinstance(features, Tensor):
        features = features.detach().cpu()
        return (features.float() if features.dtype == torch.bfloat16 else features).numpy()
    return np.asarray(features)


def _parameter(model: nn.Module) -> Tensor:
    """One that has the model's device and dtype."""
    return next(model.parameters())


def centred_backbone(run: runs.Run, backbone: nn.Module) -> tuple[nn.Module, Tensor]:
    """A model that takes `x - mean`, and that (D,1) mean, which is zero unless the run standardises."""
    projection = recipe_for(run.settings).projection(backbone)
    if has_centre(projection):
        return centred(backbone, projection)
    return backbone, _parameter(backbone).new_zeros(run.feature_dim, 1)


def runnable(
    run: runs.Run, backbone: nn.Module, *, freezes: bool = True, graphs: bool = True
) -> Callable[..., Any]:
    """Calls a backbone for inference, on raw features from which it first subtracts their mean."""
    projection = recipe_for(run.settings).projection(backbone)
    if run.settings.standardize and not has_centre(projection):  # as in a refined run of release 0.2
        return partial(_call_on_own_mean, backbone, projection)
    model, mean = centred_backbone(run, backbone)
    call = freeze(model, graphs=None if graphs else False) if freezes else model
    return partial(_call_centred, call, mean) if run.settings.standardize else call


def _call_centred(model: Callable[..., Any], mean: Tensor, x: Tensor, **options: Any) -> Any:
    return model(x - mean, **options)


def _call_on_own_mean(backbone: nn.Module, projection: nn.Conv1d, x: Tensor, **options: Any) -> Any:
    return _call_centred(*centred(backbone, projection, x[0].mean(1, keepdim=True)), x, **options)


def load_backbone(run: runs.Run, weights: Weights, path: Path) -> nn.Module:
    with torch.random.fork_rng([]):  # its first weights are thrown away
        backbone = recipe_for(run.settings).build(run.feature_dim, len(run.classes)).eval()
    load_weights(backbone, weights, path)
    restore_centre(backbone, weights)
    return backbone


def load_run(folder: PathLike) -> Segmenter:
    """A run's segmenter, with the weights that it keeps, on the CPU and in evaluation mode."""
    folder = Path(folder)
    runs.check_one_seed(folder)
    if not runs.is_run(folder):
        inner = next(filter(runs.is_run, sorted(folder.glob("split_*"))), None)
        hint = f"pass one of its runs, such as {inner}" if inner else "`fastdil train` makes one"
        raise InputError(f"{folder}: not a run folder, as it holds no {runs.DESCRIPTION}; {hint}")
    run, path = runs.read_run(folder), folder / runs.CHECKPOINT
    if not path.exists():
        raise InputError(f"{path}: no such file; if no epoch has finished yet, continue with --resume")
    state = read_tensors(path, "model", "history")
    if not has_finished(state, epochs := (run.refiner or run.settings).epochs):
        log.warning(f"{folder}: only {len(state['history'])} of {epochs} epochs have finished")
    if not run.refiner:
        return Segmenter(run, load_backbone(run, kept_weights(state), path))
    with torch.random.fork_rng([]):
        refiner = build_refiner(run).eval()
    load_weights(refiner, state["model"], path)
    frozen = folder / runs.BACKBONE
    return Segmenter(run, load_backbone(run, read_tensors(frozen), frozen), refiner)


def load_official(path: Path, mapping: Path | None, given: Mapping[str, Any]) -> Segmenter:
    """An official `.model` file, with the class names in `mapping`."""
    weights, settings, feature_dim, num_classes = read_official(path, given)
    if mapping is None:
        raise InputError(f"{path}: holds no class names; pass a data folder with a mapping.txt, or --mapping")
    classes = read_mapping(mapping)
    if len(classes) != num_classes:
        raise InputError(f"{path}: has {num_classes} classes, but {mapping} lists {len(classes)}")
    run = runs.Run(settings, feature_dim, classes)
    return Segmenter(run, load_backbone(run, weights, path))
