"""Who takes part in a case."""

from importlib.util import find_spec
from typing import NamedTuple

from bench.case import PEERS, Case, Settings
from bench.runners import Runner
from bench.runners.compiled import CompiledRunner
from bench.runners.eager import TorchRunner
from bench.runners.prepared import FrozenRunner, TrainStepRunner
from bench.runners.runtimes import OnnxRuntimeRunner, OpenVinoRunner
from bench.trial import Trial

RUNTIMES = {"onnxruntime": OnnxRuntimeRunner, "openvino": OpenVinoRunner}
PREPARED = {"TrainStep": TrainStepRunner, "freeze": FrozenRunner}  # on a GPU, these make their own graphs


class Contestant(NamedTuple):
    kind: str  # one of PEERS, or a key of the case's `fused`
    graphed: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind}+graph" if self.graphed and self.kind not in PREPARED else self.kind

    @property
    def peer(self) -> bool:
        return self.kind in PEERS

    def runner(self, trial: Trial) -> Runner:
        if self.kind in RUNTIMES:
            return RUNTIMES[self.kind](trial)
        if self.kind == "compile":
            return CompiledRunner(trial, trial.plain(), graphed=self.graphed)
        module = trial.plain().to(trial.device)  # before a swap, which reports on the device that it finds
        module = module if self.peer else trial.case.fused[self.kind](module)
        kind = self.kind.removesuffix("-float32")
        runner = (
            PREPARED[kind](trial, module)
            if kind in PREPARED
            else TorchRunner(trial, module, deterministic=kind == "deterministic", graphed=self.graphed)
        )
        runner.autocast &= kind == self.kind
        return runner


def contestants(case: Case, settings: Settings) -> list[Contestant]:
    kinds = [*case.fused, *(p for p in case.peers if p in settings.peers and _applies(p, case, settings))]
    if settings.device != "cuda":
        return [Contestant(kind) for kind in kinds]
    ungraphed = [Contestant(kind) for kind in kinds if kind not in PREPARED]
    return ungraphed + [Contestant(kind, graphed=True) for kind in kinds if _can_be_graphed(kind, case)]


def _can_be_graphed(kind: str, case: Case) -> bool:
    has_buckets = kind in PEERS and case.pad is not None
    return kind in PREPARED or (kind != "deterministic" and (len(case.frames) == 1 or has_buckets))


def _applies(peer: str, case: Case, settings: Settings) -> bool:
    if peer not in RUNTIMES:
        return peer != "deterministic" or settings.device == "cuda"
    return settings.device == "cpu" and case.mode == "inference" and all(map(find_spec, (peer, "onnx")))
