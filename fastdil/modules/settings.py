"""Keeps options that change no key or shape, such as `causal=True`, in a `state_dict`'s metadata."""

from collections.abc import Iterable
from typing import Any

from fastdil import torch_private
from fastdil.modules.tracing import TraceableModule

_ENTRY = "fastdil"
_BUILT_WITH = "but this model was built with"


class ModuleWithSettings(TraceableModule):
    """Records `settings()` in its `state_dict`, and refuses a strict load of one that has others."""

    def settings(self) -> dict[str, Any]:
        """Such options, as plain Python values, so that they load with `weights_only=True`."""
        return {}

    def _save_to_state_dict(self, destination: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args, **kwargs)
        if settings := settings_of(self):
            torch_private.metadata_of(destination, prefix)[_ENTRY] = settings

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        saved, own = metadata.get(_ENTRY, {}), settings_of(self)
        # torch always passes strict=True here. An unexpected key, though, only fails a load that is strict.
        if not any(_BUILT_WITH in key for key in unexpected):  # the outermost difference explains the rest
            unexpected += [
                f"{prefix}{name}={value!r}, {_BUILT_WITH} {name}={own[name]!r}"
                for name, value in saved.items()
                if own.get(name, value) != value
            ]


def settings_of(module: Any) -> dict[str, Any]:
    """Empty for anyone else's module, and for one whose parts a user has removed."""
    try:
        return module.settings() if isinstance(module, ModuleWithSettings) else {}
    except (AttributeError, TypeError, ValueError):
        return {}


def merged(settings: Iterable[dict[str, Any]], *names: str) -> dict[str, Any]:
    """For each of `names` that occurs, its first value that is not None."""
    result: dict[str, Any] = {}
    for own in settings:
        result |= {name: own[name] for name in names if name in own and result.get(name) is None}
    return result
