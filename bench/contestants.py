"""Who takes part in a case."""

from importlib.util import find_spec
from typing import NamedTuple

from bench.case import PEERS, Case, Settings
from bench.runners import Runner
from bench.runners.compiled import CompiledRunner
from bench.runners.eager import TorchRunner
from bench.runners.runtimes import OnnxRuntimeRunner, OpenVinoRunner
from bench.trial import Trial

RUNTIMES = {"onnxruntime": OnnxRuntimeRunner, "openvino": OpenVinoRunner}


class Contestant(NamedTuple):
    kind: str  # one of PEERS, or a key of the case's `fused`
    graphed: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}+graph" if self.graphed else self.kind

    @property
    def peer(self) -> bool:
        return self.kind in PEERS

    def runner(self, trial: Trial) -> Runner:
        if self.kind in RUNTIMES:
            return RUNTIMES[self.kind](trial)
        if self.kind == "compile":
            return CompiledRunner(trial, trial.plain(), graphed=self.graphed)
        module = trial.plain() if self.peer else trial.case.fused[self.kind](trial.plain())
        return TorchRunner(trial, module, deterministic=self.kind == "deterministic", graphed=self.graphed)


def contestants(case: Case, settings: Settings) -> list[Contestant]:
    kinds = [*case.fused, *(p for p in case.peers if p in settings.peers and _applies(p, case, settings))]
    field = [Contestant(kind) for kind in kinds]
    if settings.device == "cuda" and len(case.frames) == 1:
        field += [Contestant(kind, graphed=True) for kind in kinds if kind != "deterministic"]
    return field


def _applies(peer: str, case: Case, settings: Settings) -> bool:
    if peer not in RUNTIMES:
        return peer != "deterministic" or settings.device == "cuda"
    if peer == "onnxruntime" and (case.dtype or settings.dtype) != "float32":
        return False
    return settings.device == "cpu" and case.mode == "inference" and all(map(find_spec, (peer, "onnx")))
