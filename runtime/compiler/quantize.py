"""`--quantize`, `--quantize-activations` and `--kv-dtype`: round values to a narrow format, and store them so.

The parameters of a pre-quantized checkpoint arrive in their stored formats, and need no rounding.
"""

from math import prod

from msgspec.structs import replace

from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Argument, Buffer, Graph, Node, View, new_view, origin_of
from neuronscope.runtime.ir.patterns import matcher
from neuronscope.runtime.ir.storage import ACTIVATION_FORMATS, FORMATS
from neuronscope.runtime.ops import operator_of
from neuronscope.runtime.ops.entry import Quantization
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.dtypes import FLOATS, SIZE_BYTES

_ScaledView = tuple[View, tuple[int, ...]]
"""A view, with the axes that one scale covers."""


def quantize_weights(graph: Graph, weight_format: str, keep: str | None, device: Device) -> Graph:
    """Round each layer's weight in the prelude, except in the modules in `keep`."""
    graph = _settle_shipped_weights(graph)
    if weight_format == "none":
        return graph
    buffers = list(graph.buffers)
    prelude = list(graph.prelude)
    is_kept = matcher(keep)
    stored: dict[_ScaledView, View] = {}

    def with_stored_weight(node: Node) -> Node:
        quantization = _quantization_of(node)
        if quantization is None or is_kept(node.module):
            return node
        weight, axes = node[quantization.weight], quantization.weight_axes
        origin = origin_of(buffers, weight.buffer)
        if origin is None or weight.dtype not in FLOATS or not weight.elements:
            return node
        if not _replaces(weight_format, buffers[weight.buffer].stored_as):
            return node
        if (weight, axes) not in stored:
            rounding = _rounding_node(weight, axes, weight_format, device, buffers)
            result = rounding.output.buffer
            buffers[result] = replace(buffers[result], kind="constant", name=buffers[weight.buffer].name, origin=origin)
            prelude.append(rounding)
            stored[weight, axes] = rounding.output
        return replace(node, arguments=node.arguments | {quantization.weight: stored[weight, axes]})

    nodes = tuple(map(with_stored_weight, graph.nodes))
    for index in _idle_layer_weights(graph):
        idle = buffers[index]
        if not is_kept(idle.name.rpartition(".")[0]) and _replaces(weight_format, idle.stored_as):
            buffers[index] = replace(idle, stored_bits=FORMATS[weight_format].bits(idle.fan_in or 1))
    if shipped_formats(graph):
        graph = graph.noting(_requantizing_note(graph, weight_format, {weight.buffer for weight, _ in stored}))
    return replace(graph, buffers=tuple(buffers), prelude=tuple(prelude), nodes=nodes)


def _idle_layer_weights(graph: Graph) -> set[int]:
    """Return the weights of the layers that only another phase runs, such as an encoder's in decode."""
    read = {origin_of(graph.buffers, view.buffer) for node in graph.nodes for view in node.operands}
    read |= {view.buffer for node in graph.prelude for view in node.operands}
    return {index for index, buffer in enumerate(graph.buffers) if buffer.fan_in and buffer.dtype in FLOATS} - read


def shipped_formats(graph: Graph) -> set[str]:
    """Return the formats of the parameters that came pre-quantized."""
    return {buffer.stored_as for buffer in graph.buffers if buffer.is_parameter and buffer.stored_as}


def _settle_shipped_weights(graph: Graph) -> Graph:
    """Widen the pre-quantized weights that are trained. The folded forms of the others stay narrow."""
    if not shipped_formats(graph):
        return graph
    buffers = list(graph.buffers)
    has_widened = False
    for index, buffer in enumerate(graph.buffers):
        origin = origin_of(graph.buffers, index)
        if origin is None or not graph.buffers[origin].stored_as:
            continue
        shipped = graph.buffers[origin]
        if shipped.is_trainable:
            has_widened = True
            buffers[index] = replace(buffer, stored_as=None, stored_bits=None)
        else:
            buffers[index] = replace(buffer, stored_as=shipped.stored_as, stored_bits=shipped.stored_bits)
    if has_widened:
        graph = graph.noting(
            Note("Quantized weights cannot take small updates, so those that are trained are widened on loading.")
        )
    return replace(graph, buffers=tuple(buffers))


