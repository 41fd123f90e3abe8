"""Arguments that several commands share."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typer import Argument, BadParameter, Option

from fastdil.workflow.models import MODELS
from fastdil.workflow.recordings.options import flag
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.settings import Settings, option

_ABLATIONS = "The papers' ablations"  # the last part of --help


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


def with_settings(
    settings: Any, only: Collection[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds an option for each field of a dataclass, which reaches the command's `**` as None if absent.

    With `only`, it adds those fields, as a description of a `.model` file.
    """

    def decorate(command: Any) -> Any:
        options = [one for one in signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        for field in fields(settings):
            if not only or field.name in only:
                panel = _ABLATIONS if field.metadata.get("ablation") else field.metadata["panel"]
                shown = field.metadata.get("shown") or _shown_default(field, settings is Settings)
                options.append(_as_option(field, shown, "For a .model file" if only else panel))
        options.sort(key=lambda one: _ABLATIONS in (i.rich_help_panel for i in get_args(one.annotation)[1:]))
        command.__signature__ = Signature(options)
        return command

    return decorate


def _shown_default(field: Any, by_model: bool) -> str:
    """Such as "50; asformer: 120"."""
    models = defaultdict(list)
    for name, recipe in MODELS.items() if by_model else ():
        if leader := recipe.follows.get(field.name):
            models[option(leader)].append(name)
        elif field.name in recipe.defaults:
            value = recipe.defaults[field.name]
            models["on" if value is True else value].append(name)
    usual = [] if field.default in (None, ()) or field.default is False else [str(field.default)]
    return "; ".join(usual + [f"{', '.join(names)}: {value}" for value, names in models.items()])


def _as_option(field: Any, shown: str, panel: str | None) -> Parameter:
    name, text, metavar = flag(field.name), field.metadata["about"], field.metadata.get("metavar")
    kind = list[str] if field.type == Sequence[str] else field.type
    if kind in (bool, bool | None) and shown:  # it may be on unless it is turned off
        name = f"{name}/--no-{name[2:]}"
    if choices := tuple(MODELS) if field.name == "model" else field.metadata.get("choices"):
        kind, text, metavar = Literal[choices], f"One of {', '.join(choices)}. {text}", "<name>"
    if field.name == "seed":
        kind, metavar = list[int], "<int>"
    info = Option(name, help=text, metavar=metavar, show_default=shown or False, rich_help_panel=panel)
    return Parameter(
        field.name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )


def with_plain_errors(command: Any) -> Any:
    """Parses a command's numbers and choices, which typer would refuse in its validating library's words."""
    for parameter in signature(command).parameters.values():
        kind, info = get_args(parameter.annotation) or (None, None)
        while get_origin(kind) in (Union, UnionType, list):
            kind = get_args(kind)[0]
        if info and (kind in (int, float) or get_origin(kind) is Literal):
            info.parser = partial(_parse, kind)
            info.metavar = info.metavar or "|".join(get_args(kind)) or f"<{kind.__name__}>"
    return command


def _parse(kind: Any, value: Any) -> Any:
    choices = get_args(kind)
    try:
        return choices[choices.index(value)] if choices else kind(value)
    except ValueError:
        expected = f"one of {', '.join(choices)}" if choices else "an integer" if kind is int else "a number"
        raise BadParameter(f"must be {expected}, got {value!r}") from None


def one_split(splits: Sequence[Any] | None) -> Any:
    """`train` takes several, so a user may repeat `--split` where only the last would count."""
    if splits and len(splits) > 1:
        raise InputError("this command takes only one --split")
    return splits[0] if splits else None


def given(options: dict[str, Any]) -> dict[str, Any]:
    """What the user typed. The model or the run supplies the rest."""
    return {name: value for name, value in options.items() if value is not None}
