"""Open a trace, or a measurement that another tool wrote. A file's content decides how it is read.

The readers of Parquet and of AWS's exports are imported when they are needed, since a JSON trace does without them.
"""

import codecs
import gzip
import io
import json
import re
import shlex
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from neuronscope.profiler.measured.kineto import Job
from neuronscope.profiler.measured.pytorch import read_pytorch_trace
from neuronscope.profiler.measured.ranks import RankFile, read_ranks
from neuronscope.profiler.measured.unescaped import decode_trace_file
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import DamageError, FileError
from neuronscope.traces.files import PathLike, as_damage, damaged_file_error
from neuronscope.traces.schema import Trace
from neuronscope.traces.units import GIB, MIB

MAX_UNPACKED_BYTES = GIB
_UNPACKED_AT_ONCE_BYTES = 128 * MIB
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
    trace = open_for_diff(file, instance)
    if any(
        record.measured and record.measured.metrics.get("origin") == "emulated" for record in trace.manifest.programs
    ):
        raise FileError(f"{file} is an export of an emulated run, not a measurement. Open its .nstrace.")
    return trace


def open_for_diff(file: PathLike, instance: PathLike | None) -> Trace:
    """Open the summary-json of an estimate too, which any view but `diff` would call a measurement."""
    path = Path(file)
    device = None if instance is None else device_for(parse_options({"instance": instance}))
    _check_not_aws_binary(path)
    with _naming_failures(path):
        return _read_by_content(path, device)


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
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
        from neuronscope.traces.store import load_trace

        return load_trace(path)
    if magic == _PARQUET_MAGIC:  # One table of an export stands for its folder.
        return _read_folder(path.parent, device)
    opened = _read_json(path, device)
    if opened is None:
        raise FileError(f"{path} is not {_KINDS}. Name one of those.")
    return opened.trace


def _read_folder(folder: Path, device: Device | None) -> Trace:
    from neuronscope.profiler.measured.aws_parquet import read_aws_parquet
    from neuronscope.profiler.measured.aws_tables import table_files

    if any(table_files(folder, table) for table in _MAIN_AWS_TABLES):
        return read_aws_parquet(folder, device)
    trace = read_ranks(folder, partial(_read_member, device=device))
    if trace is None:
        raise FileError(
            f"{folder} holds no tables of AWS's profiler, such as Summary.parquet, and no PyTorch profiler traces. "
            f"Name {_KINDS}."
        )
    return trace


def _read_member(path: Path, device: Device | None) -> RankFile | None:
    """Read one file of a folder. An error names that file."""
    with _naming_failures(path):
        return _read_json(path, device)


def _read_json(path: Path, device: Device | None) -> RankFile | None:
    """Read a JSON file. Return None if it is no kind of measurement."""
    # An event's arguments are decoded only when they are needed, so the decoder may fail at any point in here.
    with as_damage(*_JSON_ERRORS):
        parsed = _parse_json(path, device)
    if parsed is None:
        return None
    build_trace, job = parsed
    return RankFile(build_trace(), job)


def _parse_json(path: Path, device: Device | None) -> tuple[Callable[[], Trace], Job] | None:
    """Return a function that builds the trace, so that the file's bytes can leave memory first."""
    data = _as_utf8(_read_unpacked(path))
    if data[:4096].lstrip()[:1] not in (b"[", b"{"):
        return None
    file = decode_trace_file(data, path)
    if file.trace_events is not None:
        del data  # The events may refer to a repaired copy.
        return read_pytorch_trace(file, path.name, device), file.distributed_info or Job()
    if len(data) < _MAX_SUMMARY_BYTES:
        document = msgspec.json.decode(data)
        if isinstance(document, dict) and _is_aws_summary(document):
            from neuronscope.profiler.measured.aws_summary import read_aws_summary

            return partial(read_aws_summary, document, path.name, device), Job()
    return None


def _is_aws_summary(document: dict[str, Any]) -> bool:
    """A summary holds its metrics directly, or under "n_…" for a device profile and "s_…" for a system profile."""
    if "total_time" in document:
        return True
    return any(re.fullmatch(r"[ns]_\w+", key) and isinstance(value, dict) for key, value in document.items())


def _as_utf8(data: bytes) -> bytes:
    """A shell's redirection may add a byte-order mark or write UTF-16, and a kernel's name need not be UTF-8."""
    if data.isascii() and b"\0" not in data[:4]:
        return data
    pieces = (data[start : start + MIB] for start in range(0, len(data), MIB))
    converted = io.BytesIO()  # The whole as one text could take four bytes for each character.
    converted.writelines(text.encode() for text in codecs.iterdecode(pieces, json.detect_encoding(data), "replace"))
    return converted.getvalue()


def _read_unpacked(path: Path) -> bytes:
    """Return the file's content. A large file's unpacked size is checked before it is kept in memory."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == _GZIP_MAGIC
    size_bytes = path.stat().st_size
    if is_gzip and size_bytes <= MAX_UNPACKED_BYTES:
        with as_damage(*_GZIP_ERRORS), gzip.open(path) as file:
            start = file.read(min(_UNPACKED_AT_ONCE_BYTES, MAX_UNPACKED_BYTES))
            size_bytes = len(start)
            while size_bytes <= MAX_UNPACKED_BYTES and (chunk := file.read(MIB)):
                size_bytes += len(chunk)
        if size_bytes == len(start):
            return start
        del start
    if size_bytes > MAX_UNPACKED_BYTES:
        raise FileError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // GIB} GiB. Record fewer steps."
        )
    with as_damage(*_GZIP_ERRORS), gzip.open(path) if is_gzip else path.open("rb") as file:
        return file.read(size_bytes)
