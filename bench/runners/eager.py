"""Runs a torch module: a forward pass, or forward, backward and fused Adam."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fastdil
from bench.accuracy import Values
from bench.case import Batch
from bench.memory import allocated_by
from bench.runners import Runner, Step
from bench.trial import Trial
from fastdil.replay.graphs import bucket


class TorchRunner(Runner):
    def __init__(
        self, trial: Trial, module: nn.Module, *, deterministic: bool = False, graphed: bool = False
    ) -> None:
        self.trial, self.deterministic, self.graphed = trial, deterministic, graphed
        self.module = module.to(trial.device).train(trial.training)
        self.call: Callable[..., Any] = self.module
        self.autocast = trial.dtype != torch.float32
        # At a changing length cuDNN keeps its heuristic choice of plan, as in real training.
        self.tune_cudnn = trial.fixed_length or graphed
        self.checked, *self.batches = map(own_leaves, (trial.checked, *trial.batches))
        self.bucketed = graphed and not trial.fixed_length
        if self.bucketed:
            self.checked, *self.batches = map(self._in_its_bucket, (self.checked, *self.batches))
        self.parameters = [p for _, p in sorted(module.named_parameters()) if p.requires_grad]
        self.input_leaves = [x for batch in (self.checked, *self.batches) for x in batch if x.requires_grad]
        self.optimizer = None
        if trial.training and self.parameters:
            # A rate of 0 costs the same, and everyone keeps the weights that were checked.
            self.optimizer = torch.optim.Adam(self.parameters, lr=0.0, fused=True, capturable=graphed)
        self._incoming: dict[torch.Size, Tensor] = {}

    def _in_its_bucket(self, batch: Batch) -> Batch:
        assert self.trial.case.pad is not None
        return self.trial.case.pad(batch, bucket(batch[0].shape[2]))

    @contextmanager
    def configured(self) -> Iterator[None]:
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        before = cudnn.benchmark, cudnn.deterministic, matmul.allow_tf32
        cudnn.benchmark, cudnn.deterministic = self.tune_cudnn, self.deterministic
        if self.trial.device.type == "cuda":
            matmul.allow_tf32 = True  # as for convolutions, which the plain ASFormer writes as products
        try:
            with fastdil.use_backend(self.trial.settings.backend):
                yield
        finally:
            cudnn.benchmark, cudnn.deterministic = before[:2]
            if self.trial.device.type == "cuda":
                matmul.allow_tf32 = before[2]

    def values(self) -> Values:
        self.module.eval()
        outputs = self._bind(self.checked)()
        self.module.train(self.trial.training)
        if self.bucketed:
            outputs = tuple(x[..., : self.trial.checked[0].shape[2]] if x.dim() else x for x in outputs)
        gradients = []
        if self.trial.training:
            gradients = [_flat_gradient([x]) for x in self.checked if x.requires_grad]
            gradients += [_flat_gradient(self.parameters)] if self.parameters else []
        return Values(outputs, gradients)

    def memory(self) -> tuple[int | None, int | None]:
        if self.graphed:
            return super().memory()
        batch, device = self.batches[0], self.trial.device
        self._clear_gradients()
        peak = allocated_by(partial(self._step, batch), device).peak
        if not self.trial.training:
            return peak, None
        # The sum keeps the graph alive, but not the outputs themselves.
        return peak, allocated_by(lambda: self._forward(batch)[0].sum(), device).held

    def steps(self) -> list[Step]:
        return [self._bind(batch) for batch in self.batches]

    def _bind(self, batch: Batch) -> Callable[[], Batch]:
        step = partial(self._step, batch)
        if not self.bucketed:
            return _captured(step, self._clear_gradients) if self.graphed else step
        replay, video = _captured(step, self._clear_gradients), tuple(x.clone() for x in batch)

        def copy_and_replay() -> Batch:  # as a loop must whose videos share their bucket's graph
            for buffer, x in zip(batch, video, strict=True):
                buffer.copy_(x)
            return replay()

        return copy_and_replay

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.trial.device.type, self.trial.dtype) if self.autocast else nullcontext()

    def _forward(self, batch: Batch) -> Batch:
        with self._autocast():
            result = self.call(*batch)
        return result if isinstance(result, tuple) else (result,)

    def _step(self, batch: Batch) -> Batch:
        if not self.trial.training:
            with torch.inference_mode():
                return self._forward(batch)
        self._clear_gradients()
        outputs = self._forward(batch)
        outputs[0].backward(self._incoming_gradient(outputs[0]) if outputs[0].dim() else None)
        if self.optimizer:
            self.optimizer.step()
        return tuple(output.detach() for output in outputs)

    def _incoming_gradient(self, output: Tensor) -> Tensor:
        """Stands in for the rest of a network, behind an output that is no loss."""
        if output.shape not in self._incoming:
            gradient = torch.rand(output.shape, generator=torch.Generator().manual_seed(0))
            self._incoming[output.shape] = gradient.to(output.device, output.dtype)
        return self._incoming[output.shape]

    def _clear_gradients(self) -> None:
        for leaf in (*self.parameters, *self.input_leaves):
            leaf.grad = None


def true_values(trial: Trial) -> Values:
    runner = TorchRunner(trial, trial.plain().double())
    runner.checked = own_leaves(tuple(x.double() if x.is_floating_point() else x for x in trial.checked))
    runner.autocast, runner.optimizer = False, None
    return runner.values()


def own_leaves(batch: Batch) -> Batch:
    """The same memory, with gradients of their own."""
    return tuple(x.detach().requires_grad_(x.requires_grad) for x in batch)


def _flat_gradient(leaves: Any) -> Tensor:
    return torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in leaves])


def _captured(step: Callable[[], Batch], clear_gradients: Callable[[], None]) -> Callable[[], Batch]:
    """The whole step as one CUDA graph. Its inputs must never move."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # compiles, picks cuDNN's plans and creates Adam's state
            step()
    torch.cuda.current_stream().wait_stream(stream)
    clear_gradients()
    gc.collect()  # destroying an old graph during a capture would break it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = step()

    def replay() -> Batch:
        graph.replay()
        return outputs

    return replay
