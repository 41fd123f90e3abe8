"""The refiner's training, and the extra backbones whose errors it learns from."""

from dataclasses import dataclass

from fastdil.workflow.runs.settings import Schedule, architecture, training

# What a run of format 1 did, for the fields that it does not record and whose default has changed since.
IN_FORMAT_1: dict[str, object] = {}


@dataclass(frozen=True)
class RefinerSettings(Schedule):
    epochs: int = training(60, "Passes over the training videos.", least=1)
    learning_rate: float = training(1e-4, "Adam's learning rate.")
    weight_decay: float = training(1e-4, "Adam's weight decay.")
    seed: int = training(0, "As for train.", least=0, shown="the run's")
    folds: int = training(4, "Extra backbones, each blind to some videos.", least=2)
    width: int = architecture(256, "Channels of the segment decoder.", least=4)
    frame_width: int = architecture(64, "Channels of the frame encoder.", least=4)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "frame_width"):
            self._check(name, getattr(self, name) % 4 == 0, "a multiple of 4")
