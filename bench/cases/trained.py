"""The weights given with `--checkpoint`. Trained models produce denormals, which can be slow."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from bench.case import MODES, TYPICAL, UNCOMPILED, Case, Settings
from bench.workload import Workload


def trained_workload(path: Path) -> Workload:
    """Reads the model and its sizes off a `state_dict` of the official MS-TCN or MS-TCN++."""
    refusal = f"{path} is no state_dict of MS-TCN or MS-TCN++"
    try:
        weights: Mapping[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a file of another kind fails in many ways
        raise ValueError(refusal) from error

    def count(prefix: str) -> int:
        return len({key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)})

    depths: tuple[int, ...]
    if "PG.conv_1x1_in.weight" in weights:
        model, first, last = "MS_TCN2", "PG.conv_1x1_in", "PG.conv_out"
        depths = count("PG.conv_fusion."), count("Rs.0.layers."), count("Rs.")
    elif "stage1.conv_1x1.weight" in weights:
        model, first, last = "MultiStageModel", "stage1.conv_1x1", "stage1.conv_out"
        depths = 1 + count("stages."), count("stage1.layers.")
    else:
        raise ValueError(refusal)
    width, dim, _ = weights[f"{first}.weight"].shape
    return Workload(model, depths, width, dim, len(weights[f"{last}.weight"]), weights=weights)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    for number, path in enumerate(settings.checkpoints, 1):
        workload = trained_workload(path)
        yield from (
            workload.case(f"trained-{number}-{path.stem}", mode, TYPICAL, peers=UNCOMPILED)
            for mode in reversed(MODES)
        )
