"""What `swap` did, and what it left."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

Entries = tuple[tuple[str, str], ...]  # each a module's name in the model, and a description or a reason
_LONGEST_LISTED_RUN = 4


@dataclass(frozen=True, repr=False)
class Report:
    fused_layers: int  # a layer that runs several times counts once
    stacks: Entries
    near_misses: Entries
    untraced: Entries  # parents that run as written around fused children
    without_kernels: Entries  # stacks that are fused as soon as they move to a device that has kernels

    def __repr__(self) -> str:
        fused = f"Fused {counted(self.fused_layers, 'layer')} in {counted(len(self.stacks), 'stack')}"
        lines = [fused] if self.stacks or not self.without_kernels else []
        lines += [f"  {name}: {text}" for name, text in self.stacks]
        for title, entries in (
            ("Recognised, but run in plain PyTorch on this device", self.without_kernels),
            ("Not fused", self.near_misses),
            ("Run as written", self.untraced),
        ):
            if entries:
                lines += [title, *_condensed(entries)]
        return "\n".join(lines)


def _condensed(entries: Entries) -> Iterator[str]:
    for text, run in groupby(entries, lambda entry: entry[1]):
        names = [name for name, _ in run]
        if len(names) > _LONGEST_LISTED_RUN:
            names = [f"{names[0]} and the next {len(names) - 1}"]
        yield from (f"  {name}: {text}" for name in names)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
