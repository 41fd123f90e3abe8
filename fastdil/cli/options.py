"""Arguments that several commands share."""

from collections.abc import Callable
from dataclasses import fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from fastdil.workflow.runs.settings import option

ALL_SPLITS = "all"


def _split(value: str | None) -> str | None:
    if value is not None and value != ALL_SPLITS and not value.isdecimal():
        raise BadParameter(f"must be a number or '{ALL_SPLITS}', got {value!r}")
    return value


def split_option(help_text: str) -> Any:
    return Option(metavar=f"N|{ALL_SPLITS}", callback=_split, help=help_text)


Data = Annotated[Path, Argument(help="A folder with mapping.txt, groundTruth/, splits/ and features/.")]
Device = Annotated[
    str, Option(help="A torch device, such as cpu or cuda:1; auto takes a GPU if there is one.")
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


def with_settings(settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds an option for each field of a dataclass, which reaches the command's `**` as None if absent."""

    def decorate(command: Any) -> Any:
        own = [one for one in signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        command.__signature__ = Signature(own + [_as_option(one) for one in fields(settings)])
        return command

    return decorate


def _as_option(field: Any) -> Parameter:
    about, default = field.metadata, field.default
    kind: Any = Literal[about["choices"]] if "choices" in about else field.type
    shown = about.get("shown", default is not None and default is not False and str(default))
    info = Option(option(field.name), help=about["about"], show_default=shown, rich_help_panel=about["panel"])
    return Parameter(
        field.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )
