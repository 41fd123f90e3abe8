"""Compiles what the launchers choose for a GPU that need not be here, and prints each kernel's resources.

Usage: python -m tests.kernels.ahead_of_time ARCHITECTURE SCENARIO..., without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget

import fastdil
from fastdil import functional, precision
from fastdil.kernels.host import chip
from fastdil.spec import Window, parameter_table
from tests.kernels.recording import name_of, recorded_launches
from tests.support import AttentionCase, WindowCase, attention_stack, stack

CHIPS = {80: chip.Chip(108, 166912, False), 86: chip.Chip(84, 101376, False), 90: chip.H100}


def train_step(model, inputs, autocast=None, **padding):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        logits = model(torch.empty(2, inputs, 100), **padding)
        loss = fastdil.SegmentationLoss()(logits, torch.zeros(2, 100, dtype=torch.int64), **padding)
    loss.backward()


def ms_tcn2(width=64, classes=19, **options):
    return fastdil.MS_TCN2(11, 10, 1, width, 2048, classes, **options)


def lone_layers():
    """Without projections: transposed input, replicate padding, a wider causal kernel, and inference."""
    spec = stack("residual", [1, 2], kernel_size=np.int64(5), causal=True, replicate=True)
    parameters = [
        torch.empty(shape, requires_grad=True) for shape in parameter_table(spec, 64, 64, 64).shapes
    ]
    x = torch.empty(2, 100, 64, requires_grad=True).transpose(1, 2)
    features = functional.stage(x, spec, parameters).features
    functional.truncated_mse_loss(features, detach_previous=False).backward()
    with torch.no_grad():
        functional.stage(x, spec, parameters)
    fastdil.DilatedResidualLayer(1, 64, 64)(x, lengths=[100, 50]).sum().backward()


SCENARIOS = {
    "tf32": lambda: train_step(ms_tcn2(), 2048),
    "float32": lambda: train_step(ms_tcn2(), 2048, lengths=[100, 50]),
    "bf16": lambda: train_step(ms_tcn2(), 2048, torch.bfloat16, mask=torch.ones(2, 100)),
    "fp16-paper": lambda: train_step(ms_tcn2(dual_form="paper"), 2048, torch.float16, lengths=[100, 50]),
    "lone-layers": lone_layers,
    "narrow": lambda: train_step(ms_tcn2(1, 1), 2048),
    "wide": lambda: train_step(ms_tcn2(512, 512), 2048),
}


def attention_stage(width, windows=(2, 64), dtype=torch.float32, trains=True, **options):
    """Windows of 2 and of 64 take the two compiled forms of attention."""
    spec = attention_stack("official", windows, max(width // 2, 1), max(width // 2, 1), dropout=0.5 * trains)
    AttentionCase.random(spec, 2, 9, width, **options).fused("cpu", dtype, wanted=lambda name: trains)


def window_attention():
    for size, dtype, padding in [(2, torch.float32, "lengths"), (64, torch.bfloat16, "bool mask")]:
        WindowCase.random(Window(size, "official"), 2, 9, 32, 32, padding).fused("cpu", dtype)


ATTENTION_SCENARIOS = {
    "attention-tf32": lambda: attention_stage(64, padding="lengths", decoder=True),
    "attention-float32": lambda: attention_stage(64),
    "attention-bf16": lambda: attention_stage(64, dtype=torch.bfloat16, padding="bool mask"),
    "attention-fp16-inference": lambda: attention_stage(64, dtype=torch.float16, trains=False, decoder=True),
    "attention-narrow": lambda: attention_stage(1, [2]),
    "attention-wide": lambda: attention_stage(256, [2], decoder=True),
    "attention-alone": window_attention,
}


def resources(recorded, architecture):
    compiled = recorded.compile(GPUTarget("cuda", architecture, 32))
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return {
        "name": name_of(recorded),
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma.sync" in ptx or "wgmma.mma_async" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(architecture, scenarios):
    for scenario in scenarios:
        with (
            recorded_launches() as launches,
            mock.patch.object(chip, "of", return_value=CHIPS[architecture]),
            mock.patch.object(precision, "has_tf32", return_value=not scenario.endswith("float32")),
        ):
            (SCENARIOS | ATTENTION_SCENARIOS)[scenario]()
        for recorded in {recorded.key(): recorded for recorded in launches}.values():
            print(json.dumps({"scenario": scenario, **resources(recorded, architecture)}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or list(SCENARIOS))
