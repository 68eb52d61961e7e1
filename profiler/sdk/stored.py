"""What a traced module holds: a description of its programs, their weights, and its settings."""

import msgspec
import torch
from msgspec import Struct

from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import FileError
from neuronscope.traces.notes import decode_note, encode_note
from neuronscope.traces.settings.options import Options

FORMAT = 1


class Bucket(Struct, frozen=True):
    """The program for one set of shapes."""

    graph: Graph
    weights: dict[int, int] | None
    """For each buffer with a value, this is its position among the module's weights. A shape-only program has none."""


class Description(Struct, frozen=True, kw_only=True):
    """What `trace` fixed."""

    format: int = FORMAT
    buckets: tuple[Bucket, ...]
    options: Options
    asked: dict[str, str | int]
    """The script's compiler flags asked for these options."""
    has_inlined_weights: bool
    compilation: str = ""
    """This is unique to one call of `trace`, and so tells which loaded modules are copies of each other."""


class Settings(Struct, frozen=True):
    """What a script can change after tracing."""

    is_batch_dynamic: bool = False
    cores: tuple[int, int] | None = None
    """The script chose this first core and this number of cores. Either is -1 where it left the choice open."""

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_text(text: str) -> "Settings":
        return msgspec.json.decode(text, type=Settings)


class _Header(Struct):
    format: int


def encode_description(description: Description) -> torch.Tensor:
    """Return it as a tensor of bytes. TorchScript would copy a string at each call."""
    return torch.frombuffer(bytearray(msgspec.json.encode(description, enc_hook=encode_note)), dtype=torch.uint8)


def decode_description(stored: torch.Tensor) -> Description:
    text = stored.numpy().tobytes()
    try:
        if msgspec.json.decode(text, type=_Header).format > FORMAT:
            raise FileError("A later version of neuronscope traced this model. Upgrade, or trace it again.")
        return msgspec.json.decode(text, type=Description, dec_hook=decode_note)
    except msgspec.DecodeError as error:
        raise FileError(f"The traced model is damaged ({error}). Trace it again.") from error
