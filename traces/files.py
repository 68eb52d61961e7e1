"""Writing files whole or not at all, and opening the project's zip containers."""

import os
import secrets
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from neuronscope.traces.errors import FileError, NeuronscopeError, describe
from neuronscope.traces.notes import decode_note
from neuronscope.traces.units import MIB, format_bytes

PathLike = str | os.PathLike[str]
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 * MIB
"""A 405B model's graph is under 4% of this."""
MAX_GROWTH = 20
"""Weights and tables are stored as they are. Even if a user zips them again, they cannot shrink by this much."""
T = TypeVar("T")


def _is_stream(path: Path) -> bool:
    """Devices and pipes, such as /dev/null, are written in place: a rename would replace them."""
    return path.exists() and not path.is_file() and not path.is_dir()


def check_writable(path: Path) -> None:
    """Fail now, before any long work, if `path` could not be written."""
    try:
        if path.is_dir():
            raise FileError(f"Cannot write {path}: it is a folder. Name a file.")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise _write_error(path, error) from error


def _write_error(path: Path, error: OSError) -> FileError:
    if isinstance(error, FileNotFoundError):
        return FileError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it, or name another.")
    return FileError(f"Cannot write {path}: {error.strerror or error}. Name a place that is writable and has room.")


@contextmanager
def replace_file(path: PathLike) -> Iterator[BinaryIO]:
    """Write to a temporary name, then rename, so that a failure leaves any earlier file whole."""
    named = Path(path)
    target = named.resolve()
    temporary = target.with_name(f".neuronscope-{secrets.token_hex(6)}.tmp")
    try:
        if _is_stream(named):
            with named.open("wb") as file:
                yield file
            return
        try:
            with temporary.open("xb") as file:
                yield file
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise _write_error(named, error) from error


def write_text(path: PathLike, text: str) -> None:
    with replace_file(path) as file:
        file.write(text.encode(errors="replace"))


def member(name: str, *, compress: bool = False) -> zipfile.ZipInfo:
    """A zip entry with a fixed date, so that the same content gives the same file."""
    info = zipfile.ZipInfo(name)
    info.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    info.external_attr = 0o644 << 16
    return info


class _Header(msgspec.Struct):
    kind: str = ""
    format: int = 0


_REMEDIES = {
    "nstrace": "Traces are written by `neuron-profile run`.",
    "nsprog": "Programs are written by `neuron-profile compile`.",
}


@contextmanager
def open_container(
    path: PathLike, kind: str, newest_format: int, manifest_type: type[T]
) -> Iterator[tuple[T, zipfile.ZipFile]]:
    """Open a `.nstrace` or `.nsprog`. Damage found while the caller reads it becomes a `FileError` too."""
    foreign = FileError(f"{path} is not a .{kind} file. {_REMEDIES[kind]}")
    try:
        with Path(path).open("rb") as file:
            if file.read(2) != b"PK":
                raise foreign
            with zipfile.ZipFile(file) as archive:
                if MANIFEST not in archive.namelist():
                    raise foreign
                limit_bytes = max(MAX_MANIFEST_BYTES, MAX_GROWTH * os.fstat(file.fileno()).st_size)
                if (
                    sum(info.file_size for info in archive.infolist()) > limit_bytes
                    or archive.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES
                ):
                    raise FileError(
                        f"{path} unpacks past the limit of {format_bytes(MAX_MANIFEST_BYTES)}, so it is no real "
                        f".{kind} file. {_REMEDIES[kind]}"
                    )
                manifest = archive.read(MANIFEST)
                header = msgspec.json.decode(manifest, type=_Header)
                if header.format > newest_format and header.kind == kind:
                    raise FileError(
                        f"{path} has format {header.format}, and this version of neuronscope reads up to format "
                        f"{newest_format}. Upgrade neuronscope to open this newer file."
                    )
                if header.kind in _REMEDIES and header.kind != kind:
                    raise FileError(f"{path} is a .{header.kind} file, not a .{kind} file. {_REMEDIES[kind]}")
                if header.kind != kind:
                    raise foreign
                yield msgspec.json.decode(manifest, type=manifest_type, dec_hook=decode_note), archive
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except NeuronscopeError as error:
        if isinstance(error, FileError):
            raise
        raise FileError(f"{path} cannot be used. {error}") from error
    except Exception as error:
        raise FileError(f"{path} is cut off or damaged ({describe(error)}). Copy or create it again.") from error
