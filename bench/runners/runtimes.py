"""Runs a module's ONNX export in ONNX Runtime or OpenVINO, on the CPU."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from bench.accuracy import Values
from bench.case import Batch
from bench.runners import Runner, Step
from bench.trial import Trial


def export(trial: Trial) -> bytes:
    """Shapes are static unless the length changes, which lets a runtime plan for them."""
    names = [f"input{index}" for index in range(len(trial.checked))]
    axes = {name: changing for name, changing in zip(names, trial.changing_axes(), strict=True) if changing}
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # The tracing exporter gives the same operators as the default one, in a tenth of the time.
        torch.onnx.export(
            trial.plain(), trial.checked, buffer, input_names=names, dynamic_axes=axes, dynamo=False
        )
    return buffer.getvalue()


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
