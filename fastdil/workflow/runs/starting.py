"""Takes a folder for a new or a resumed run, and overwrites nothing that is not that run's."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from fastdil.workflow import files
from fastdil.workflow.data.folder import is_file_name
from fastdil.workflow.reporting import InputError
from fastdil.workflow.runs.description import Run, read_run, write_description
from fastdil.workflow.runs.layout import DESCRIPTION, LOCK, MEAN, PREDICTIONS, SCORES, is_run
from fastdil.workflow.runs.settings import AdamSettings, option

AnySettings = TypeVar("AnySettings", bound=AdamSettings)


def locked(folder: Path) -> AbstractContextManager[None]:
    folder.mkdir(parents=True, exist_ok=True)
    return files.locked(
        folder / LOCK, f"{folder}: another process is training here; wait for it to end, or stop it"
    )


def claim(folder: Path) -> None:
    """Takes a locked folder for a new run, unless it has been filled since it was checked."""
    if not is_run(folder):
        check_free(folder)
    try:
        (folder / DESCRIPTION).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"{folder}: another run has started here meanwhile; choose another --out") from None


def write_run(folder: Path, run: Run) -> None:
    """Starts or continues a run. Until it finishes, it has no scores and no predictions.

    A mean over splits or seeds that includes it goes too, as that would describe its earlier weights.
    """
    earlier = read_run(folder).test_videos if (folder / DESCRIPTION).stat().st_size else []
    predictions = [folder / PREDICTIONS / name for name in earlier + run.test_videos if is_file_name(name)]
    for stale in [*_means_over(folder), folder / SCORES, *predictions, *folder.rglob(files.PARTIAL_FILES)]:
        stale.unlink(missing_ok=True)
    with suppress(OSError):  # absent, or it holds the user's own files
        (folder / PREDICTIONS).rmdir()
    write_description(folder, run)


def _means_over(folder: Path) -> list[Path]:
    """The scores of the groups that count this run. If `folder` is a link, it has two parents."""
    found = []
    for run in (folder.absolute(), folder.resolve()):
        for member in [run, run.parent] if run.name.startswith("split_") else [run]:
            with suppress(OSError, ValueError):  # absent, or someone else's file
                scores = json.loads((member.parent / SCORES).read_bytes())
                if isinstance(scores, dict) and {member.name, MEAN} <= scores.keys():
                    found.append(member.parent / SCORES)
    return found


def earlier_run(folder: Path, resume: bool) -> Run | None:
    """The run to continue in `folder`, or None if the folder is free for a new one."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if resume and (folder / DESCRIPTION).stat().st_size == 0:  # killed just after `claim`
            (folder / DESCRIPTION).unlink()
    if is_run(folder):
        if not resume:
            raise InputError(
                f"{folder}: a run exists here; continue it with --resume, or choose another --out"
            )
        return read_run(folder)
    if any(map(is_run, folder.glob("split_*"))):
        raise InputError(
            f"{folder}: holds a cross-validation; continue it with --resume and its --split, "
            "such as --split all, or choose another --out"
        )
    check_free(folder)
    return None


def check_free(folder: Path, *allowed: str) -> None:
    """A new run may share its folder only with hidden files and `allowed` ones."""
    if folder.is_file() or any(p.name not in allowed for p in folder.glob("[!.]*")):
        raise InputError(f"{folder}: exists and is neither empty nor a run; choose another --out")


def continued(folder: Path, stored: AnySettings, options: Mapping[str, Any]) -> AnySettings:
    """A resumed run keeps its settings. Only two may change, which have not shaped its weights."""
    for name, value in options.items():
        if name not in ("epochs", "backbone_share") and value != getattr(stored, name, value):
            raise InputError(
                f"{folder}: was started with {option(name)} {getattr(stored, name)}, "
                f"so it cannot resume with {value}"
            )
    return replace(stored, **options)
