"""Decode a PyTorch profiler trace, which need not be valid JSON: PyTorch writes names without escaping them."""

import json
import re
from pathlib import Path

import msgspec
from msgspec import Raw

from neuronscope.profiler.measured.kineto import TraceFile
from neuronscope.traces.errors import DamageError, FileError

_END_OF_VALUE = r'"(?=\s*(?:,\s*"[^"]*"\s*:|}))'
_VALID_TEXT = r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_TEXT_VALUE = re.compile(rf'(":\s*)"(?:{_VALID_TEXT}{_END_OF_VALUE}|(.{{1,10000}}?){_END_OF_VALUE})')
"""This matches the text that follows a key. Its second group holds the text if that is not valid as it stands."""


def decode_trace_file(data: bytes, path: Path) -> TraceFile:
    try:
        return _decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        if not data[-4096:].rstrip().endswith((b"}", b"]")) or b'"ph"' not in data:
            raise
    return _decode(_as_valid_json(data.decode(), path))


def _decode(data: bytes) -> TraceFile:
    """Old versions of PyTorch write only the list of events."""
    if data[:4096].lstrip().startswith(b"["):
        return TraceFile(msgspec.json.decode(data, type=list[Raw]))
    return msgspec.json.decode(data, type=TraceFile, strict=False)


def _escaped(match: re.Match[str]) -> str:
    return match[0] if match[2] is None else match[1] + json.dumps(match[2])


def _as_valid_json(text: str, path: Path) -> bytes:
    """Escape backslashes and quotes in names. The library's lenient mode accepts control characters and NaN."""
    text = _TEXT_VALUE.sub(_escaped, text)
    try:
        document = json.loads(text, strict=False, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        if not text[error.pos :].strip() or error.msg.startswith("Unterminated"):
            raise DamageError("it ends in the middle of its events") from None
        excerpt = text[max(error.pos - 40, 0) : error.pos + 20]
        raise FileError(
            f"{path} is not valid JSON at line {error.lineno}, near {excerpt!r} ({error.msg}). PyTorch writes names "
            "without escaping them, so a new recording would be the same. Take the quotes and backslashes out of the "
            "name on that line, or out of the record_function scope or the file that it names."
        ) from error
    return json.dumps(document).encode()
