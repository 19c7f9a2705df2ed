"""The disk cache of compiled code. A missing, damaged or read-only cache is never an error."""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MAX_ENTRY_COUNT = 200
_SUFFIX = ".compiled"
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    configured = os.environ.get("MMLPPL_CACHE_DIR")
    return Path(os.path.expanduser(configured)) if configured else user_cache_path("mmlppl", appauthor=False)


def read_entry(key: str) -> bytes | None:
    """None if the entry is absent or damaged. Damaged machine code would crash the process, or give wrong numbers."""
    path = get_cache_directory() / (key + _SUFFIX)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
    if checksum != _compute_checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction is least recently used
    return content


def write_entry(key: str, content: bytes) -> None:
    """The write is atomic, so processes may race to write it."""
    temporary_path = get_cache_directory() / f"{secrets.token_hex(8)}.partial{_SUFFIX}"
    with suppress(OSError):
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(_compute_checksum(key, content) + content)
            temporary_path.replace(get_cache_directory() / (key + _SUFFIX))
        finally:
            temporary_path.unlink(missing_ok=True)
        _evict_oldest()


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _evict_oldest() -> None:
    newest_first = sorted(get_cache_directory().glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True)
    for path in newest_first[MAX_ENTRY_COUNT:]:
        path.unlink(missing_ok=True)
