"""What `swap` did, and what it left."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Report:
    """Each entry is a module's name in the model, and a description or a reason."""

    fused_layers: int  # a layer that runs several times counts once
    stacks: tuple[tuple[str, str], ...]
    near_misses: tuple[tuple[str, str], ...]
    untraced: tuple[tuple[str, str], ...]  # parents that run as written around fused children

    def __repr__(self) -> str:
        lines = [f"Fused {counted(self.fused_layers, 'layer')} in {counted(len(self.stacks), 'stack')}"]
        lines += [f"  {name}: {text}" for name, text in self.stacks]
        for title, entries in (("Not fused", self.near_misses), ("Run as written", self.untraced)):
            if entries:
                lines += [title, *(f"  {name}: {text}" for name, text in entries)]
        return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
