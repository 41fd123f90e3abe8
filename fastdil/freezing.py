"""A snapshot of a model for inference."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastdil import swapping, torch_private
from fastdil.replay.capture import Results
from fastdil.replay.replayer import Replayer, call_obstacle


def freeze(model: nn.Module, *, graphs: bool | None = None) -> "Frozen":
    """A function that returns what `model.eval()` does now. Later edits of `model` do not reach it.

    Its stages pack their weights once, at their first call, unless it has hooks or classes of your own.
    On CUDA its calls are replayed as graphs. `graphs` means what it does for `TrainStep`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    with torch.inference_mode(False):
        # Pruning leaves a weight with a history, which `deepcopy` refuses.
        derived = {
            id(value): value.detach().clone()
            for module in model.modules()
            for value in vars(module).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        return Frozen(deepcopy(model, derived), graphs)


class Frozen:
    """What `freeze` returns. It takes the model's arguments, serves any number of threads, and pickles."""

    def __init__(self, model: nn.Module, graphs: bool | None = None) -> None:
        """Takes over `model`, which nobody else may hold."""
        self._model, self._replayer = model, Replayer("freeze", graphs, follows_changes=False)
        model.eval()
        model.requires_grad_(False)
        swapping.keep_weights(model)
        if any(map(_runs_users_code, model.modules())):
            return
        for module in reversed(list(model.modules())):  # a model after its stages
            if hasattr(type(module), "keep_weights"):
                cast(Any, module).keep_weights()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and self._replayer.applies_to(args[0]):
            results = self._replay(args, kwargs)
            if results is not None:
                return results.outputs
        return self._model(*args, **kwargs)

    def _replay(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Results | None:
        """None unless the arguments are tensors, `lengths` and switches such as `return_features`."""
        switches = dict(kwargs)
        lengths, names_mask = switches.pop("lengths", None), kwargs.get("mask") is not None
        no_mask = args[1:] if len(args) == 2 and args[1] is None else ()
        sequences = (*args, switches.pop("mask")) if names_mask else args[: len(args) - len(no_mask)]
        if not all(isinstance(value, bool | None) for value in switches.values()) or call_obstacle(sequences):
            return None

        def forward(inputs: Sequence[Tensor], lengths: Tensor | None) -> Results:
            keywords = switches | ({} if lengths is None else {"lengths": lengths})
            if names_mask:
                *inputs, keywords["mask"] = inputs
            return Results(self._model(*inputs, *no_mask, **keywords))

        options = names_mask, no_mask, *switches.items()
        return self._replayer.run(
            forward, [self._model], options, sequences, lengths, is_masked=len(sequences) > 1
        )

    @property
    def replays(self) -> int:
        """How many calls so far were replayed as a CUDA graph."""
        return self._replayer.replays

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self._model, self._replayer.choice)


def _runs_users_code(module: nn.Module) -> bool:
    """Such code may edit a stage's weights on each call, as a hypernetwork does, and leave no trace."""
    is_known = type(module).__module__.startswith(("fastdil.", "torch.nn."))
    return not is_known or "forward" in vars(module) or any(torch_private.hook_tables(module))
