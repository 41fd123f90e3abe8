"""The main models under autocast on the CPU, beside the peers in bfloat16 and fastdil's own float32."""

from collections.abc import Iterator

from bench.case import CHANGING, MODES, SHORT, TYPICAL, Case, Settings
from bench.workload import ASFORMER, ASRF, MS_TCN, MS_TCN2
from fastdil.backends.cpu import extension

WORKLOADS = {"ms-tcn++": MS_TCN2, "ms-tcn": MS_TCN, "asformer": ASFORMER, "asrf": ASRF}


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    """Only where the processor multiplies in bfloat16. Elsewhere the peers would emulate it, slowly."""
    if suite not in ("default", "grid") or settings.device != "cpu" or not extension.instruction_sets():
        return
    if extension.kernel_set("bfloat16") == extension.instruction_set():
        return
    for mode in reversed(MODES):
        for name, workload in WORKLOADS.items():
            for frames in (SHORT, TYPICAL, CHANGING) if suite == "grid" else [TYPICAL]:
                yield workload.case(f"{name}-bfloat16", mode, frames, dtype="bfloat16", beside_float32=True)
