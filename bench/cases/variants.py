"""MS-TCN++ away from the benchmark's own shape: other widths, options, batches and machines."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.case import EAGER, MODES, TYPICAL, UNCOMPILED, Case, Settings
from bench.workload import MS_TCN2
from fastdil.backends import cpu

# Frames, and changes to the workload. Big batches and widths get fewer frames, to keep eager's step short.
VARIANTS: dict[str, tuple[int, dict[str, Any]]] = {
    "width-32": (6_000, {"width": 32}),
    "width-128": (3_000, {"width": 128}),
    "width-75": (3_000, {"width": 75}),
    "causal": (6_000, {"options": {"causal": True}}),
    "kernel-5": (6_000, {"options": {"kernel_size": 5}}),
    "paper-form": (6_000, {"options": {"dual_form": "paper"}}),
    "batch-8-ragged": (1_000, {"batch": 8, "padding": "lengths"}),
    "batch-256": (50, {"batch": 256}),
    "transposed": (6_000, {"transposed": True}),
    "width-256": (2_000, {"width": 256}),
    "width-512": (1_000, {"width": 512}),
    "width-512-longer": (3_000, {"width": 512}),
}
# These face every peer but torch.compile, which would take a minute for each.
UNTUNED: dict[str, tuple[int, dict[str, Any]]] = {
    "untuned-width-20": (4_097, {"width": 20, "dim": 400, "classes": 7}),
    "untuned-width-96": (2_311, {"width": 96, "dim": 768, "classes": 48}),
    "batch-8-masked": (1_000, {"batch": 8, "padding": "mask"}),
}
ON_GPU = ("width-32", "width-128", "width-256", "batch-8-ragged")
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # in torch and in OpenVINO
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FASTDIL_ISA": "avx2",
    "TORCH_COMPILE_CACHE_KEY_TAG": "avx2",  # or inductor would reuse loops that it wrote for 16 lanes
}


def variant_case(name: str, mode: str, **fields: Any) -> Case:
    frames, changes = (VARIANTS | UNTUNED)[name]
    return replace(MS_TCN2, **changes).case(name, mode, (frames,), **fields)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    if suite == "gpu":
        for mode in MODES:
            yield MS_TCN2.case("bfloat16", mode, TYPICAL, train_step=True, peers=EAGER, dtype="bfloat16")
        yield from (variant_case(name, "training", train_step=True, peers=EAGER) for name in ON_GPU)
    if suite != "grid":
        return
    for mode in reversed(MODES):
        yield from (variant_case(name, mode) for name in VARIANTS)
        yield from (variant_case(name, mode, peers=UNCOMPILED) for name in UNTUNED)
        yield from (MS_TCN2.case("tiny", mode, (frames,), peers=EAGER) for frames in (2, 16, 100))
        if settings.device == "cpu":
            yield MS_TCN2.case("one-thread", mode, TYPICAL, threads=1)
    yield MS_TCN2.case("tiny", "inference", (1,), peers=EAGER)  # the official loss is NaN at T=1
    if settings.device == "cpu" and "avx512" in cpu.instruction_sets():
        yield from (MS_TCN2.case("avx2", mode, TYPICAL, environment=AVX2_ONLY) for mode in reversed(MODES))
