"""Open a trace, or a measurement that another tool wrote. A file's content decides how it is read."""

import gzip
import json
import re
import shlex
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from neuronscope.profiler.measured.aws_parquet import read_aws_parquet
from neuronscope.profiler.measured.aws_summary import read_aws_summary
from neuronscope.profiler.measured.aws_tables import table_files
from neuronscope.profiler.measured.kineto import Event, TraceFile
from neuronscope.profiler.measured.pytorch import read_pytorch_trace
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.files import PathLike, as_damage, damaged_file_error
from neuronscope.traces.schema import Trace
from neuronscope.traces.store import load_trace
from neuronscope.traces.units import GIB, MIB

MAX_UNPACKED_BYTES = GIB
_KINDS = "a .nstrace file, a PyTorch profiler trace, or the summary-json or Parquet export of AWS's profiler"
_MAX_SUMMARY_BYTES = 16 * MIB
_MAIN_AWS_TABLES = ("Summary", "Instruction", "FrameworkInstruction", "ActiveTime")

# A file of each of these formats starts with these bytes.
_ZIP_MAGIC = b"PK"
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"

_GZIP_ERRORS = (gzip.BadGzipFile, zlib.error, EOFError)
_JSON_ERRORS = (msgspec.DecodeError, RecursionError)


def open_trace(file: PathLike, instance: PathLike | None = None) -> Trace:
    """Open a file or folder as a trace. `instance` gives a measurement its roofline; a `.nstrace` keeps its own."""
    path = Path(file)
    device = None if instance is None else device_for(parse_options({"instance": instance}))
    _check_not_aws_binary(path)
    try:
        return _read_by_content(path, device)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DamageError as error:
        raise damaged_file_error(path, error) from error


def _check_not_aws_binary(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".neff", ".ntff"):
        return
    neff = shlex.quote(str(path)) if suffix == ".neff" else "model.neff"
    ntff = shlex.quote(str(path)) if suffix == ".ntff" else "profile.ntff"
    raise FileError(
        f"{path} is in a format that only AWS's tools read. Convert it with `neuron-explorer view -n {neff} "
        f"-s {ntff} --output-format parquet --output-file profile`, and open that folder. Before Neuron "
        "2.29, use AWS's `neuron-profile view` with --output-format summary-json."
    )


def _read_by_content(path: Path, device: Device | None) -> Trace:
    if path.is_dir():
        return _read_folder(path, device)
    with path.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(_ZIP_MAGIC):
        return load_trace(path)
    if magic == _PARQUET_MAGIC:  # One table of an export stands for its folder.
        return _read_folder(path.parent, device)
    # An event's arguments are decoded only when they are needed, so the decoder may fail at any point in here.
    with as_damage(*_JSON_ERRORS):
        build_trace = _parse_json(path, device, is_gzip=magic.startswith(_GZIP_MAGIC))
    return build_trace()


def _read_folder(folder: Path, device: Device | None) -> Trace:
    if not any(table_files(folder, table) for table in _MAIN_AWS_TABLES):
        raise FileError(f"{folder} holds no tables of AWS's profiler, such as Summary.parquet. Name {_KINDS}.")
    return read_aws_parquet(folder, device)


def _parse_json(path: Path, device: Device | None, *, is_gzip: bool) -> Callable[[], Trace]:
    """Return a function that builds the trace, so that the file's bytes can leave memory first."""
    data = _as_utf8(_read_unpacked(path, is_gzip=is_gzip))
    first_character = data[:4096].lstrip()[:1]
    if first_character == b"[":
        events = msgspec.json.decode(data, type=list[Event], strict=False)
        return read_pytorch_trace(TraceFile(events), path.name, device)
    if first_character == b"{":
        file = msgspec.json.decode(data, type=TraceFile, strict=False)
        if file.trace_events is not None:
            return read_pytorch_trace(file, path.name, device)
        if len(data) < _MAX_SUMMARY_BYTES:
            document = msgspec.json.decode(data)
            if _is_aws_summary(document):
                return partial(read_aws_summary, document, path.name, device)
    raise FileError(f"{path} is not {_KINDS}. Name one of those.")


def _is_aws_summary(document: dict[str, Any]) -> bool:
    """A summary holds its metrics directly, or under "n_…" for a device profile and "s_…" for a system profile."""
    if "total_time" in document:
        return True
    return any(re.fullmatch(r"[ns]_\w+", key) and isinstance(value, dict) for key, value in document.items())


def _as_utf8(data: bytes) -> bytes:
    """A shell's redirection may add a byte-order mark or write UTF-16, and a kernel's name need not be UTF-8."""
    if data.isascii() and b"\0" not in data[:4]:
        return data
    return data.decode(json.detect_encoding(data), "replace").encode()


def _read_unpacked(path: Path, *, is_gzip: bool) -> bytes:
    """Return the file's content. Its unpacked size is checked before any of it is kept in memory."""
    size_bytes = path.stat().st_size
    if is_gzip and size_bytes <= MAX_UNPACKED_BYTES:
        size_bytes = _unpacked_size_bytes(path)
    if size_bytes > MAX_UNPACKED_BYTES:
        raise FileError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // GIB} GiB. Record fewer steps."
        )
    with as_damage(*_GZIP_ERRORS), gzip.open(path) if is_gzip else path.open("rb") as file:
        return file.read(size_bytes)


def _unpacked_size_bytes(path: Path) -> int:
    """Count the bytes in a gzip file, stopping once they are past the limit."""
    size_bytes = 0
    with as_damage(*_GZIP_ERRORS), gzip.open(path) as file:
        while size_bytes <= MAX_UNPACKED_BYTES and (chunk := file.read(MIB)):
            size_bytes += len(chunk)
    return size_bytes
