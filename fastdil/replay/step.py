"""One call for a whole training step."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdil import checks, torch_private
from fastdil.backends import device_type
from fastdil.checks import Lengths
from fastdil.replay import updates
from fastdil.replay.capture import Results
from fastdil.replay.replayer import Replayer, call_obstacle, is_worth_replaying
from fastdil.replay.watch import are_same

_grad = attrgetter("grad")


class TrainStep:
    """`zero_grad`, `criterion(model(features), target)`, `backward`, clipping and `optimizer.step()`.

    On CUDA the step is replayed as graphs. A criterion with `takes_features = True` also gets `features=`.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[..., Tensor],
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        if not (isinstance(model, nn.Module) and callable(criterion) and isinstance(optimizer, Optimizer)):
            kinds = ", ".join(type(one).__name__ for one in (model, criterion, optimizer))
            raise TypeError(f"TrainStep takes a module, a callable criterion and an optimizer, got {kinds}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, got {max_grad_norm}")
        self.model, self.criterion, self.optimizer = model, criterion, optimizer
        self.max_grad_norm = max_grad_norm
        self._replayer, self._update = Replayer("TrainStep"), updates.ReplayedUpdate()
        self._gradients: dict[int, Tensor] = {}

    @property
    def replays(self) -> int:
        """How many steps so far were replayed as a graph."""
        return self._replayer.replays

    def __call__(
        self, features: Tensor, target: Any, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Any]:
        """Returns the loss and the output, detached. `lengths` goes to the model and the criterion."""
        checks.check_tensor("features", features)
        parameters, sequences, results = updates.parameters_of(self.optimizer), (features, target), None
        job = _Gradients(
            self.model, self.criterion, self.optimizer, self.max_grad_norm, parameters, self._gradients
        )
        if is_worth_replaying(features) and torch.is_grad_enabled():
            if reason := call_obstacle(sequences) or job.obstacle():
                self._replayer.notice(reason)
            else:
                results = self._replayer.run(job, sequences, lengths)
        if results is None:
            results = job.ordinary(sequences, lengths)
            updates.ordinary_update(self.optimizer)
            return results.outputs
        if not are_same(list(map(_grad, parameters)), results.shared):  # as after a `zero_grad`
            job.attach(results.shared)
        self._update(self.optimizer, parameters, results.shared)
        return results.outputs


class _Gradients(NamedTuple):
    """All of a step but the update, as a `replayer.Job`."""

    model: nn.Module
    criterion: Callable[..., Tensor]
    optimizer: Optimizer
    max_grad_norm: float | None
    parameters: list[Tensor]
    buffers: dict[int, Tensor]  # where all graphs leave the gradient of each parameter, by its index

    def roots(self) -> Sequence[Any]:
        return [self.model, self.criterion, *self.parameters]

    def options(self) -> Hashable:
        return self.max_grad_norm

    def trained(self) -> Sequence[Tensor]:
        return self.parameters

    def obstacle(self) -> str | None:
        if torch_private.has_gradient_hooks(self.parameters) or updates.has_own_zero_grad(self.optimizer):
            return "a parameter's hook, or the optimizer's own zero_grad, must run at every step"
        return None

    def ordinary(self, sequences: Sequence[Any], lengths: Any) -> Results:
        features, target = sequences
        if updates.has_own_zero_grad(self.optimizer):
            self.optimizer.zero_grad()
        else:
            self.attach([None] * len(self.parameters))
        padding = {} if lengths is None else {"lengths": lengths}
        extra = {"features": features} if getattr(self.criterion, "takes_features", False) else {}
        device = device_type(features)
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        if autocast:
            torch.clear_autocast_cache()  # around a whole loop, it would hold the weights of an earlier step
        output = self.model(features, **padding)
        loss = self.criterion(output, target, **extra, **padding)
        if autocast:
            torch.clear_autocast_cache()
        with torch.autocast(device, enabled=False) if autocast else nullcontext():
            loss.backward()
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
        if isinstance(output, Tensor):
            output = output.detach()
        else:
            output = torch_private.pytree.tree_map_only(Tensor, Tensor.detach, output)
        return Results((loss.detach(), output), list(map(_grad, self.parameters)))

    def recorded(self, sequences: Sequence[Tensor], lengths: Any) -> Results:
        outputs, fresh = self.ordinary(sequences, lengths)
        kept = [None if grad is None else self._buffer(index) for index, grad in enumerate(fresh)]
        targets, sources = ([grad for grad in side if grad is not None] for side in (kept, fresh))
        if targets:
            torch_private.copy_each(targets, sources)
        self.attach(kept)
        return Results(outputs, kept)

    def attach(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient

    def _buffer(self, index: int) -> Tensor:
        known, parameter = self.buffers.get(index), self.parameters[index]
        if known is None or _layout(known) != _layout(parameter):
            known = self.buffers[index] = torch.empty_like(parameter)
        return known


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
