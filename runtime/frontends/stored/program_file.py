"""The `.nsprog` file: a zip of a JSON graph and safetensors.

It holds the graph as captured, with the options to compile it with. The passes run again on loading, in
milliseconds, so a stored program can be tried on other hardware and gains from every later compiler.
"""

import zipfile
from collections.abc import Iterator

import msgspec
import safetensors.torch
import torch
from msgspec import Struct

from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.frontends.pytorch.call import Captured
from neuronscope.runtime.frontends.stored.checks import check_operators, check_structure
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.options import device_file_of, parse_options
from neuronscope.traces.errors import DamageError
from neuronscope.traces.files import MANIFEST, PathLike, as_damage, member, open_container, read_member, replace_file
from neuronscope.traces.notes import encode_note
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import MIB

FORMAT = 1
_SHARD_BYTES = 256 * MIB


class _Manifest(Struct, kw_only=True):
    kind: str = "nsprog"
    format: int = FORMAT
    graph: Graph
    options: Options
    has_weights: bool


def _stored_buffers(graph: Graph) -> list[int]:
    """List the buffers whose values the file holds: the weights, constants and state that the graph uses."""
    used = {view.buffer for node in graph.nodes for view in node.operands} | {view.buffer for view in graph.outputs}
    return sorted(buffer for buffer in used if graph.buffers[buffer].kind in ("parameter", "constant", "state"))


def _shards(captured: Captured, graph: Graph) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the example inputs and the stored buffers in groups, so that only one group is copied at a time."""
    if captured.values is None:
        return
    shard = {
        f"input.{index}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for index, tensor in enumerate(captured.example)
    }
    for buffer in _stored_buffers(graph):
        if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        flat = captured.values[buffer].detach().as_strided((graph.buffers[buffer].elements,), (1,))
        shard[f"buffer.{buffer}"] = flat.clone()
    yield shard


def save_program(captured: Captured, options: Options, path: PathLike) -> None:
    graph = drop_dead_code(captured.graph)
    check_operators(graph, path)
    manifest = _Manifest(graph=graph, options=options, has_weights=captured.values is not None)
    with replace_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member(MANIFEST, compress=True), msgspec.json.encode(manifest, enc_hook=encode_note))
        for index, shard in enumerate(_shards(captured, graph)):
            archive.writestr(member(f"tensors-{index}.safetensors"), safetensors.torch.save(shard))


def read_program(path: PathLike, *, shape_only: bool = False) -> tuple[Captured, Options]:
    """Read and check a `.nsprog` file. With `shape_only`, its weights and example inputs are left unread."""
    with open_container(path, "nsprog", FORMAT, _Manifest) as (manifest, archive):
        graph = manifest.graph
        options = _checked_options(manifest.options)
        check_operators(graph, path)
        check_structure(graph)
        if shape_only or not manifest.has_weights:
            return Captured(graph, None, []), options

        tensors = _read_tensors(archive)
        values = {buffer: _require_tensor(tensors, f"buffer.{buffer}") for buffer in _stored_buffers(graph)}
        if any(tensor.shape != (graph.buffers[buffer].elements,) for buffer, tensor in values.items()):
            raise DamageError("a tensor's size differs from its buffer's")
        example = [_require_tensor(tensors, f"input.{index}") for index in range(len(graph.inputs))]
        if [tensor.shape for tensor in example] != graph.call_shapes:
            raise DamageError("its example does not fit its inputs")
        return Captured(graph, values, example), options


def _checked_options(stored: Options) -> Options:
    """A program carries the text of its device file, and must never make its reader open a file by name."""
    if stored.device_text is None and device_file_of(stored.instance) is not None:
        raise DamageError("it names a device file, but lacks that file's text")
    return parse_options(msgspec.structs.asdict(stored))


def _read_tensors(archive: zipfile.ZipFile) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name in archive.namelist():
        if name.endswith(".safetensors"):
            stored = read_member(archive, name)
            # The library raises KeyError for a type that its format has and its PyTorch loader lacks.
            with as_damage(safetensors.SafetensorError, KeyError):
                tensors |= safetensors.torch.load(stored)
    return tensors


def _require_tensor(tensors: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    if name not in tensors:
        raise DamageError(f"the tensor {name} is missing")
    return tensors[name]