def _replaces(wanted: str, shipped: str | None) -> bool:
    """Tell whether `--quantize` changes a weight. It never widens one, nor rounds one again to the same type."""
    if shipped is None:
        return True
    new, old = FORMATS[wanted], FORMATS[shipped]
    if new.value_bits != old.value_bits:
        return new.value_bits < old.value_bits
    return (new.element, new.multiplies_as) != (old.element, old.multiplies_as)


def _requantizing_note(graph: Graph, weight_format: str, rounded: set[int]) -> Note:
    """Say what `--quantize` did to a pre-quantized checkpoint."""
    if not rounded:
        return Note.warning(
            f"--quantize {weight_format} has no effect, because the checkpoint's layers are already as narrow."
        )
    converted = sorted({graph.buffers[buffer].stored_as or "" for buffer in rounded} - {""})
    if converted:
        return Note(
            f"--quantize {weight_format} rounds the checkpoint's {' and '.join(converted)} weights a second time, "
            "which loses more accuracy than starting from the original model."
        )
    return Note(f"--quantize {weight_format} applies only to the layers that the checkpoint spares.")


def quantize_activations(graph: Graph, weight_format: str, device: Device) -> Graph:
    """Round the other factor of each layer that has a quantized weight. Its scales are worked out in each call."""
    formats = shipped_formats(graph) | ({weight_format} - {"none"})
    if not formats:
        return graph.noting(Note.warning("--quantize-activations has no effect without --quantize."))
    dtypes = {name: dtype for name in formats if (dtype := faster_matmul_dtype(name, device))}
    if not dtypes:
        return graph.noting(
            Note.warning(
                f"--quantize-activations has no effect, because {device.chip} multiplies no faster in "
                f"{' or '.join(sorted(formats))}. Trn2 gains from fp8, and Trn3 from fp8, mxfp8 and mxfp4."
            )
        )
    buffers = list(graph.buffers)
    nodes = []
    rounded_by_buffer: dict[int, dict[_ScaledView, View]] = {}
    for node in graph.nodes:
        quantization = _quantization_of(node)
        dtype = dtypes.get(_weight_format(node[quantization.weight], buffers)) if quantization else None
        if quantization and dtype:
            source, axes = node[quantization.activation], quantization.activation_axes
            rounded = rounded_by_buffer.setdefault(source.buffer, {})
            if source.elements and (source, axes) not in rounded:
                rounding = _rounding_node(source, axes, ACTIVATION_FORMATS[dtype], device, buffers)
                nodes.append(replace(rounding, module=node.module, source=node.source))
                rounded[source, axes] = rounding.output
            arguments = node.arguments | {quantization.activation: rounded.get((source, axes), source)}
            node = replace(node, arguments=arguments, multiplies_as=dtype)
        for view in node.written:  # A value that has changed must be rounded again.
            rounded_by_buffer.pop(view.buffer, None)
        nodes.append(node)
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def narrow_caches(graph: Graph, kv_dtype: str | None, device: Device) -> Graph:
    """Round keys and values as they are written to the cache, with a scale for each head of each token.

    Without `kv_dtype`, the cache has the format that the checkpoint asks for, if any.
    """
    cache_format = kv_dtype or graph.cache_format
    if cache_format is None:
        return graph
    buffers = list(graph.buffers)
    nodes = []
    has_cache = False
    for node in graph.nodes:
        if operator_of(node).writes_cache and not node.is_executor_only and _is_key_value_cache(node.output, buffers):
            has_cache = True
            nodes += _narrow_cache_write(node, cache_format, device, buffers)
        else:
            nodes.append(node)
    if has_cache:
        _narrow_unwritten_caches(graph, cache_format, buffers)
    if kv_dtype and not has_cache:
        return graph.noting(Note.warning("--kv-dtype has no effect without a cache. Add --phase prefill or decode."))
    return replace(graph, buffers=tuple(buffers), nodes=tuple(nodes))


