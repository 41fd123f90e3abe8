"""The options that a data folder remembers, for when it is prepared again."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from shlex import quote
from typing import Any

from fastdil.workflow.data.labels import UNLABELLED
from fastdil.workflow.data.record import Kind, Record
from fastdil.workflow.files import read_lines
from fastdil.workflow.recordings.draft import Draft
from fastdil.workflow.recordings.folds import assign_folds
from fastdil.workflow.recordings.options import SHARED, Options, flag
from fastdil.workflow.reporting import InputError, log


def remembered_options(draft: Draft, kind: Kind, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the calls before, apart from the ones that are `given` now."""
    if not (earlier := draft.earlier):
        return {}
    if earlier.preparation.kind != kind:
        raise InputError(f"{draft.out}: was prepared from {earlier.preparation.kind}s; choose another --out")
    stored, defaults = earlier.options or _of_format_1(draft, earlier), asdict(Options())
    if unknown := stored.keys() - defaults.keys():
        raise InputError(f"{draft.out}: was prepared with {flag(min(unknown))}; upgrade fastdil")
    kept = {name: value for name, value in stored.items() if name not in given}
    typed = [_as_typed(name, value) for name, value in kept.items() if value not in (defaults[name], [])]
    if typed:
        log.info(f"as before: {' '.join(typed)}")
    return kept


def check_groups_known(draft: Draft, recordings: Collection[str], given: Mapping[str, Any]) -> None:
    """Format 1 lacks `--group-by`. If its folds are not those of no groups, it may have had one."""
    earlier = draft.earlier
    if not earlier or "group_by" in given or (earlier.options and "group_by" in earlier.options):
        return
    count = len(set(earlier.folds.values()))
    is_divided_anew = set(recordings) != earlier.folds.keys() or given.get("folds", count) != count
    if is_divided_anew and earlier.folds != assign_folds({name: name for name in earlier.folds}, count, {}):
        raise InputError(
            f"{draft.out}: was prepared by fastdil 0.2, which did not record --group-by; "
            "pass that again, or --group-by '' if there was none"
        )


def options_to_remember(draft: Draft, options: Options, given: Mapping[str, Any]) -> dict[str, Any]:
    """A folder of format 1 keeps its `--group-by` unknown until that is given."""
    stored = asdict(options)
    if draft.earlier and "group_by" not in {*given, *(draft.earlier.options or ())}:
        del stored["group_by"]
    return stored


def _of_format_1(draft: Draft, record: Record) -> dict[str, Any]:
    """It holds the options for the features. Its files show two more."""
    log.warning(
        f"{draft.out}: was prepared by fastdil 0.2, which recorded few of its options; "
        "give any for the labels once more"
    )
    paths = (draft.out / "groundTruth" / f"{name}.txt" for name in record.sources)
    is_partial = any(UNLABELLED in read_lines(path) for path in paths if path.exists())
    preparation = record.preparation
    values = {name: getattr(preparation, name) for name in sorted(SHARED - {"poses"})}
    return {name: value for name, value in values.items() if value or value == ""} | {
        "motion": False if preparation.kind == "video" else None,
        "ignore_columns": preparation.ignored_columns,
        "spellings": "keep",
        "folds": len(set(record.folds.values())),
        "unlabelled": "ignore" if is_partial else "background",
    }


def _as_typed(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    values = value if isinstance(value, list) else [value]
    return " ".join(
        f"{flag(name)} {quote(f'{one:g}' if isinstance(one, float) else str(one))}" for one in values
    )
