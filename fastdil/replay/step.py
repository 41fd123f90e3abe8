"""One call for a whole training step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastdil import checks, torch_private
from fastdil.backends import device_type
from fastdil.checks import Lengths
from fastdil.replay import updates


class TrainStep:
    """`zero_grad`, `criterion(model(features), target)`, `backward`, clipping and `optimizer.step()`.

    A criterion whose attribute `takes_features` is true also gets `features=`.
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

    def __call__(
        self, features: Tensor, target: Any, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Any]:
        """Returns the loss and the output, detached. `lengths` goes to the model and the criterion."""
        checks.check_tensor("features", features)
        results = self._gradients(features, target, lengths)
        updates.ordinary_update(self.optimizer)
        return results

    def _gradients(self, features: Tensor, target: Any, lengths: Lengths | None) -> tuple[Tensor, Any]:
        """All of a step but the update."""
        updates.clear_gradients(self.optimizer)
        padding = {} if lengths is None else {"lengths": lengths}
        extra = {"features": features} if getattr(self.criterion, "takes_features", False) else {}
        device = device_type(features)
        autocast = torch.is_autocast_enabled(device)
        if autocast:
            torch.clear_autocast_cache()  # around a whole loop, it would hold the weights of an earlier step
        output = self.model(features, **padding)
        loss = self.criterion(output, target, **extra, **padding)
        if autocast:
            with torch.autocast(device, enabled=False):
                loss.backward()
            torch.clear_autocast_cache()
        else:
            loss.backward()
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(updates.parameters_of(self.optimizer), self.max_grad_norm)
        if isinstance(output, Tensor):
            return loss.detach(), output.detach()
        return loss.detach(), torch_private.pytree.tree_map_only(Tensor, Tensor.detach, output)