def _narrow_unwritten_caches(graph: Graph, cache_format: str, buffers: list[Buffer]) -> None:
    """A cache that decode only reads, as that of cross-attention, has the format in which prefill wrote it."""
    on_device = [node for node in graph.nodes if not node.is_executor_only]
    written = {view.buffer for node in on_device for view in node.written}
    for view in {view for node in on_device for view in node.operands}:
        if view.buffer in written or view.innermost_axis is None or not _is_key_value_cache(view, buffers):
            continue
        bits = FORMATS[cache_format].bits(view.shape[view.innermost_axis])
        if bits < 8 * SIZE_BYTES[view.dtype]:
            buffers[view.buffer] = replace(buffers[view.buffer], stored_bits=bits, stored_as=cache_format)


def _narrow_cache_write(node: Node, cache_format: str, device: Device, buffers: list[Buffer]) -> list[Node]:
    """Mark the cache as narrow, and return the nodes that round the new values and then write them."""
    cache = node.output
    bits = FORMATS[cache_format].bits(cache.shape[-1])
    if bits >= 8 * SIZE_BYTES[cache.dtype]:
        return [node]
    nodes = []
    rounded = {}
    for view in (cache, *node.operands):
        if view.dtype != cache.dtype:
            continue
        if buffers[view.buffer].kind == "cache":
            buffers[view.buffer] = replace(buffers[view.buffer], stored_bits=bits, stored_as=cache_format)
        elif view.shape and view.elements:
            rounding = _rounding_node(view, (len(view.shape) - 1,), cache_format, device, buffers)
            nodes.append(replace(rounding, module=node.module, source=node.source))
            rounded[view] = rounding.output
    nodes.append(node.with_views(lambda view: rounded.get(view, view)))
    return nodes


def _quantization_of(node: Node) -> Quantization | None:
    rule = operator_of(node).quantization
    return rule(node) if rule else None


def _rounding_node(view: View, axes: tuple[int, ...], to: str, device: Device, buffers: list[Buffer]) -> Node:
    """Build the node that rounds a view to the format `to`. One scale covers `axes`, or a group along them."""
    bits = FORMATS[to].bits(prod(view.shape[axis] for axis in axes))
    result = new_view(buffers, view.shape, view.dtype, like=view.strides, stored_bits=bits, stored_as=to)
    arguments: dict[str, Argument] = {"self": view, "axes": axes, "to": to, "largest": device.fp8_e4m3_largest}
    return Node("neuronscope.quantize", arguments, (result,))


def faster_matmul_dtype(weight_format: str, device: Device) -> str | None:
    """Return the type in which weights of this format are multiplied, if the device is faster in it than in BF16."""
    dtype = FORMATS[weight_format].multiplies_as
    flops_per_s = device.matmul_flops_per_s
    is_faster = flops_per_s.get(dtype or "", 0) > flops_per_s.get(device.matmul_dtype("bf16") or "", 0)
    return dtype if is_faster else None


def _weight_format(view: View, buffers: list[Buffer]) -> str:
    """Return the format of a weight, or `none` if the view is of anything but a quantized weight."""
    is_weight = origin_of(buffers, view.buffer) is not None
    return (buffers[view.buffer].stored_as if is_weight else None) or "none"


def _is_key_value_cache(view: View, buffers: list[Buffer]) -> bool:
    """The state of a state-space layer does not count. It is a running sum, in which rounding errors would pile up."""
    buffer = buffers[view.buffer]
    return (
        buffer.kind == "cache"
        and "state" not in buffer.name
        and view.dtype in FLOATS
        and len(view.shape) > 1
        and view.elements > 0
    )
