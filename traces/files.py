"""Writing files whole or not at all, and opening the project's zip containers."""

import os
import secrets
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from neuronscope.traces.errors import DamageError, FileError, NeuronscopeError, describe
from neuronscope.traces.notes import decode_note
from neuronscope.traces.units import MIB, format_bytes

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without LZMA, and then `zipfile` raises RuntimeError for such a member.
    LZMAError = RuntimeError  # type: ignore[assignment, misc]

PathLike = str | os.PathLike[str]
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 * MIB
"""A 405B model's graph is under 4% of this."""
MAX_GROWTH = 20
"""Weights and tables are stored as they are. Even if a user zips them again, they cannot shrink by this much."""
T = TypeVar("T")

_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    LZMAError,
    struct.error,
    EOFError,
    OSError,  # An offset lies before the start of the file, or bzip2 data is broken.
    OverflowError,  # An offset is too large to seek to.
    RuntimeError,  # A header asks for a password, or for an unknown version or compression.
    ValueError,  # A member's name is not UTF-8, or an offset is out of range.
)
_JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def _is_stream(path: Path) -> bool:
    """Say whether a path is a device or a pipe. Those are written in place, since a rename would replace them."""
    return path.exists() and not path.is_file() and not path.is_dir()


def check_writable(path: Path) -> None:
    """Fail now, before any long work, if `path` could not be written."""
    try:
        if path.is_dir():
            raise FileError(f"Cannot write {path}: it is a folder. Name a file.")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise _write_error(path, error) from error


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot make the folder {path}: {error.strerror}. Name another.") from error


def _write_error(path: Path, error: OSError) -> FileError:
    if isinstance(error, FileNotFoundError):
        return FileError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it, or name another.")
    return FileError(f"Cannot write {path}: {error.strerror or error}. Name a place that is writable and has room.")


@contextmanager
def replace_file(path: PathLike) -> Iterator[BinaryIO]:
    """Write to a temporary name, then rename, so that a failure leaves any earlier file whole."""
    named = Path(path)
    if os.fspath(path).endswith(os.sep):
        raise FileError(f"Cannot write {path}: it names a folder. Name a file.")
    target = Path(os.path.realpath(named))
    temporary = target.with_name(f".neuronscope-{secrets.token_hex(6)}.tmp")
    try:
        if _is_stream(named):
            # The reader of a pipe, such as `head`, may leave when it has had enough.
            with suppress(BrokenPipeError), named.open("wb") as file:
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
    """Make a zip entry with a fixed date, so that the same content gives the same file."""
    info = zipfile.ZipInfo(name)
    info.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    info.external_attr = 0o644 << 16
    return info


class _Header(msgspec.Struct):
    """The fields that the manifest of every kind and format has."""

    kind: str = ""
    format: int = 0


_REMEDIES = {
    "nstrace": "Traces are written by `neuron-profile run`.",
    "nsprog": "Programs are written by `neuron-profile compile`.",
}


@contextmanager
def as_damage(*errors: type[Exception]) -> Iterator[None]:
    """Treat these exceptions as damage. Put it around a library's reading of a file, and around nothing else."""
    try:
        yield
    except errors as error:
        raise DamageError(describe(error)) from error


def damaged_file_error(path: PathLike, error: DamageError) -> FileError:
    """Name the damaged file, and quote the library's exception or else what one of our own checks found."""
    cause = error.__cause__ or ValueError(error)
    return FileError(f"{path} is cut off or damaged ({describe(cause)}). Copy or create it again.")


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read one file of a container. Raise `DamageError` if it is missing or cannot be unpacked."""
    with as_damage(KeyError, *_ZIP_ERRORS):
        return archive.read(name)


@contextmanager
def open_container(
    path: PathLike, kind: str, newest_format: int, manifest_type: type[T]
) -> Iterator[tuple[T, zipfile.ZipFile]]:
    """Open a `.nstrace` or `.nsprog`, and give its manifest and its archive.

    If the caller's block raises a `DamageError` or another of the project's errors, that becomes a `FileError` which
    names the file. Any other exception is a bug, and passes through as it is.
    """
    try:
        with _open_for_reading(path) as file, _open_archive(file, path, kind) as archive:
            _check_unpacked_size(archive, os.fstat(file.fileno()).st_size, path, kind)
            stored = read_member(archive, MANIFEST)
            _check_header(_decode(stored, _Header), path, kind, newest_format)
            yield _decode(stored, manifest_type), archive
    except DamageError as error:
        raise damaged_file_error(path, error) from error
    except FileError:
        raise
    except NeuronscopeError as error:
        raise FileError(f"{path} cannot be used. {error}") from error


def _foreign_file_error(path: PathLike, kind: str) -> FileError:
    return FileError(f"{path} is not a .{kind} file. {_REMEDIES[kind]}")


def _open_for_reading(path: PathLike) -> BinaryIO:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _open_archive(file: BinaryIO, path: PathLike, kind: str) -> zipfile.ZipFile:
    """Open a zip that has a manifest. Closing `file` releases all that the archive holds."""
    with as_damage(*_ZIP_ERRORS):
        archive = zipfile.ZipFile(file) if file.read(2) == b"PK" else None
    if archive is None or MANIFEST not in archive.namelist():
        raise _foreign_file_error(path, kind)
    return archive


def _check_unpacked_size(archive: zipfile.ZipFile, packed_bytes: int, path: PathLike, kind: str) -> None:
    limit_bytes = max(MAX_MANIFEST_BYTES, MAX_GROWTH * packed_bytes)
    unpacked_bytes = sum(info.file_size for info in archive.infolist())
    if unpacked_bytes > limit_bytes or archive.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
        raise FileError(
            f"{path} unpacks past the limit of {format_bytes(MAX_MANIFEST_BYTES)}, so it is no real "
            f".{kind} file. {_REMEDIES[kind]}"
        )


def _decode(stored: bytes, record_type: type[T]) -> T:
    with as_damage(*_JSON_ERRORS):
        return msgspec.json.decode(stored, type=record_type, dec_hook=decode_note)


def _check_header(header: _Header, path: PathLike, kind: str, newest_format: int) -> None:
    if header.kind not in _REMEDIES:
        raise _foreign_file_error(path, kind)
    if header.kind != kind:
        raise FileError(f"{path} is a .{header.kind} file, not a .{kind} file. {_REMEDIES[kind]}")
    if header.format > newest_format:
        raise FileError(
            f"{path} has format {header.format}, and this version of neuronscope reads up to format "
            f"{newest_format}. Upgrade neuronscope to open this newer file."
        )
