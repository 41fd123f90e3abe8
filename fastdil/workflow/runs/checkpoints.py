"""Builds the models, and reads and writes their weights."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdil import MS_TCN2, MultiStageModel
from fastdil.workflow.files import replacing
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.settings import Settings

Weights = dict[str, Tensor]


def build_backbone(settings: Settings, feature_dim: int, num_classes: int) -> nn.Module:
    """SS-TCN is MS-TCN with one stage, so that every backbone returns (S,B,K,T)."""
    shared = ("dropout", "kernel_size", "causal", "dual_form", "max_dilation", "dual_layers", "pass_features")
    options = {name: getattr(settings, name) for name in shared}
    stages, first, later = settings.stages, settings.layers, settings.later_layers
    sizes = settings.width, feature_dim, num_classes
    if settings.model in ("ss-tcn", "ms-tcn"):
        return MultiStageModel(stages, first, *sizes, num_layers_later=later, **options)
    return MS_TCN2(
        first, later, stages - 1, *sizes, share_refinement=settings.model == "ms-tcn++sh", **options
    )


def write_tensors(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path, durable=True) as file:
        torch.save(contents, file)


def read_tensors(path: Path, *keys: str) -> dict[str, Any]:
    """A saved dictionary that has `keys`. Loading it runs no code."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive raises nearly anything
        raise InputError(f"{path}: truncated, or not a checkpoint that holds only tensors") from error
    if not isinstance(contents, dict) or not all(key in contents for key in keys):
        raise InputError(f"{path}: not a checkpoint of the expected kind")
    return contents


def load_weights(model: nn.Module, weights: Weights, path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path}: the weights do not fit the model: {cause}") from None


def read_official(path: Path) -> tuple[Weights, Settings, int, int]:
    """An official `.model` file's weights, architecture, feature dimension and number of classes."""
    # DataParallel and torch.compile prefix every key.
    weights = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in read_tensors(path).items()}
    if "conv_1x1.weight" in weights:
        weights = {f"stage1.{key}": value for key, value in weights.items()}
    plus = "PG.conv_1x1_in.weight" in weights
    first, later = ("PG", "Rs") if plus else ("stage1", "stages")

    def count(prefix: str) -> int:
        return len({key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)})

    try:
        width, feature_dim, _ = weights["PG.conv_1x1_in.weight" if plus else "stage1.conv_1x1.weight"].shape
        num_classes = len(weights[f"{first}.conv_out.weight"])
        stages = 1 + count(f"{later}.")
        settings = Settings(
            model="ms-tcn++" if plus else "ms-tcn",
            stages=stages,
            layers=count("PG.conv_fusion." if plus else "stage1.layers."),
            later_layers=count(f"{later}.0.layers.") or 1,
            width=width,
            kernel_size=max(value.shape[2] for value in weights.values() if value.dim() == 3),
            dual_layers=any(".layers.0.conv_fusion." in key for key in weights),
            pass_features=stages > 1 and weights[f"{later}.0.conv_1x1.weight"].shape[1] > num_classes,
        )
    except InputError as error:
        raise InputError(
            f"{path}: records neither dilations nor causality, and the official ones do not fit it: {error}"
        ) from None
    except (KeyError, ValueError, AttributeError, TypeError, IndexError) as error:
        raise InputError(
            f"{path}: not the state_dict of an official MS-TCN or MS-TCN++ model; "
            "for a fastdil run, pass its folder"
        ) from error
    return weights, settings, feature_dim, num_classes
