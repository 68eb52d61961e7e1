"""The folder in which captured graphs are kept from one command to the next.

The folder may be damaged, full, read-only, or in use by other processes and other users. None of that may change a
result or fail a run, so an entry that cannot be trusted counts as absent, and one that cannot be written is skipped.
"""

import hashlib
import os
import re
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from neuronscope.traces.errors import FileError, InputError
from neuronscope.traces.units import MIB

FOLDER_VARIABLE = "NEURONSCOPE_CACHE_DIR"
LIMIT_VARIABLE = "NEURONSCOPE_CACHE_MIB"
DEFAULT_LIMIT_MIB = 256
_CHECKSUM_BYTES = 32
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.\w+)?\.nsgraph")
"""This matches an entry, and one that is being written. No other file is ever counted or removed."""

_is_switched_on = False


class Entry(NamedTuple):
    used_at_ns: int
    size_bytes: int
    path: Path


@dataclass(frozen=True)
class CacheFolder:
    path: Path
    limit_bytes: int

    def read(self, key: bytes) -> bytes | None:
        """Return what was written under a key, or None if it is absent or cannot be trusted."""
        try:
            # These flags keep a link from being followed, and a pipe from being waited for.
            descriptor = os.open(self._path_of(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return None
        try:
            status = os.fstat(descriptor)
            others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if not _is_own_file(status) or others_may_write or status.st_size > self.limit_bytes:
                return None
            stored = os.read(descriptor, status.st_size)
            checksum, packed = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if checksum != _checksum(key, packed):
                return None
            with suppress(OSError):
                os.utime(descriptor)  # Entries are dropped in the order of their last use.
            return zlib.decompress(packed)
        except OSError:
            return None
        finally:
            os.close(descriptor)

    def write(self, key: bytes, content: bytes) -> None:
        """Store an entry whole or not at all, and drop the least recently used ones that pass the limit."""
        packed = zlib.compress(content, level=1)
        if _CHECKSUM_BYTES + len(packed) > self.limit_bytes:
            return
        path = self._path_of(key)
        with suppress(OSError):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(prefix=f"{path.stem}.", suffix=path.suffix, dir=self.path)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_checksum(key, packed) + packed)
                Path(temporary).replace(path)
            finally:
                Path(temporary).unlink(missing_ok=True)
            self._shrink()

    def entries(self) -> list[Entry]:
        """List this user's entries, the least recently used first."""
        found = []
        with suppress(OSError), os.scandir(self.path) as files:
            for file in files:
                with suppress(OSError):  # Another process may have just removed it.
                    status = file.stat(follow_symlinks=False)
                    if _OWN_NAME.fullmatch(file.name) and _is_own_file(status):
                        found.append(Entry(status.st_mtime_ns, status.st_size, Path(file)))
        return sorted(found)

    def clear(self) -> None:
        try:
            for entry in self.entries():
                entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise FileError(f"Cannot clear {self.path}: {error.strerror}. Make that folder writable.") from error

    def _shrink(self) -> None:
        entries = self.entries()
        total_bytes = sum(entry.size_bytes for entry in entries)
        for entry in entries:
            if total_bytes <= self.limit_bytes:
                return
            entry.path.unlink(missing_ok=True)
            total_bytes -= entry.size_bytes

    def _path_of(self, key: bytes) -> Path:
        """Users who share a folder each have their own names, since none trusts another's entries."""
        name = hashlib.sha256(b"%d %s" % (os.geteuid(), key)).hexdigest()
        return self.path / f"{name}.nsgraph"


def _is_own_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _checksum(key: bytes, packed: bytes) -> bytes:
    """The key is part of it, so an entry that was copied over another is not taken for that one."""
    return hashlib.sha256(key + packed).digest()


def _users_cache_path() -> Path:
    """Follow the XDG Base Directory Specification, which ignores a relative path, or else the system's custom."""
    named = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if named.is_absolute():
        return named
    return Path("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")


def configured_folder() -> CacheFolder | None:
    """Return the folder and the limit that the environment sets, or None if the user has no home to put it in."""
    limit = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MIB)
    if not re.fullmatch(r"[0-9]{1,9}", limit):
        raise InputError(f"{LIMIT_VARIABLE} takes a whole number of MiB, or 0 for no cache, and not '{limit}'.")
    path = Path(os.environ.get(FOLDER_VARIABLE) or _users_cache_path() / "neuronscope")
    try:
        return CacheFolder(path.expanduser().absolute(), int(limit) * MIB)
    except (RuntimeError, OSError):
        return None


@contextmanager
def cache_switched(*, on: bool) -> Iterator[None]:
    """Only the commands switch the cache on. A user's own process may have patched a model, which no key can tell."""
    global _is_switched_on
    was_on, _is_switched_on = _is_switched_on, on
    try:
        yield
    finally:
        _is_switched_on = was_on


def folder_in_use() -> CacheFolder | None:
    folder = configured_folder() if _is_switched_on else None
    return folder if folder and folder.limit_bytes else None
