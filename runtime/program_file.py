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

from neuronscope.runtime.capture.arguments import TORCH_DTYPES
from neuronscope.runtime.capture.call import Captured
from neuronscope.runtime.compiler.dead_code import drop_dead_code
from neuronscope.runtime.graph import Graph
from neuronscope.runtime.options import Options
from neuronscope.traces.errors import FileError
from neuronscope.traces.files import MANIFEST, PathLike, member, open_container, replace_file
from neuronscope.traces.units import MIB

FORMAT = 1
_SHARD_BYTES = 256 * MIB
# Operators that touch files or print take their target as text. Text is allowed only where it picks a variant.
_TEXT_ARGUMENTS = frozenset(
    ("approximate", "rounding_mode", "reduce", "mode", "side", "norm", "UPLO", "driver", "assert_msg", "interpolation")
)


class _Manifest(Struct, kw_only=True):
    kind: str = "nsprog"
    format: int = FORMAT
    graph: Graph
    options: Options
    has_weights: bool


def _stored_buffers(graph: Graph) -> list[int]:
    used = {view.buffer for node in graph.nodes for view in node.operands} | {view.buffer for view in graph.outputs}
    return sorted(buffer for buffer in used if graph.buffers[buffer].kind in ("parameter", "constant", "state"))


def _shards(captured: Captured, graph: Graph) -> Iterator[dict[str, torch.Tensor]]:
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
        shard[f"buffer.{buffer}"] = (
            captured.values[buffer].detach().as_strided((graph.buffers[buffer].elements,), (1,)).clone()
        )
    yield shard


def save_program(captured: Captured, options: Options, path: PathLike) -> None:
    graph = drop_dead_code(captured.graph)
    _check_operators(graph, path)
    manifest = _Manifest(graph=graph, options=options, has_weights=captured.values is not None)
    with replace_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member(MANIFEST, compress=True), msgspec.json.encode(manifest))
        for index, shard in enumerate(_shards(captured, graph)):
            archive.writestr(member(f"tensors-{index}.safetensors"), safetensors.torch.save(shard))


def read_program(path: PathLike, *, shape_only: bool = False) -> tuple[Captured, Options]:
    with open_container(path, "nsprog", FORMAT, _Manifest) as (manifest, archive):
        graph, options = manifest.graph, Options().updated(msgspec.structs.asdict(manifest.options))
        _check_operators(graph, path)
        _check_views(graph)
        if shape_only or not manifest.has_weights:
            return Captured(graph, None, []), options
        tensors: dict[str, torch.Tensor] = {}
        try:
            for name in archive.namelist():
                if name.endswith(".safetensors"):
                    tensors |= safetensors.torch.load(archive.read(name))
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error
        values = {buffer: tensors[f"buffer.{buffer}"] for buffer in _stored_buffers(graph)}
        if any(tensor.shape != (graph.buffers[buffer].elements,) for buffer, tensor in values.items()):
            raise ValueError("a tensor's size differs from its buffer's")
        return Captured(graph, values, [tensors[f"input.{index}"] for index in range(len(graph.inputs))]), options


def _check_operators(graph: Graph, path: PathLike) -> None:
    for node in (*graph.prelude, *graph.nodes):
        for name, value in node.arguments.items():
            if name not in _TEXT_ARGUMENTS and any(
                isinstance(item, str) for item in (value if isinstance(value, tuple) else (value,))
            ):
                raise FileError(
                    f"{path} cannot hold {node.op}, whose argument '{name}' is text: a program may only compute on "
                    "tensors. Use `neuron-profile run` on the model itself."
                )


def _check_views(graph: Graph) -> None:
    operands = (view for node in graph.nodes for view in (*node.operands, *node.written))
    for view in (*graph.inputs, *graph.outputs, *operands):
        is_sound = len(view.shape) == len(view.strides) and min((view.offset, *view.shape, *view.strides)) >= 0
        if not (is_sound and 0 <= view.buffer < len(graph.buffers) and view.dtype in TORCH_DTYPES):
            raise ValueError(f"the tensor {view} is malformed")
