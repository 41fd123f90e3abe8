"""One call for a whole training step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdil import checks, torch_private
from fastdil.backends import device_type
from fastdil.checks import Lengths
from fastdil.replay import updates
from fastdil.replay.capture import Results
from fastdil.replay.replayer import Replayer, are_same, call_obstacle

_grad = attrgetter("grad")


class TrainStep:
    """`zero_grad`, `criterion(model(features), target)`, `backward`, clipping and `optimizer.step()`.

    On CUDA the step is replayed as graphs if the model and the criterion are fastdil's and torch's own code.
    `graphs=True` replays your code too, with the Python values that it read at first, and `False` nothing.
    A criterion with `takes_features = True` also gets `features=`.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Callable[..., Tensor],
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        graphs: bool | None = None,
    ) -> None:
        if not (isinstance(model, nn.Module) and callable(criterion) and isinstance(optimizer, Optimizer)):
            kinds = ", ".join(type(one).__name__ for one in (model, criterion, optimizer))
            raise TypeError(f"TrainStep takes a module, a callable criterion and an optimizer, got {kinds}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, got {max_grad_norm}")
        self.model, self.criterion, self.optimizer = model, criterion, optimizer
        self.max_grad_norm = max_grad_norm
        self._replayer, self._update = Replayer("TrainStep", graphs), updates.ReplayedUpdate()
        self._gradients: dict[Any, Tensor] = {}

    @property
    def replays(self) -> int:
        """How many steps so far were replayed as a graph."""
        return self._replayer.replays

    def __call__(
        self, features: Tensor, target: Any, *, mask: Tensor | None = None, lengths: Lengths | None = None
    ) -> tuple[Tensor, Any]:
        """Returns the loss and the output, detached. The model and the criterion get `mask` or `lengths`."""
        checks.check_tensor("features", features)
        if mask is not None and lengths is not None:
            raise ValueError("pass either mask or lengths, not both")
        if mask is not None and not getattr(self.criterion, "takes_mask", True):
            raise ValueError(f"{type(self.criterion).__name__} takes no mask: pass lengths instead")
        sequences = (features, target) if mask is None else (features, target, mask)
        parameters = updates.parameters_of(self.optimizer)
        results = self._replay(parameters, sequences, lengths)
        if results is None:
            results = self._compute_gradients(parameters, sequences, lengths)
            updates.ordinary_update(self.optimizer)
        else:
            if not are_same(list(map(_grad, parameters)), results.shared):  # as after a `zero_grad`
                _attach(parameters, results.shared)
            self._update(self.optimizer, parameters, results.shared)
        torch.clear_autocast_cache()  # it may hold copies of the weights from before the update
        return results.outputs

    def _replay(self, parameters: list[Tensor], sequences: Sequence[Any], lengths: Any) -> Results | None:
        if not (self._replayer.applies_to(sequences[0]) and torch.is_grad_enabled()):
            return None
        reason = call_obstacle(sequences)
        if torch_private.has_gradient_hooks(parameters) or updates.has_own_zero_grad(self.optimizer):
            reason = "a parameter's hook, or the optimizer's own zero_grad, must run at every step"
        if reason is not None:
            self._replayer.notice(reason)
            return None
        torch.clear_autocast_cache()  # its copies of the weights keep an autograd graph alive
        function, roots = partial(self._fill_buffers, parameters), [self.model, self.criterion, *parameters]
        return self._replayer.run(function, roots, self.max_grad_norm, sequences, lengths, len(sequences) > 2)

    def _compute_gradients(self, parameters: list[Tensor], sequences: Sequence[Any], lengths: Any) -> Results:
        """All of a step but the update."""
        features, target, *mask = sequences
        if updates.has_own_zero_grad(self.optimizer):
            self.optimizer.zero_grad()
        else:
            _attach(parameters, [None] * len(parameters))
        padding = {} if lengths is None else {"lengths": lengths}
        extra = {"features": features} if getattr(self.criterion, "takes_features", False) else {}
        # A graph must convert the weights itself, and must leave none of its own tensors in the cache.
        torch.clear_autocast_cache()
        output = self.model(features, *mask, **padding)
        loss = self.criterion(output, target, *mask, **extra, **padding)
        torch.clear_autocast_cache()
        device = device_type(features)
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocast else nullcontext():
            loss.backward()
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        output = torch_private.pytree.tree_map_only(Tensor, Tensor.detach, output)
        return Results((loss.detach(), output), list(map(_grad, parameters)))

    def _fill_buffers(self, parameters: list[Tensor], sequences: Sequence[Tensor], lengths: Any) -> Results:
        """The same, with each gradient copied to a buffer that all graphs share."""
        outputs, fresh = self._compute_gradients(parameters, sequences, lengths)
        kept = [None if grad is None else self._buffer(i, parameters[i]) for i, grad in enumerate(fresh)]
        targets, sources = ([grad for grad in side if grad is not None] for side in (kept, fresh))
        if targets:
            torch_private.copy_each(targets, sources)
        _attach(parameters, kept)
        return Results(outputs, kept)

    def _buffer(self, index: int, like: Tensor) -> Tensor:
        key = index, like.shape, like.stride(), like.dtype, like.device
        if key not in self._gradients:
            self._gradients[key] = torch.empty_like(like)
        return self._gradients[key]


def _attach(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
