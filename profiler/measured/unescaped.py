"""Decode a PyTorch profiler trace, which need not be valid JSON: PyTorch writes names without escaping them."""

import io
import json
import re
from pathlib import Path

import msgspec
from msgspec import Raw

from neuronscope.profiler.measured.kineto import TraceFile
from neuronscope.traces.errors import DamageError, FileError

_END_OF_VALUE = rb'"(?=\s*(?:,\s*"[^"]*"\s*:|}))'
_VALID_TEXT = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_TEXT_VALUE = re.compile(rb'":\s*"(?:%s%s|(.{1,10000}?)%s)' % (_VALID_TEXT, _END_OF_VALUE, _END_OF_VALUE))
"""This matches the text that follows a key. Its group holds the text if that is not valid as it stands."""


def decode_trace_file(data: bytes, path: Path) -> TraceFile:
    try:
        return _decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        if not data[-4096:].rstrip().endswith((b"}", b"]")) or b'"ph"' not in data:
            raise
    data = _with_escaped_names(data)
    try:
        return _decode(data)
    except msgspec.DecodeError:
        return _decode(_parsed_leniently(data.decode(), path))


def _decode(data: bytes) -> TraceFile:
    """Old versions of PyTorch write only the list of events."""
    if data[:4096].lstrip().startswith(b"["):
        items = msgspec.json.decode(data, type=list[Raw])
        return TraceFile(items if not items or b'"ph"' in data else None)
    return msgspec.json.decode(data, type=TraceFile, strict=False)


def _with_escaped_names(data: bytes) -> bytes:
    escaped = io.BytesIO()
    copied_until = 0
    for match in _TEXT_VALUE.finditer(data):
        if match[1] is not None:
            escaped.write(memoryview(data)[copied_until : match.start(1)])
            escaped.write(json.dumps(match[1].decode())[1:-1].encode())
            copied_until = match.end(1)
    escaped.write(memoryview(data)[copied_until:])
    return escaped.getvalue()


def _parsed_leniently(text: str, path: Path) -> bytes:
    """The library's lenient mode accepts NaN, and control characters anywhere. It takes several times the memory."""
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
