"""The refiner's training, and the extra backbones whose errors it learns from."""

from dataclasses import dataclass

from fastdil.workflow.runs.settings import PRECISIONS, AdamSettings, architecture, hidden_fields, training

MODEL_FILE_OPTIONS = (*hidden_fields(), "sample_rate")  # what a backbone's `.model` file may not record

# By format, what its runs did where they record no value and today's default differs.
UNRECORDED: dict[int, dict[str, object]] = {
    1: {"class_head": True, "frame_head": False, "backbone_share": 0.0},
    2: {"backbone_share": 0.0},
}


@dataclass(frozen=True)
class RefinerSettings(AdamSettings):
    epochs: int = training(60, "Passes over the training videos.", least=1)
    learning_rate: float = training(1e-4, "Adam's first learning rate, which falls by 5% each epoch.")
    weight_decay: float = training(1e-4, "Adam's weight decay.")
    seed: int = training(0, "As for train.", least=0, shown="the run's")
    precision: str = training(
        "float32", "The arithmetic that trains the extra backbones.", choices=PRECISIONS, shown="the run's"
    )
    folds: int = training(4, "Extra backbones, each trained without some videos.", least=2, most=1000)
    fold_epochs: int | None = training(
        None, "Epochs of each extra backbone.", least=1, most=10**9, shown="the run's"
    )
    width: int = architecture(256, "Channels of the segment decoder.", least=4, most=4096)
    frame_width: int = architecture(64, "Channels of the frame encoder.", least=4, most=4096)
    backbone_share: float = architecture(
        0.5, "The backbone's share in the frame head's logits.", ablation=True
    )
    class_head: bool | None = architecture(
        None, "Correct the segments' classes.", shown="if the folds find too many segments", ablation=True
    )
    offset_head: bool = architecture(True, "Move the segments' boundaries.", ablation=True)
    frame_head: bool = architecture(
        True, "Classify each frame first. The paper's model does not.", ablation=True
    )
    frame_attention: bool = architecture(True, "Segments attend to nearby frames.", ablation=True)
    segment_attention: bool = architecture(True, "Segments attend to each other.", ablation=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("width", "frame_width"):
            self.require(name, getattr(self, name) % 4 == 0, "a multiple of 4")
        self.require(
            "offset_head", self.class_head is not False or self.offset_head, "on with --no-class-head"
        )
        self.require("backbone_share", self.backbone_share <= 1, "at most 1")
