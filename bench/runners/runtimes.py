"""Runs a module's ONNX export in ONNX Runtime or OpenVINO, on the CPU."""

import hashlib
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench import plain
from bench.accuracy import Values
from bench.case import Batch
from bench.runners import Runner, Step
from bench.trial import Trial, changing_axes

EXPORTS = Path(torch.hub.get_dir()).with_name("fastdil-bench")  # in torch's own folder of caches


def export(trial: Trial) -> bytes:
    """Shapes are static unless the length changes, which lets a runtime plan for them."""
    names = [f"input{index}" for index in range(len(trial.checked))]
    changing = zip(names, changing_axes(trial.checked, *trial.batches), strict=True)
    module, axes = trial.plain(), {name: axes for name, axes in changing if axes}
    path = EXPORTS / f"{_fingerprint(module, [x.shape for x in trial.checked], axes)}.onnx"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            # The tracing exporter gives the same operators as the default one, in a tenth of the time.
            torch.onnx.export(
                module, trial.checked, unfinished, input_names=names, dynamic_axes=axes, dynamo=False
            )
        unfinished.replace(path)
    return path.read_bytes()


def _fingerprint(module: nn.Module, *facts: object) -> str:
    """Of what an export depends on. One that went stale all the same would fail the check of its values."""
    plain_types = (bool, int, float, str, tuple)
    settings = [[v for v in vars(part).values() if isinstance(v, plain_types)] for part in module.modules()]
    digest = hashlib.sha256(repr((torch.__version__, module, settings, facts)).encode())
    for source in sorted(Path(plain.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for tensor in module.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


class RuntimeRunner(Runner):
    input_names: list[str]  # the export drops those that the module does not use

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def infer(self, feed: dict[str, Any]) -> Sequence[Any]:
        raise NotImplementedError

    def _feed(self, batch: Batch) -> dict[str, Any]:
        return {name: batch[int(name.removeprefix("input"))].detach().numpy() for name in self.input_names}

    def values(self) -> Values:
        return Values([torch.tensor(array) for array in self.infer(self._feed(self.trial.checked))])

    def steps(self) -> list[Step]:
        return [partial(self.infer, self._feed(batch)) for batch in self.trial.batches]


class OnnxRuntimeRunner(RuntimeRunner):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = trial.threads
        self.session = onnxruntime.InferenceSession(export(trial), options, ["CPUExecutionProvider"])
        self.input_names = [one.name for one in self.session.get_inputs()]

    def infer(self, feed: dict[str, Any]) -> Sequence[Any]:
        return self.session.run(None, feed)


class OpenVinoRunner(RuntimeRunner):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        # Importing OpenVINO starts its telemetry unless that package is missing.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        precision = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}[trial.dtype]
        config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": precision,  # left alone, it picks bf16 where the processor has it
            "INFERENCE_NUM_THREADS": trial.threads,
        }
        core = openvino.Core()
        compiled = core.compile_model(core.read_model(export(trial)), "CPU", config)
        self.request = compiled.create_infer_request()
        # An input also takes the name of any operation on it that OpenVINO removes.
        self.input_names = [name for one in compiled.inputs for name in one.names if name.startswith("input")]

    def infer(self, feed: dict[str, Any]) -> Sequence[Any]:
        return self.request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()
