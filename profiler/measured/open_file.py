"""Open a trace, or a measurement that another tool wrote, by its content."""

import gzip
import json
import re
import shlex
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa

from neuronscope.profiler.measured.aws_parquet import read_aws_parquet, table_files
from neuronscope.profiler.measured.aws_summary import read_aws_summary
from neuronscope.profiler.measured.kineto import Event, TraceFile
from neuronscope.profiler.measured.pytorch import read_pytorch_trace
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.options import device_for, parse_options
from neuronscope.traces.errors import FileError, NeuronscopeError, describe
from neuronscope.traces.files import PathLike
from neuronscope.traces.schema import Trace
from neuronscope.traces.store import load_trace
from neuronscope.traces.units import GIB, MIB

MAX_UNPACKED_BYTES = GIB
_KINDS = "a .nstrace file, a PyTorch profiler trace, or the summary-json or Parquet export of AWS's profiler"


def _unpacked(path: Path, head: bytes) -> bytes:
    """The size is checked before anything is kept."""
    size_bytes, is_gzip = path.stat().st_size, head.startswith(b"\x1f\x8b")
    if is_gzip and size_bytes <= MAX_UNPACKED_BYTES:
        with gzip.open(path) as file:
            size_bytes = 0
            while size_bytes <= MAX_UNPACKED_BYTES and (part := file.read(MIB)):
                size_bytes += len(part)
    if size_bytes > MAX_UNPACKED_BYTES:
        raise FileError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // GIB} GiB. Record fewer steps."
        )
    with gzip.open(path) if is_gzip else path.open("rb") as file:
        return file.read(size_bytes)


def _from_json(path: Path, head: bytes, device: Device | None) -> Callable[[], Trace]:
    data = _unpacked(path, head)
    # A shell's redirection may add a byte-order mark or write UTF-16, and a kernel's name need not be UTF-8.
    data = (
        data
        if data.isascii() and b"\0" not in data[:4]
        else data.decode(json.detect_encoding(data), "replace").encode()
    )
    opening = data[:4096].lstrip()[:1]
    if opening == b"[":
        return read_pytorch_trace(
            TraceFile(msgspec.json.decode(data, type=list[Event], strict=False)), path.name, device
        )
    if opening == b"{":
        file = msgspec.json.decode(data, type=TraceFile, strict=False)
        if file.trace_events is not None:
            return read_pytorch_trace(file, path.name, device)
        document = msgspec.json.decode(data) if len(data) < 16 * MIB else {}
        if "total_time" in document or any(
            re.fullmatch(r"[ns]_\w+", key) and isinstance(document[key], dict) for key in document
        ):
            return partial(read_aws_summary, document, path.name, device)
    raise FileError(f"{path} is not {_KINDS}. Name one of those.")


def _from_folder(folder: Path, device: Device | None) -> Trace:
    if not any(
        table_files(folder, table) for table in ("Summary", "Instruction", "FrameworkInstruction", "ActiveTime")
    ):
        raise FileError(f"{folder} holds no tables of AWS's profiler, such as Summary.parquet. Name {_KINDS}.")
    return read_aws_parquet(folder, device)


def open_trace(file: PathLike, instance: PathLike | None = None) -> Trace:
    """`instance` gives a measurement its roofline. A `.nstrace` keeps its own."""
    path, device = Path(file), None if instance is None else device_for(parse_options({"instance": instance}))
    if path.suffix.lower() in (".neff", ".ntff"):
        pair = {".neff": "model.neff", ".ntff": "profile.ntff"} | {path.suffix.lower(): shlex.quote(str(path))}
        raise FileError(
            f"{path} is in a format that only AWS's tools read. Convert it with `neuron-explorer view -n "
            f"{pair['.neff']} "
            f"-s {pair['.ntff']} --output-format parquet --output-file profile`, and open that folder. Before Neuron "
            "2.29, use AWS's `neuron-profile view` with --output-format summary-json."
        )
    try:
        if path.is_dir():
            return _from_folder(path, device)
        with path.open("rb") as opened:
            head = opened.read(4)
        if head.startswith(b"PK"):
            return load_trace(path)
        return _from_folder(path.parent, device) if head == b"PAR1" else _from_json(path, head, device)()
    except NeuronscopeError:
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (
        msgspec.MsgspecError,
        pa.ArrowException,
        zlib.error,
        OSError,
        EOFError,
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise FileError(f"{path} is cut off or damaged ({describe(error)}). Copy or create it again.") from error
