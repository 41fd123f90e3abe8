"""Replays a frozen model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastdil.replay.capture import Results
from fastdil.replay.replayer import Replayer, call_obstacle


def replayed_call(
    replayer: Replayer, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> Results | None:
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
        return Results(model(*inputs, *no_mask, **keywords))

    options = names_mask, no_mask, *switches.items()
    return replayer.run(forward, [model], options, sequences, lengths, is_masked=len(sequences) > 1)
