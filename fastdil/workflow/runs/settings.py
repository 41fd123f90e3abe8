"""Everything that decides what a run learns. The defaults are the papers'."""

from dataclasses import dataclass
from math import inf
from typing import Any, Literal, get_args

from fastdil.workflow.reporting import InputError

ModelName = Literal["ss-tcn", "ms-tcn", "ms-tcn++", "ms-tcn++sh"]
DualForm = Literal["official", "paper"]
LossName = Literal["ce", "kl", "tmse"]

MOST_DOUBLINGS = 24  # the next dilation would span more than a week at 15 fps


def option(field: str) -> str:
    """A field's name on the command line."""
    return "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Schedule:
    """How Adam runs."""

    epochs: int = 50
    batch_size: int = 1  # videos, in each process
    learning_rate: float = 5e-4
    weight_decay: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_counts(1, "epochs", "batch_size")
        self._check_counts(0, "seed")
        self._check("learning_rate", 0 < self.learning_rate < inf, "above 0")
        self._check("weight_decay", 0 <= self.weight_decay < inf, "at least 0")

    def _check(self, field: str, valid: bool, expected: str) -> None:
        if not valid:
            raise InputError(f"{option(field)} must be {expected}, got {getattr(self, field)!r}")

    def _check_counts(self, least: int, *fields: str) -> None:
        for field in fields:
            value = getattr(self, field)
            self._check(field, isinstance(value, int) and value >= least, f"an integer of at least {least}")

    def _check_choice(self, field: str, choices: Any) -> None:
        self._check(
            field, getattr(self, field) in get_args(choices), f"one of {', '.join(get_args(choices))}"
        )


@dataclass(frozen=True)
class Settings(Schedule):
    """A backbone and its training. `for_model` supplies the depths that depend on the model."""

    model: ModelName = "ms-tcn++"
    stages: int = 4
    layers: int = 11
    later_layers: int = 10
    max_dilation: int | None = None
    width: int = 64
    kernel_size: int = 3
    causal: bool = False
    dropout: float = 0.5
    dual_form: DualForm = "official"
    dual_layers: bool = False
    pass_features: bool = False
    loss: LossName = "tmse"
    smoothing: float = 0.15
    tau: float = 4.0
    sample_rate: int = 1

    @classmethod
    def for_model(cls, model: ModelName = "ms-tcn++", **options: Any) -> "Settings":
        if model in ("ss-tcn", "ms-tcn"):
            layers = options.get("layers", 10)
            stages = 1 if model == "ss-tcn" else 4
            options = {"stages": stages, "layers": layers, "later_layers": layers, **options}
        return cls(model=model, **options)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("model", ModelName)
        self._check_choice("dual_form", DualForm)
        self._check_choice("loss", LossName)
        self._check_counts(1, "stages", "layers", "later_layers", "width", "kernel_size", "sample_rate")
        self._check("stages", self.model != "ss-tcn" or self.stages == 1, "1 for ss-tcn")
        self._check("kernel_size", self.causal or self.kernel_size % 2 == 1, "odd unless --causal")
        self._check("dropout", 0 <= self.dropout < 1, "at least 0 and below 1")
        self._check("smoothing", 0 <= self.smoothing < inf, "at least 0")
        self._check("tau", 0 <= self.tau < inf, "at least 0")
        if self.max_dilation is not None:
            self._check_counts(1, "max_dilation")
        if self.max_dilation is None or self.max_dilation >= 2**MOST_DOUBLINGS:
            expected = f"at most {MOST_DOUBLINGS} unless dilations restart, as with --max-dilation 512"
            for field in ("layers", "later_layers"):
                self._check(field, getattr(self, field) <= MOST_DOUBLINGS, expected)


@dataclass(frozen=True)
class RefinerSettings(Schedule):
    """The refiner's training, and the extra backbones whose errors it learns from."""

    epochs: int = 60
    learning_rate: float = 1e-4
    weight_decay: float = 1e-4
    folds: int = 4
    width: int = 256
    frame_width: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts(2, "folds")
        self._check_counts(4, "width", "frame_width")
        for field in ("width", "frame_width"):
            self._check(field, getattr(self, field) % 4 == 0, "a multiple of 4")
