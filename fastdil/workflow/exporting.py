"""Writes a run as an ONNX model, which needs neither fastdil nor torch."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

import fastdil
from fastdil.streaming import StreamStep
from fastdil.workflow import runs
from fastdil.workflow.data.folder import split_name, splits_in
from fastdil.workflow.files import PathLike, replacing
from fastdil.workflow.models import recipe_for
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.segmenter import centred_backbone, load_run

OPSET = 18

_EXAMPLE_BATCH, _EXAMPLE_FRAMES = 2, 7  # above 1, which the tracer would take for a constant


def export(run: PathLike, out: PathLike, *, split: int | None = None, streaming: bool = False) -> None:
    """The model takes `features` (B,D,T), and gives `probabilities` (B,K,T) and `labels` (B,T).

    With `streaming`, it also takes `state`, zeros at first, and gives `next_state`.
    """
    folder, out = Path(run), Path(out)
    if missing := [name for name in ("onnx", "onnxscript") if not find_spec(name)]:
        raise InputError(f"export needs {' and '.join(missing)}: pip install 'fastdil[export]'")
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise InputError(f"{out}: --out must name a .onnx file")
    if split is None and len(splits := splits_in(folder)) > 1:
        raise InputError(
            f"{folder}: holds the runs of {len(splits)} splits, and a file holds one model; choose one with "
            "--split, or train one on every recording with `fastdil train --split none`"
        )
    segmenter = load_run(runs.find_run(folder, split))
    if split not in (None, segmenter.run.split):
        raise InputError(f"{folder}: was trained on split {split_name(segmenter.run.split)}, not on {split}")
    if segmenter.refiner:
        raise InputError(
            f"{folder}: a refined run cannot be exported, as its refiner builds a graph of its own for each "
            "recording's segments; export the run that it refined"
        )
    if streaming and not recipe_for(segmenter.run.settings).streams():
        raise InputError(f"{folder}: reads later frames, so it cannot stream; train with --causal")
    model = (_Streaming if streaming else _Whole)(
        segmenter.run, *centred_backbone(segmenter.run, segmenter.backbone)
    ).eval()

    inputs = {
        "features": torch.zeros(_EXAMPLE_BATCH, model.dim, _EXAMPLE_FRAMES * model.sampling.feature_step)
    }
    if isinstance(model, _Streaming):
        inputs["state"] = torch.zeros(_EXAMPLE_BATCH, sum(model.sizes))

    log.info("tracing the model, which may take a minute or more")
    with fastdil.use_backend("reference"), torch.no_grad(), _quiet():
        program = torch.onnx.export(
            model,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["probabilities", "labels", *["next_state"] * streaming],
            dynamic_shapes=[{0: "batch", 2: "frames"}, {0: "batch"}][: len(inputs)],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(_metadata(segmenter.run))
    with replacing(out) as file:
        file.write(program.model_proto.SerializeToString())


class _Exported(nn.Module):
    """What `predict` does around the backbone."""

    def __init__(self, run: runs.Run, mean: Tensor) -> None:
        super().__init__()
        self.mean = nn.Buffer(mean)
        self.sampling = run.sampling
        self.differences = bool(run.preparation and run.preparation.differences)
        self.dim = run.feature_dim // (1 + self.differences)

    def with_differences(self, features: Tensor, before: Tensor) -> Tensor:
        return torch.cat([features, features - torch.cat([before, features], 2)[..., :-1]], 1)

    def at_labels_rate(self, frames: int, *outputs: Tensor) -> tuple[Tensor, ...]:
        feature_step, label_step = self.sampling
        if label_step == 1:
            return outputs
        source = torch.arange(frames * (label_step // feature_step)) // label_step
        return tuple(output.index_select(-1, source) for output in outputs)


class _Whole(_Exported):
    def __init__(self, run: runs.Run, backbone: nn.Module, mean: Tensor) -> None:
        super().__init__(run, mean)
        self.recipe, self.backbone = recipe_for(run.settings), backbone

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        x = self.with_differences(features, features[..., :1]) if self.differences else features
        outputs = self.recipe.outputs(self.backbone, x[..., :: self.sampling.feature_step] - self.mean)
        labels, probabilities = self.recipe.label(outputs)
        return self.at_labels_rate(features.shape[2], probabilities, labels)


class _Streaming(_Exported):
    """The state is one row for each sequence, so that zeroing a row starts that sequence anew."""

    def __init__(self, run: runs.Run, backbone: nn.Module, mean: Tensor) -> None:
        super().__init__(run, mean)
        self.step = StreamStep(backbone)
        self.shapes = [zeros.shape[1:] for zeros in self.step.initial_state()]
        if self.differences:  # the last frame, and whether there has been one
            self.shapes += [torch.Size([self.dim, 1]), torch.Size([1, 1])]
        self.sizes = [shape.numel() for shape in self.shapes]

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        batch, _, frames = features.shape
        # A kernel of size 1 keeps nothing, and ONNX Runtime refuses to reshape an empty tensor.
        parts = iter(state.split([size for size in self.sizes if size], 1) if any(self.sizes) else ())
        layers = [
            next(parts).reshape(batch, *shape) if shape.numel() else state.new_zeros(batch, *shape)
            for shape in self.shapes
        ]
        x, kept = features, []
        if self.differences:
            *layers, last, has_started = layers
            x = self.with_differences(features, torch.where(has_started > 0, last, features[..., :1]))
            kept = [features[..., -1:], torch.ones_like(has_started)]
        # The runtime refuses a chunk that this does not divide, which would shift all later samples.
        x = x.unflatten(2, (-1, self.sampling.feature_step))[..., 0]
        logits, layers = self.step(x - self.mean, layers)
        probabilities = logits.softmax(1)
        flat = [part.flatten(1) for part, size in zip(layers + kept, self.sizes, strict=True) if size]
        next_state = torch.cat(flat, 1) if flat else state.clone()
        return *self.at_labels_rate(frames, probabilities, probabilities.argmax(1)), next_state


def _metadata(run: runs.Run) -> dict[str, str]:
    """Each value is JSON."""
    values = {"fastdil": fastdil.__version__, "classes": run.classes, "sample_rate": run.settings.sample_rate}
    if run.preparation:
        values["preparation"] = asdict(run.preparation)
    return {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, which a user cannot act on."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
