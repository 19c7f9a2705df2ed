"""Atomic file writes that never overwrite an unrelated file."""

import mmap
import os
import re
import secrets
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmlppl.errors import DataError

PathLike = str | os.PathLike[str]


class FileKind(NamedTuple):
    """How to recognise a file that mmlppl wrote."""

    name: str
    matches: Callable[[Path], bool]
    remedy: str = "delete it first"


def _contains_marker(prefix: bytes, pattern: bytes, path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[: len(prefix)] == prefix and re.search(pattern, content) is not None


SAVED_FIT = FileKind("a saved fit", partial(_contains_marker, b"\x89HDF", rb"mmlppl_format"))
REPORT = FileKind(
    "a report", partial(_contains_marker, b"<!doctype html>", rb'<p class="small">(Seed \d+\. )?mmlppl \d')
)


def require_writable_path(path: PathLike, kind: FileKind | None = None) -> Path:
    """Resolve ``path``. The target must be new, empty, or a writable regular file of this ``kind``."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"path must be a file path, not {path!r}.")
    try:
        target = Path(os.path.realpath(os.path.expanduser(path)))
        reason = _diagnose_unwritable(target, kind)
    except (OSError, ValueError) as error:  # a null byte raises ValueError
        reason = str(getattr(error, "strerror", None) or error)
    if reason:
        raise DataError(f"Cannot write {str(path)!r}: {reason}.")
    return target


def _diagnose_unwritable(target: Path, kind: FileKind | None) -> str | None:
    if target.is_dir() or not target.parent.is_dir():
        return "give a file's name, in a directory that exists"
    if not os.access(target.parent, os.W_OK):
        return "its directory is read-only. Choose another directory"
    if not os.path.lexists(target):
        return None
    status = target.stat()
    if not stat.S_ISREG(status.st_mode):
        return "it is a device, a pipe or a socket. Pass the path of an ordinary file"
    # Also check the mode bits, because os.access always succeeds for root.
    if not os.access(target, os.W_OK) or not status.st_mode & 0o222:
        return "it is read-only. Choose another name, or make it writable"
    if kind and status.st_size and not kind.matches(target):
        return f"it exists and is not {kind.name}. Choose another name, or {kind.remedy}"
    return None


def write_file(path: PathLike, content: bytes | memoryview, kind: FileKind | None = None) -> None:
    """Write ``content`` to a temporary file in the same directory, fsync it, and rename it to ``path``."""
    target = require_writable_path(path, kind)
    temporary_path = target.with_name(f".mmlppl-{secrets.token_hex(6)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                _copy_permissions(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        temporary_path.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):  # any user can preserve the group, but only root the owner
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    if destination.stat().st_mode != status.st_mode:
        destination.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT until the block exits. In HDF5's callbacks it would be ignored, or crash the process."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received_signals: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda signal_number, frame: received_signals.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if received_signals:
            signal.raise_signal(signal.SIGINT)
