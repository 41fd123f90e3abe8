"""Finds the model that a bare `state_dict` belongs to, as the official code saves them."""

import re
from pathlib import Path

from fastdil.workflow.models import MODELS, recipe_class
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.checkpoints import Weights, read_tensors
from fastdil.workflow.runs.settings import Settings


def read_official(path: Path) -> tuple[Weights, Settings, int, int]:
    """A `.model` file's weights, architecture, feature dimension and number of classes."""
    # DataParallel and torch.compile prefix every key.
    weights = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in read_tensors(path).items()}
    if "conv_1x1.weight" in weights:
        weights = {f"stage1.{key}": value for key, value in weights.items()}
    try:
        model, found = next(
            (name, keys) for name in MODELS if (keys := recipe_class(name).recognise(weights))
        )
        sizes = found.pop("feature_dim"), found.pop("num_classes")
        return weights, Settings.for_model(model, **found), *sizes
    except InputError as error:
        raise InputError(
            f"{path}: records neither dilations nor causality, and the official ones do not fit it: {error}"
        ) from None
    except (StopIteration, KeyError, ValueError, AttributeError, TypeError, IndexError) as error:
        raise InputError(
            f"{path}: not the state_dict of a known model; for a run, pass its folder"
        ) from error
