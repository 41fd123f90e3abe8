"""Arguments that several commands share."""

from collections.abc import Callable, Collection
from dataclasses import fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from fastdil.workflow.runs.settings import option


def _split(value: str | None) -> str | None:
    if value is not None and value not in ("all", "none") and not value.isdecimal():
        raise BadParameter(f"must be a number, all or none, got {value!r}")
    return value


def split_option(help_text: str) -> Any:
    return Option(metavar="N|all", callback=_split, help=help_text)


Data = Annotated[Path, Argument(help="A folder with mapping.txt, groundTruth/, splits/ and features/.")]
Device = Annotated[
    str, Option(help="A torch device, such as cpu or cuda:1; auto takes a GPU if there is one.")
]
Backend = Annotated[
    Literal["auto", "cpu", "triton", "reference"],
    Option(metavar="<name>", help="The kernels: auto, cpu, triton, or reference for plain PyTorch."),
]
Graphs = Annotated[bool, Option("--graphs/--no-graphs", help="On a GPU, replay the work as CUDA graphs.")]
Precision = Annotated[
    Literal["float32", "bfloat16"],
    Option(metavar="<name>", help="float32, or bfloat16, which is faster on hardware that has it."),
]
Background = Annotated[
    list[str] | None,
    Option(
        metavar="CLASS",
        show_default="the run's, or background",
        help="A class that Edit and F1 leave out. Repeat it for several; '' for none.",
    ),
]


Out = Annotated[Path, Option(help="The run folder to create.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, with its own settings.")]


def with_settings(
    settings: Any, only: Collection[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds an option for each field of a dataclass, which reaches the command's `**` as None if absent."""

    def decorate(command: Any) -> Any:
        own = [one for one in signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        added = [_as_option(one) for one in fields(settings) if not only or one.name in only]
        command.__signature__ = Signature(own + added)
        return command

    return decorate


def _as_option(field: Any) -> Parameter:
    about, default, name = field.metadata, field.default, option(field.name)
    kind: Any = Literal[about["choices"]] if "choices" in about else field.type
    shown = about.get("shown", default is not None and default is not False and str(default))
    if kind is bool and shown:  # it may be on unless it is turned off
        name = f"{name}/--no-{name[2:]}"
    text, metavar = about["about"], None
    if "choices" in about:
        text, metavar = f"One of {', '.join(about['choices'])}. {text}", "<name>"
    if field.name == "seed":
        kind, metavar = list[int], "<int>"
    info = Option(name, help=text, metavar=metavar, show_default=shown, rich_help_panel=about["panel"])
    return Parameter(
        field.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )


def given(options: dict[str, Any]) -> dict[str, Any]:
    """What the user typed. The model or the run supplies the rest."""
    return {name: value for name, value in options.items() if value is not None}
