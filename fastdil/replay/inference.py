"""Replays a frozen model."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastdil.replay.capture import Results
from fastdil.replay.replayer import Replayer, call_obstacle, is_worth_replaying


class ReplayedModel:
    """Calls a model that never changes and needs no gradient: on CUDA by graphs, and elsewhere directly."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.replayer = model, Replayer("freeze", follows_changes=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and is_worth_replaying(args[0]):
            job = _Forward(self.model, dict(kwargs), names_mask=kwargs.get("mask") is not None)
            lengths, sequences = job.switches.pop("lengths", None), args
            if job.names_mask:
                sequences = (*args, job.switches.pop("mask"))
            elif len(args) == 2 and args[1] is None:
                sequences, job = args[:1], job._replace(rest=(None,))
            are_switches = all(isinstance(value, bool | None) for value in job.switches.values())
            if are_switches and call_obstacle(sequences) is None:
                results = self.replayer.run(job, sequences, lengths)
                if results is not None:
                    return results.outputs
        return self.model(*args, **kwargs)


class _Forward(NamedTuple):
    model: nn.Module
    switches: dict[str, Any]
    names_mask: bool  # the last sequence is the keyword argument `mask`
    rest: tuple[None, ...] = ()  # positional arguments after the sequences

    def roots(self) -> Sequence[Any]:
        return [self.model]

    def options(self) -> Hashable:
        return self.names_mask, self.rest, *self.switches.items()

    def trained(self) -> Sequence[Tensor]:
        return ()

    def ordinary(self, sequences: Sequence[Tensor], lengths: Any) -> Results:
        keywords = self.switches | ({} if lengths is None else {"lengths": lengths})
        if self.names_mask:
            *sequences, keywords["mask"] = sequences
        return Results(self.model(*sequences, *self.rest, **keywords))

    def recorded(self, sequences: Sequence[Tensor], lengths: Any) -> Results:
        return self.ordinary(sequences, lengths)
