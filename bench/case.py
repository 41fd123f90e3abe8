"""What is measured, and under which settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

SUITES = ("quick", "default", "grid", "gpu")
MODES = ("inference", "training")
DTYPES = ("float32", "bfloat16", "float16")
PEERS = ("eager", "deterministic", "compile", "onnxruntime", "openvino")
EAGER = ("eager",)
UNCOMPILED = tuple(peer for peer in PEERS if peer != "compile")

# Frames at 15 fps: a GTEA video, a 50Salads video, an hour, and six videos of 6,000 on average.
SHORT, TYPICAL, HOUR = (1_000,), (6_000,), (54_000,)
CHANGING = (6_011, 4_153, 7_803, 4_729, 8_327, 4_977)
LENGTHS: tuple[tuple[int, ...], ...] = (SHORT, TYPICAL, HOUR, CHANGING)

Batch = tuple[Tensor, ...]


@dataclass(frozen=True)
class Settings:
    """The choices that hold for a whole run."""

    suites: tuple[str, ...] = ("default",)
    device: str = "cpu"
    backend: str = "cpu"
    dtype: str = "float32"
    threads: int = 1
    budget: float = 1.5  # seconds of timing for each case
    rounds: int = 3  # at least, whatever the budget
    patterns: tuple[str, ...] = ()
    modes: tuple[str, ...] = MODES
    peers: tuple[str, ...] = PEERS
    checkpoints: tuple[Path, ...] = ()
    compile_mode: str = "default"
    time_wrong: bool = False  # time a contestant that disagrees too, without ranking it


@dataclass(frozen=True)
class Case:
    """One computation, as a plain module and as fastdil runs it.

    A module returns a tensor or a tuple of them. Training goes backward from the first.
    """

    name: str
    mode: str
    frames: tuple[int, ...]  # successive steps cycle through these lengths
    inputs: Callable[[int], Batch]  # a length's arguments, on the CPU
    plain: Callable[[], nn.Module]
    fused: Mapping[str, Callable[[nn.Module], nn.Module]]  # each is given its own copy of the plain module
    peers: tuple[str, ...] = PEERS
    dtype: str | None = None  # these two override the settings
    threads: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # set before torch is imported
    checked_frames: int | None = None  # a shorter length to check, where the real one cannot be
    pad: Callable[[Batch, int], Batch] | None = None  # lets the plain module run a batch at a greater length
    per_frame: bool = False  # also report time and memory for each frame
    headline: bool = False  # runs first
    target: float | None = None  # a speed-up that you hope for; it is saved beside the figures

    @property
    def label(self) -> str:
        return f"{self.name}/{self.mode}/{self.frames[0] if len(self.frames) == 1 else 'changing'}"


@dataclass(frozen=True)
class Probe:
    """A measurement that is no race: `run` returns named figures."""

    name: str
    mode: str
    run: Callable[[Settings], Mapping[str, float]]
    environment: Mapping[str, str] = field(default_factory=dict)
    headline: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}/{self.mode}"
