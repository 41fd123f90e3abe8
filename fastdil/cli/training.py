"""The commands that train."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from fastdil.cli.options import ALL_SPLITS, Background, Data, Device, given_settings, split_option
from fastdil.cli.output import show_scores
from fastdil.workflow.reporting import log
from fastdil.workflow.runs.settings import DualForm, LossName, ModelName, RefinerSettings, Settings


def _model(help_text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel="Model", **more)


def _training(help_text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel="Training", **more)


Out = Annotated[Path, Option(help="The run folder to create.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, with its own settings.")]
Epochs = Annotated[int, _training("Passes over the training videos.")]
BatchSize = Annotated[int, _training("Videos in a step, in each process.")]
LearningRate = Annotated[float, _training("Adam's learning rate.")]
WeightDecay = Annotated[float, _training("Adam's weight decay.")]
Seed = Annotated[int, _training("Decides the first weights, the order of videos and dropout.")]


def demo(
    out: Annotated[Path, Option(help="The folder to create.")] = Path("fastdil-demo"), device: Device = "auto"
) -> None:
    """Generate a small data set, train on it, print the scores and draw a timeline."""
    from fastdil.workflow import demo

    show_scores({"test": demo.demo(out, device=device)})
    log.info(f"wrote {out / demo.TIMELINE}")


def train(
    context: Context,
    data: Data,
    out: Out,
    split: Annotated[str | None, split_option("The split, by default 1; all cross-validates.")] = None,
    resume: Resume = False,
    background: Background = None,
    device: Device = "auto",
    model: Annotated[ModelName, _model("ms-tcn++sh shares one refinement stage.")] = Settings.model,
    stages: Annotated[int | None, _model("Stages, the first included.", show_default="4")] = None,
    layers: Annotated[int | None, _model("In the first stage.", show_default="10; ms-tcn++: 11")] = None,
    later_layers: Annotated[
        int | None, _model("In each later stage.", show_default="--layers; ms-tcn++: 10")
    ] = None,
    max_dilation: Annotated[int | None, _model("Dilations restart from 1 after this one.")] = None,
    width: Annotated[int, _model("Channels in each layer.")] = Settings.width,
    kernel_size: Annotated[int, _model("Taps of a dilated convolution.")] = Settings.kernel_size,
    causal: Annotated[bool, _model("Look at no later frame.", "--causal")] = False,
    dropout: Annotated[float, _model("The rate in each layer.")] = Settings.dropout,
    dual_form: Annotated[DualForm, _model("As in the official code, or the equations.")] = Settings.dual_form,
    dual_layers: Annotated[bool, _model("Dual dilated layers in every stage.", "--dual-layers")] = False,
    pass_features: Annotated[bool, _model("Later stages also get features.", "--pass-features")] = False,
    loss: Annotated[
        LossName, _training("Cross-entropy alone, with KL or with truncated MSE.")
    ] = Settings.loss,
    smoothing: Annotated[float, _training("Lambda, the smoothing term's weight.")] = Settings.smoothing,
    tau: Annotated[float, _training("Where the truncated MSE is cut.")] = Settings.tau,
    sample_rate: Annotated[
        int | None, _training("Use every Nth frame.", show_default="1; 50salads: 2")
    ] = None,
    epochs: Epochs = Settings.epochs,
    batch_size: BatchSize = Settings.batch_size,
    learning_rate: LearningRate = Settings.learning_rate,
    weight_decay: WeightDecay = Settings.weight_decay,
    seed: Seed = Settings.seed,
) -> None:
    """Train a model, then print the last epoch's scores on the test videos."""
    from fastdil.workflow import training

    options = given_settings(context, Settings) | {
        "resume": resume,
        "background": background,
        "device": device,
    }
    _run(training.train, training.cross_validate, split, data, out, **options)


def refine(
    context: Context,
    run: Annotated[Path, Argument(help="The finished run of the backbone, which stays as it is.")],
    data: Data,
    out: Out,
    split: Annotated[str | None, split_option("The split, by default the run's; all refines each.")] = None,
    resume: Resume = False,
    background: Background = None,
    device: Device = "auto",
    width: Annotated[int, _model("Channels of the segment decoder.")] = RefinerSettings.width,
    frame_width: Annotated[int, _model("Channels of the frame encoder.")] = RefinerSettings.frame_width,
    folds: Annotated[int, _training("Extra backbones, each blind to some videos.")] = RefinerSettings.folds,
    epochs: Epochs = RefinerSettings.epochs,
    batch_size: BatchSize = RefinerSettings.batch_size,
    learning_rate: LearningRate = RefinerSettings.learning_rate,
    weight_decay: WeightDecay = RefinerSettings.weight_decay,
    seed: Annotated[int | None, _training("As for train.", show_default="the run's")] = None,
) -> None:
    """Train a Temporal Segment Transformer that corrects a run's segments, then print its scores."""
    from fastdil.workflow import refinement

    options = given_settings(context, RefinerSettings)
    options |= {"resume": resume, "background": background, "device": device}
    _run(refinement.refine, refinement.refine_all_splits, split, run, data, out, **options)


def _run(one_split: Any, all_splits: Any, split: str | None, *paths: Path, **options: Any) -> None:
    if split == ALL_SPLITS:
        show_scores(all_splits(*paths, **options))
    else:
        show_scores({"test": one_split(*paths, split=int(split) if split else None, **options)})
