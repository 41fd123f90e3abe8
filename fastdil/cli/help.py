"""Spells --help in the usual way, `train DATA`, where typer would print `{data}` and `<bool>`."""

from typing import Any


def with_plain_help(group: Any) -> Any:
    for command in (group, *group.commands.values()):
        _respell(command)
    return group


def _respell(command: Any) -> None:
    usage, parameters = command.collect_usage_pieces, command.get_params

    def plain_usage(context: Any) -> list[str]:
        return [piece.replace("{", "").replace("}", "").upper() for piece in usage(context)]

    def plain_parameters(context: Any) -> list[Any]:
        found = parameters(context)  # only this includes --help itself
        for one in found:
            if getattr(one, "is_flag", False):
                one.metavar = ""
            elif one.nargs == -1:
                one.display_type = lambda context: "<path>..."
            elif one.param_type_name == "option" and one.multiple and one.metavar is None:
                one.metavar = f"<{one.name.split('_')[-1]}>"  # its help says that it may be repeated
        return found

    command.collect_usage_pieces, command.get_params = plain_usage, plain_parameters
