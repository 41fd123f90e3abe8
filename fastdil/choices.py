"""A check that the commands share with the ops. It is apart from `checks` because it needs no torch."""

from collections.abc import Sequence


def check_choice(name: str, value: str, choices: Sequence[str], error: type[Exception] = ValueError) -> None:
    if value not in choices:
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
