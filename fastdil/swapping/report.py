"""What `swap` did, and what it left."""

from collections.abc import Iterator
from dataclasses import dataclass

Entries = tuple[tuple[str, str], ...]  # each a module's name in the model, and a description or a reason
IN_SERIES = "in series"
_MOST_LIKE_LINES = 3


@dataclass(frozen=True, repr=False)
class Report:
    fused_layers: int  # a convolution of a series counts as one, and one that runs several times counts once
    stacks: Entries
    near_misses: Entries
    untraced: Entries  # parents that run as written around fused children
    without_kernels: Entries  # stacks that are fused as soon as they move to a device that has kernels
    advice: Entries  # what would gain more than swap can

    def __repr__(self) -> str:
        fused = f"Fused {counted(self.fused_layers, 'layer')} in {counted(len(self.stacks), 'stack')}"
        lines = [fused] if self.stacks or not self.without_kernels else []
        lines += _condensed(self.stacks)
        if any(IN_SERIES in text for _, text in self.stacks):
            lines.append("A series runs on the CPU's kernels where they win, and in plain PyTorch on CUDA.")
        for title, entries in (
            ("Recognised, but run in plain PyTorch on this device", self.without_kernels),
            ("Not fused", self.near_misses),
            ("Run as written", self.untraced),
            ("To go faster", self.advice),
        ):
            if entries:
                lines += [title, *_condensed(entries)]
        return "\n".join(lines)


def _condensed(entries: Entries) -> Iterator[str]:
    for text in dict.fromkeys(text for _, text in entries):
        names = [name for name, its_text in entries if its_text == text]
        if len(names) > _MOST_LIKE_LINES:
            names = [f"{names[0]} and {len(names) - 1} more"]
        yield from (f"  {name}: {text}" for name in names)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
