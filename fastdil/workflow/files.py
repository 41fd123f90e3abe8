"""Reading text, writing files that are either whole or absent, and keeping other writers out."""

import errno
import io
import json
import os
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from fastdil.workflow.reporting import InputError, log

PathLike = str | os.PathLike[str]
PARTIAL_FILES = ".fastdil-*.partial"


def as_stored(path: Path) -> Path:
    """`path`, or the file whose name differs only by an upper-case extension or the encoding of accents."""
    if not os.path.exists(path):
        for form in ("NFC", "NFD"):
            for suffix in (path.suffix, path.suffix.upper(), path.suffix.title()):
                if os.path.exists(other := path.parent / unicodedata.normalize(form, path.stem + suffix)):
                    return other
    return path


def starts_with(path: Path, header: str) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(len(header)) == header


def checksum(source: Path | bytes) -> str:
    value = 0
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
        return f"{file.tell():x}-{value:08x}"


def read_lines(path: Path) -> list[str]:
    """Every line up to the last that is not blank, without surrounding space."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8 text") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes; save the file as UTF-8 text")
    text = text.rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


@contextmanager
def reading_json(path: Path) -> Iterator[Any]:
    """Gives the file's contents. An error in making sense of them becomes one that names the file."""
    text = "\n".join(read_lines(path))
    try:
        yield json.loads(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: damaged ({type(error).__name__}: {error})") from None


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once complete. `durable` also survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_FILES.replace("*", os.urandom(8).hex()))
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write, as on a full disk, names no file
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    with replacing(path, durable=durable) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=1) + "\n", durable=durable)


def write_array(path: Path, array: np.ndarray) -> None:
    with replacing(path) as file:
        # Given a real file, NumPy writes through a buffer of its own, and ignores a failure to flush that.
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Holds the lock file `path`, which a kill releases. If another process holds it, the error is `busy`."""
    from filelock import FileLock, Timeout  # slow to import, and readers need none

    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path).acquire(blocking=False))
        except Timeout:
            raise InputError(busy) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
                raise
            log.warning("this file system has no locks, so let no other process write to the same --out")
        yield
