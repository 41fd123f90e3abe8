"""Arguments that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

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


def given_settings(context: Context, settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that the user typed. The model or a resumed run supplies the rest."""
    sources = {field.name: context.get_parameter_source(field.name) for field in fields(settings)}
    return {name: context.params[name] for name, how in sources.items() if how and how.name == "COMMANDLINE"}
