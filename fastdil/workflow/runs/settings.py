"""Everything that decides what a run learns, with the papers' defaults. Each field is also an option."""

from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Any

from fastdil.choices import check_choice
from fastdil.workflow.reporting import InputError

PRECISIONS = ("float32", "bfloat16")
MOST_DOUBLINGS = 24  # the next dilation would span more than a week at 15 fps


def option(name: str) -> str:
    """A field's name on the command line."""
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: Any) -> str:
    return f"no {option(name)}" if not value else option(name) if value is True else f"{option(name)} {value}"


def training(default: Any, about: str, **more: Any) -> Any:
    """A field. `more` may give `choices`, or an integer's `least` and `most`.

    For `--help`, it may say how the default is `shown`, and that the field is one of a paper's `ablation`s.
    """
    return field(default=default, metadata={"about": about, "panel": "Training", **more})


def architecture(default: Any, about: str, **more: Any) -> Any:
    """A field that shapes the model. It is `hidden` if the keys and shapes of a checkpoint cannot show it."""
    return training(default, about, panel="Model", **more)


@dataclass(frozen=True)
class AdamSettings:
    """How Adam runs."""

    epochs: int = training(50, "Passes over the training videos.", least=1, most=10**9)
    batch_size: int = training(1, "Videos in a step, in each process.", least=1)
    learning_rate: float = training(5e-4, "Adam's learning rate.")
    weight_decay: float = training(0.0, "Adam's weight decay.")
    seed: int = training(0, "The random seed. Repeat it to train a run with each.", least=0)
    precision: str = training(
        "float32",
        "The arithmetic of training. bfloat16 is faster on hardware that has it.",
        choices=PRECISIONS,
    )

    def __post_init__(self) -> None:
        for one in fields(self):
            value, least, choices = getattr(self, one.name), *map(one.metadata.get, ("least", "choices"))
            if choices:
                check_choice(option(one.name), value, choices, InputError)
            if least is not None and not value is one.default is None:
                self.require(
                    one.name, isinstance(value, int) and value >= least, f"an integer of at least {least}"
                )
                most = one.metadata.get("most", inf)
                self.require(one.name, value <= most, f"at most {most:,}")
            if one.type is float:
                self.require(one.name, 0 <= value < inf, "at least 0")
        self.require("learning_rate", self.learning_rate > 0, "above 0")

    def require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise InputError(f"{option(name)} must be {expected}, got {getattr(self, name)!r}")


@dataclass(frozen=True)
class Settings(AdamSettings):
    """A backbone and its training. `models.settings_for` supplies the defaults that depend on the model."""

    model: str = architecture("ms-tcn++", "ms-tcn++sh shares one refinement stage.")
    stages: int = architecture(4, "Stages, the first included.", least=1, most=1000)
    layers: int = architecture(11, "Layers in the first stage.", least=1, most=1000)
    later_layers: int = architecture(10, "Layers in each later stage.", least=1, most=1000)
    max_dilation: int | None = architecture(
        None, "Dilations restart from 1 after this one.", least=1, ablation=True, hidden=True
    )
    width: int = architecture(64, "Channels in each layer.", least=1, most=16384)
    kernel_size: int = architecture(3, "Taps of a dilated convolution.", least=1, most=1024)
    causal: bool = architecture(False, "Look at no later frame.", hidden=True)
    dropout: float = architecture(0.5, "The rate in each layer.")
    dual_form: str = architecture(
        "official",
        "Follow the code or the equations.",
        choices=("official", "paper"),
        ablation=True,
        hidden=True,
    )
    dual_layers: bool = architecture(False, "Dual dilated layers in every stage.", ablation=True)
    pass_features: bool = architecture(False, "Later stages also get features.", ablation=True)
    window_form: str = architecture(
        "official",
        "asformer: windows in blocks, or centred on each frame.",
        choices=("official", "paper"),
        ablation=True,
        hidden=True,
    )
    channel_masking: float = architecture(0.3, "asformer: the share of input features that training drops.")
    key_ratio: int = architecture(2, "asformer: queries and keys have --width / this channels.", least=1)
    value_ratio: int = architecture(2, "asformer: values have --width / this channels.", least=1)
    boundaries: bool = architecture(False, "Also predict boundaries and vote between them, as asrf does.")
    boundary_stages: int = architecture(4, "Stages that predict boundaries.", least=1, most=1000)
    loss: str = training(
        "tmse",
        "Cross-entropy alone, or with that smoothing term.",
        choices=("ce", "kl", "tmse"),
        ablation=True,
    )
    smoothing: float = training(0.15, "Lambda, the smoothing term's weight.", ablation=True)
    tau: float = training(4.0, "Where the truncated MSE is cut.", ablation=True)
    sample_rate: int = training(1, "Use every Nth frame.", least=1, most=10**6, shown="1; 50salads: 2")
    standardize: bool = training(
        False, "Scale each feature by the training videos' mean and deviation.", shown="on for prepared data"
    )
    class_weights: bool = training(False, "Give rare classes more weight in the loss.")
    noise: float = training(
        0.0, "The deviation of the noise that training adds to the features.", shown="0; poses: 0.5"
    )
    average_weights: bool = training(
        False, "Keep a running average of the weights, in which later steps count more.", shown="on for poses"
    )
    validation: str | None = training(
        None, "Videos to score after each epoch: a share of the training ones, such as 0.2, or a bundle."
    )
    patience: int | None = training(
        None, "Keep the epoch that validates best, and stop after this many with no better one.", least=1
    )
    init: str | None = training(
        None, "Start from this run or .model file, whose architecture is the default."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("kernel_size", self.causal or self.kernel_size % 2 == 1, "odd unless --causal")
        for name in ("dropout", "channel_masking"):
            self.require(name, getattr(self, name) < 1, "below 1")
        self.require("patience", not self.patience or bool(self.validation), "given with --validation")
        if self.max_dilation is None or self.max_dilation >= 2**MOST_DOUBLINGS:
            expected = f"at most {MOST_DOUBLINGS} unless dilations restart, as with --max-dilation 512"
            for name in ("layers", "later_layers"):
                self.require(name, getattr(self, name) <= MOST_DOUBLINGS, expected)

    def without_boundaries(self) -> "Settings":
        return (
            replace(self, boundaries=False, boundary_stages=Settings.boundary_stages)
            if self.boundaries
            else self
        )


def architecture_fields(kind: type[AdamSettings] = Settings) -> list[str]:
    return [one.name for one in fields(kind) if one.metadata["panel"] == "Model"]


def hidden_fields() -> list[str]:
    return [one.name for one in fields(Settings) if one.metadata.get("hidden")]
